"""Loaders whose cost is known."""

import hashlib
import json
import os
import signal
import time

import torch
from torch.utils.data import DataLoader, DistributedSampler


class Paced:
    """Each batch takes a set time. It spins, since a sleep overruns."""

    def __init__(self, ctx):
        self.seconds = ctx.options["ms"] / 1000
        self.ids = list(torch.arange(ctx.options["samples"])[ctx.rank :: ctx.world_size].split(ctx.batch_size))

    def __iter__(self):
        for ids in self.ids:
            end = time.perf_counter() + self.seconds
            while time.perf_counter() < end:
                pass
            yield {"id": ids}


def paced(ctx):
    return Paced(ctx)


def one_slow(ctx):
    loader = Paced(ctx)
    loader.seconds *= ctx.rank == 1
    return loader


class Work:
    """A fixed amount of work for each batch, so that anything else on the core slows it."""

    def __init__(self, samples, batch_size, hashed):
        self.ids, self.data = torch.arange(samples).split(batch_size), bytes(hashed)

    def __len__(self):
        return len(self.ids)

    def __getitem__(self, index):
        hashlib.md5(self.data).digest()  # no Python objects, whose cost would hang on the allocator's state
        return {"id": self.ids[index].clone()}


def working(samples, batch_size, hashed, workers):
    dataset = Work(samples, batch_size, hashed)
    return DataLoader(dataset, batch_size=None, num_workers=workers, persistent_workers=bool(workers))


def work(ctx):
    return working(ctx.options["samples"], ctx.batch_size, ctx.options["hashed"], ctx.num_workers)


def rows(ctx):
    sampler = DistributedSampler(dataset := range(ctx.options["samples"]), ctx.world_size, ctx.rank)
    return DataLoader(dataset, ctx.batch_size, sampler=sampler, num_workers=ctx.num_workers)


def waits(sample):
    """A transform of a fixed time, which the wandering speed of a shared machine does not touch."""
    time.sleep(0.001)
    return {"bytes": len(sample["image"])}


def dies(ctx):
    if ctx.rank == 1:
        with open("died", "w") as file:
            json.dump(time.time(), file)
        os.kill(os.getpid(), signal.SIGKILL)
    return rows(ctx)


if __name__ == "__main__":  # what torchrun is timed on
    torch.distributed.init_process_group("gloo")
    torch.distributed.barrier()
