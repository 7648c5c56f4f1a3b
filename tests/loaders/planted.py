"""Loaders with known speeds and planted faults, on 240 samples of their own."""

import importlib
import json
import os
import signal
import time
from multiprocessing.shared_memory import SharedMemory
from pathlib import Path

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset, DistributedSampler, IterableDataset, TensorDataset

import feedbench

SAMPLES = 240


class Rows(Dataset):
    def __init__(self, work=lambda: 0):
        self.work = work

    def __len__(self):
        return SAMPLES

    def __getitem__(self, index):
        return {"id": index, "x": self.work()}


def _loader(ctx, dataset, **more):
    sampler = DistributedSampler(dataset, ctx.world_size, ctx.rank, ctx.shuffle, ctx.seed)
    return DataLoader(dataset, ctx.batch_size, sampler=sampler, num_workers=ctx.num_workers, **more)


def sound(ctx):
    return _loader(ctx, Rows())


class Paced:
    """Each batch takes a known time, with no workers."""

    def __init__(self, ctx, seconds, first=0.0, fault=lambda number: None):
        self.ctx, self.seconds, self.first, self.fault = ctx, seconds, first, fault

    def set_epoch(self, epoch):
        self.order = np.random.default_rng(epoch).permutation(SAMPLES)[self.ctx.rank :: self.ctx.world_size]

    def __iter__(self):
        time.sleep(self.first)
        for number, start in enumerate(range(0, len(self.order), self.ctx.batch_size)):
            self.fault(number)
            time.sleep(self.seconds)
            yield self.order[start : start + self.ctx.batch_size]


def instant(ctx):
    return Paced(ctx, 0)


def paced(ctx):
    return Paced(ctx, ctx.options.get("seconds", 0.03))


def one_slow_rank(ctx):
    return Paced(ctx, 0.03 * (ctx.rank == 1))


def slow_to_start(ctx):
    return Paced(ctx, 0, first=0.5)


def workers_start_slowly(ctx, persistent=False):
    return _loader(ctx, Rows(), worker_init_fn=lambda _: time.sleep(0.4), persistent_workers=persistent)


def workers_are_kept(ctx):
    return workers_start_slowly(ctx, persistent=True)


def slow_to_read(ctx):
    return _loader(ctx, Rows(lambda: time.sleep(0.005) or 0))


def _spin():
    end = time.thread_time() + 0.005
    while time.thread_time() < end:
        pass
    return 0


def slow_to_decode(ctx):
    return _loader(ctx, Rows(_spin))


def _many_tensors(samples):
    return {"id": torch.tensor([sample["id"] for sample in samples])} | {str(n): torch.zeros(1) for n in range(60)}


def slow_to_hand_over(ctx):
    return _loader(ctx, Rows(), collate_fn=_many_tensors)


def _on_last_rank(ctx, fault):
    return Paced(ctx, 0, fault=lambda number: number == 2 and ctx.rank == ctx.world_size - 1 and fault())


def raises(ctx):
    return _on_last_rank(ctx, lambda: {}["a planted error"])


def raises_in_a_worker(ctx):
    return _loader(ctx, Rows(lambda: 1 / 0))


def runs_out_of_memory(ctx):
    return _on_last_rank(ctx, lambda: torch.empty(1 << 50))


def is_killed(ctx):
    SharedMemory(f"feedbench-test-{os.getpid()}", create=True, size=10)
    return _on_last_rank(ctx, lambda: os.kill(os.getpid(), signal.SIGKILL))


def loses_a_worker(ctx):
    return _loader(ctx, Rows(lambda: os.kill(os.getpid(), signal.SIGKILL)))


def _planted_hang():
    time.sleep(1000)


def hangs(ctx):
    return _on_last_rank(ctx, _planted_hang)


def waits_for_a_file(ctx):
    """Says where it runs, then holds the trial until told to go on. The first `free` trials pass straight through."""
    folder = Path(ctx.options["folder"])
    earlier = len(list(folder.glob("began-*")))
    (folder / f"began-{earlier}-{os.getpid()}").write_text(" ".join(ctx.node_ids))

    def hold():
        while earlier >= ctx.options.get("free", 0) and not (folder / "go").exists():
            time.sleep(0.05)

    return _loader(ctx, Rows(lambda: hold() or 0))


