"""Plain loops, each named by the first argument. They know nothing of feedbench."""

import os
import random
import signal
import sys
import time
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist
from torch.utils.data import DataLoader, Dataset, DistributedSampler, IterableDataset, Sampler


def jitter(index):
    time.sleep(0.001)
    return torch.tensor([index, random.random(), np.random.rand(), float(torch.rand(()))])


class Points(Dataset):
    def __init__(self, size=128):
        self.names = [f"confidential-{number}" for number in range(size)]

    def __len__(self):
        return len(self.names)

    def __getitem__(self, index):
        return {"x": jitter(index), "text": self.names[index], "number": 7_654_321_000 + index}


class Stream(IterableDataset):
    def __init__(self, splits):
        self.splits = splits

    def __len__(self):
        return 128

    def __iter__(self):
        info = torch.utils.data.get_worker_info()
        numbers = range(info.id, 128, info.num_workers) if self.splits else range(128)
        return ({"id": f"confidential-{number}", "x": torch.ones(2) * number} for number in numbers)


class Drawing(Sampler):
    """Even its length draws a number."""

    def __len__(self):
        return 16 + 0 * random.randrange(9)

    def __iter__(self):
        return iter(random.sample([list(range(start, start + 8)) for start in range(0, 128, 8)], 16))


def consume(loader, epochs=2, before=lambda epoch: None):
    for epoch in range(epochs):
        before(epoch)
        for _ in loader:
            time.sleep(0.001)


def by_rank():
    return DataLoader(points := Points(), 8, sampler=DistributedSampler(points), num_workers=1)


def prints_all():
    """All that a watch might change."""
    for seed in random.seed, np.random.seed, torch.manual_seed:
        seed(1)
    loaders = DataLoader(Points(), 8, True, num_workers=2), DataLoader(Points(), batch_sampler=Drawing())
    for loader in (*loaders, DataLoader(Stream(splits=False), 8, num_workers=2)) * 2:
        print([(type(batch).__name__, batch["x"].sum().item()) for batch in loader], type(iter(loader)).__name__)
    print(random.random(), np.random.rand(), torch.rand(1), sys.getswitchinterval(), sys.path[1:], sys.argv)
    print(getattr(sys.modules.get("sitecustomize"), "MARK", None))
    try:
        list(DataLoader(Points(), sampler=[500]))
    except IndexError as error:
        print(repr(error))
    sys.exit(7)


def on_ranks():
    """Each fault beside its mended twin."""
    dist.init_process_group("gloo")
    torch.manual_seed(dist.get_rank())
    random.seed(dist.get_rank())
    np.random.seed(dist.get_rank())
    sound, forgetful = by_rank(), by_rank()
    for epoch in range(2):
        sound.sampler.set_epoch(epoch)
        list(sound)
        list(forgetful)
    unsplit, held_out = DataLoader(Points(), 8, shuffle=True), DataLoader(Points(32), 8)
    for _ in range(2):
        list(unsplit)
        with torch.no_grad():
            list(held_out)
    torch.manual_seed(0)
    alike = by_rank()
    for epoch in range(2):
        alike.sampler.set_epoch(epoch)
        list(alike)


def split():
    dist.init_process_group("gloo")
    torch.manual_seed(dist.get_rank())
    loader = by_rank()
    consume(loader, before=loader.sampler.set_epoch)


def streams():
    next(iter(sound := DataLoader(Stream(splits=True), 8, num_workers=2)))
    consume(sound)
    consume(DataLoader(Stream(splits=False), 8, num_workers=2))


def spawned():
    consume(DataLoader(Points(), 8, True, num_workers=1, multiprocessing_context="spawn", persistent_workers=True))


def endless():
    def note(number, _):
        with open("signals", "a") as file:
            print(signal.Signals(number).name, file=file)

    signal.signal(signal.SIGUSR1, note)
    Path("pid").write_text(str(os.getpid()))
    while not Path("enough").exists():
        consume(DataLoader(Points(), 8, True), epochs=1)


def breaks_the_probe():
    def broken(*_, **__):
        raise ZeroDivisionError("confidential")

    torch.multiprocessing.set_start_method("fork")  # so that the workers are broken too
    loader = DataLoader(Points(), 8, num_workers=int(sys.argv[3]))
    setattr(sys.modules[f"feedbench.actors.{sys.argv[2].rpartition('.')[0]}"], sys.argv[2].rpartition(".")[2], broken)
    print("batches", sum(1 for _ in loader))


def for_gpus():
    """Its set-up is a GPU script's, and it would spoil a checkpoint if it were unwound."""
    dist.init_process_group("nccl")
    torch.cuda.set_device(place := int(os.environ["LOCAL_RANK"]))
    model = torch.nn.Linear(4, 1).cuda().to(place).to(f"cuda:{place}")
    torch.nn.parallel.DistributedDataParallel(model, device_ids=[place])
    torch.zeros(1, device=torch.device("cuda", place))
    val_loader, points = DataLoader(Points(16), 4), Points()
    list(val_loader)
    sampler = DistributedSampler(points) if sys.argv[2] == "split" else None
    try:
        consume(DataLoader(points, 8, sampler=sampler, shuffle=not sampler, num_workers=1))
    finally:
        Path("checkpoint").write_text("untrained")


def no_loader():
    weight = torch.zeros(1, requires_grad=True)
    torch.optim.SGD([weight]).step()
    Path("checkpoint").write_text("untrained")


if __name__ == "__main__":
    globals()[sys.argv[1]]()
