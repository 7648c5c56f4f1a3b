"""Loaders with a trouble, each beside its mended twin. All have 256 samples of their own."""

import itertools
import os
import random
import time

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset, DistributedSampler, IterableDataset, Subset, get_worker_info
from torchdata.stateful_dataloader import StatefulDataLoader

import feedbench

SAMPLES = 256


class Made(Dataset):
    def __init__(self, make):
        self.make = make

    def __len__(self):
        return SAMPLES

    def __getitem__(self, index):
        return self.make(index)


def _split(ctx, dataset, kind=DataLoader, **more):
    return kind(dataset, ctx.batch_size, sampler=DistributedSampler(dataset), num_workers=ctx.num_workers, **more)


def _pair(index):
    return np.full(3, index, np.float32), index % 5


def pairs(ctx):
    return _split(ctx, Made(_pair))


def own_share(ctx):
    rows = [_pair(index) for index in range(ctx.rank, SAMPLES, ctx.world_size)]
    return DataLoader(rows, ctx.batch_size, shuffle=True, num_workers=ctx.num_workers)


def share_split_again(ctx):
    return _split(ctx, [_pair(index) for index in range(ctx.rank, SAMPLES, ctx.world_size)])


def split_by_the_global_seed(ctx):
    mine = np.random.permutation(SAMPLES)[ctx.rank :: ctx.world_size]
    return DataLoader(Subset(Made(_pair), mine), ctx.batch_size, shuffle=True)


def split_after_seeding(ctx):
    np.random.seed(3)
    return split_by_the_global_seed(ctx)


def made_up_on_each_rank(ctx):
    return _split(ctx, torch.utils.data.TensorDataset(torch.randn(SAMPLES, 3), torch.randint(5, [SAMPLES])))


def held_out_by_the_global_seed(ctx):
    return _split(ctx, [_pair(index) for index in np.random.permutation(SAMPLES + 40)[:SAMPLES]])


class _Repeating:
    def __init__(self, batches):
        self.sampler = batches

    def __iter__(self):
        while True:
            yield from self.sampler


class _NeverRestarts:
    def __init__(self, ctx):
        data = Made(lambda index: index + torch.rand(3))
        self.batches = torch.utils.data.BatchSampler(DistributedSampler(data), ctx.batch_size, False)
        self.iterator = iter(DataLoader(data, batch_sampler=_Repeating(self.batches), num_workers=ctx.num_workers))

    def __iter__(self):
        return itertools.islice(self.iterator, len(self.batches))


def starts_its_workers_at_once(ctx):
    return feedbench.declare(_NeverRestarts(ctx), shuffles=False)


def splits_for_more_ranks(ctx):
    return DataLoader(data := Made(_pair), ctx.batch_size, sampler=DistributedSampler(data, 4, ctx.rank))


def jitters(ctx, **more):
    return _split(ctx, Made(lambda index: (index + torch.rand(3), index % 5)), **more)


def jitters_alike_on_all_ranks(ctx):
    torch.manual_seed(1)
    return jitters(ctx)


def jitters_by_index(ctx):
    def make(index):
        torch.manual_seed(index)
        return index + torch.rand(3)

    torch.manual_seed(1)
    return _split(ctx, Made(make))


def _from_a_file(ctx, read):
    np.arange(SAMPLES + 50.0).tofile(path := f"{ctx.scratch}/numbers-{ctx.rank}")
    descriptor = os.open(path, os.O_RDONLY)
    return _split(ctx, Made(lambda index: np.frombuffer(read(descriptor, 8 * index)).copy()))


def shares_a_file(ctx):
    def read(descriptor, offset):
        os.lseek(descriptor, offset, os.SEEK_SET)
        time.sleep(0.001)
        return os.read(descriptor, 8)

    return _from_a_file(ctx, read)


def reads_at_offsets(ctx):
    return _from_a_file(ctx, lambda descriptor, offset: os.pread(descriptor, 8, offset))


def _over_names(ctx, names):
    return _split(ctx, Made(lambda index: (index, sum(map(len, names[index::SAMPLES])))))


def reads_a_list(ctx):
    return _over_names(ctx, [str(number).zfill(1500) for number in range(80_000)])


def reads_an_array(ctx):
    return _over_names(ctx, np.full(80_000, b"x" * 1500))


def leaks(ctx):
    kept = []
    return _split(ctx, Made(lambda index: kept.append(np.ones(50_000)) or _pair(index)), persistent_workers=True)


def large_batches(ctx):
    return _split(ctx, Made(lambda index: torch.full([1 << 17], float(index))))


class Counting:
    """Shuffles by the epoch, and counts its batches. `fault` is what it gets wrong."""

    def __init__(self, ctx, fault):
        self.ctx, self.fault = ctx, fault
        self.epoch = self.done = self.start = 0
        self.salt = random.SystemRandom().random() if fault == "order_not_saved" else 0

    def set_epoch(self, epoch):
        self.start *= self.fault != "set_epoch_clears_the_place"
        self.epoch = epoch if self.fault != "epoch_repeated" or not hasattr(self, "was_restored") else self.epoch

    def __iter__(self):
        ctx = self.ctx
        order = random.Random(self.epoch + self.salt).sample(range(SAMPLES), SAMPLES)
        if self.fault == "shape_changed":
            order = np.reshape(order, (ctx.world_size, -1)).T.ravel()
        batches = np.reshape(order[ctx.rank :: ctx.world_size], (-1, ctx.batch_size))
        start, self.start = self.start, self.start if self.fault == "next_epoch_short" else 0
        self.done = 0 if self.fault == "second_restore" else start
        for batch in batches[start:, :: -1 if self.fault == "order_differs" and start else 1]:
            self.done += 1
            yield (batch[:, None] / 2,)
        self.done = 0

    def state_dict(self):
        error = {"state_ahead": 2, "state_behind": -1, "place_not_saved": -self.done}.get(self.fault, 0)
        if self.fault == "save_fails":
            raise OSError("no state")
        return self.epoch * (self.fault != "epoch_not_saved"), self.done and self.done + error

    def load_state_dict(self, state):
        self.epoch, self.start = state if self.fault != "restore_fails" else state[2]
        self.was_restored = True


def counting(ctx):
    return Counting(ctx, ctx.options["fault"])


def stateful(ctx):
    return _split(ctx, Made(_pair), StatefulDataLoader)


class _Endless(IterableDataset):
    def __init__(self, ctx, keeps_its_place):
        self.ctx, self.keeps_its_place, self.done = ctx, keeps_its_place, 0

    def __iter__(self):
        info = get_worker_info()
        reader, readers = self.ctx.rank * info.num_workers + info.id, self.ctx.world_size * info.num_workers
        while True:
            self.done += 1
            yield np.full(20, self.done * readers + reader)

    def state_dict(self):
        return {"done": self.done * self.keeps_its_place, "ranks": self.ctx.world_size}

    def load_state_dict(self, state):
        if state["ranks"] != self.ctx.world_size:
            raise ValueError("saved on other ranks")
        self.done = state["done"]


def endless(ctx):
    return StatefulDataLoader(_Endless(ctx, ctx.options["keeps"]), ctx.batch_size, num_workers=ctx.num_workers)


def threads_in_workers(ctx):
    """OpenMP's pool does not survive a fork, so a worker that asks for threads waits for ones that are gone."""

    def start(_):
        torch.set_num_threads(ctx.options["threads"])
        torch.ones(1 << 20).sum()

    return DataLoader(range(64), ctx.batch_size, shuffle=True, num_workers=ctx.num_workers, worker_init_fn=start)