def uneven(ctx):
    return [list(range(start, start + 8)) for start in (range(0, 160, 8) if ctx.rank == 0 else range(160, 240, 8))]


def endless(ctx):
    while True:
        yield from np.arange(SAMPLES).reshape(-1, ctx.batch_size)


class _Unsplit(IterableDataset):
    def __iter__(self):
        return iter(range(SAMPLES))


def unsplit(ctx):
    return feedbench.declare(DataLoader(_Unsplit(), ctx.batch_size, num_workers=ctx.num_workers), shuffles=False)


def tuples(ctx):
    return _loader(ctx, TensorDataset(torch.randn(SAMPLES, 4), torch.arange(SAMPLES)))


def uneven_tuples(ctx):
    return [(torch.randn(8, 4), torch.tensor(ids)) for ids in uneven(ctx)]


def shares(ctx):
    order = ctx.share(lambda: np.random.default_rng().permutation(SAMPLES))
    return feedbench.declare(list(order[ctx.rank :: ctx.world_size].reshape(-1, ctx.batch_size)), shuffles=False)


class Resumable(Paced):
    done = restored = 0

    def set_epoch(self, epoch):
        super().set_epoch(epoch)
        self.epoch, self.restored = epoch, 0

    def __iter__(self):
        self.done = self.restored
        for batch in list(super().__iter__())[self.restored :]:
            self.done += 1
            yield batch

    def state_dict(self):
        return {"epoch": self.epoch, "done": self.done}

    def load_state_dict(self, state):
        self.set_epoch(state["epoch"])
        self.restored = state["done"]


def resumes(ctx):
    return Resumable(ctx, 0)


def forgets_its_restore(ctx):
    class Forgetful(Resumable):
        def state_dict(self):
            return {"epoch": self.epoch, "done": self.done - self.restored}

    return Forgetful(ctx, 0)


def cannot_save(ctx):
    class Unsaved(Resumable):
        def state_dict(self):
            raise NotImplementedError

    return Unsaved(ctx, 0)


class _Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(4, 1)

    def forward(self, batch):
        total = self.layer.weight.detach().sum().item()
        with open(f"weights-{torch.distributed.get_rank()}.txt", "a") as log:
            log.write(f"{total}\n")
        return self.layer(batch[0]).square().mean()


def model():
    return _Model()


def transform(sample):
    return {"length": torch.tensor(len(sample["text"])), "input_ids": torch.arange(4)}


def tells_its_surroundings(ctx):
    """Writes down what the rank, and then a Ray task of its own, find in their environment."""

    def surroundings():
        return dict(os.environ, niceness=os.nice(0))

    folder = Path(ctx.options["folder"])
    loader = waits_for_a_file(ctx)
    (folder / f"rank-{ctx.rank}.json").write_text(json.dumps(surroundings()))
    while not (folder / "go").exists():
        time.sleep(0.05)
    if not ctx.rank:
        ray = importlib.import_module("ray")  # where no look at this file would find it
        task = ray.remote(surroundings).options(label_selector={"ray.io/node-id": ctx.node_ids[0]})
        (folder / "task.json").write_text(json.dumps(ray.get(task.remote())))
    return loader


def needs_a_cpu_of_rays(ctx):
    """Its task comes after any that another job has queued on its node."""
    ray = importlib.import_module("ray")
    folder = Path(ctx.options["folder"])
    (folder / f"began-{ctx.rank}").write_text(ctx.node_ids[0])
    while not (folder / "go").exists():
        time.sleep(0.05)
    task, here = ray.remote(lambda: 0), {"ray.io/node-id": ctx.node_ids[0]}
    ray.get(task.options(num_cpus=0).remote())  # from here on it is lent the CPUs
    while not (folder / "taken").exists():
        time.sleep(0.05)
    ray.get(task.options(label_selector=here).remote())
    return sound(ctx)


def copies_slowly(ctx):
    with open(f"{ctx.scratch}/copy", "wb", buffering=0) as copy:
        for _ in range(20):
            copy.write(bytes(1000 * ctx.options["grows"]))
            time.sleep(0.2)
    return sound(ctx)


def fails_on_any_setting(ctx):
    if not Path("mended").exists():
        raise OSError("the storage is not mounted")
    return sound(ctx)
