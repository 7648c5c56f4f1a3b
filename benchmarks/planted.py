"""Real DataLoaders of seeded shapes, each with one fault or with its mended twin. Their ranks run one after another."""

import multiprocessing
import random
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch.utils.data import (
    DataLoader,
    Dataset,
    DistributedSampler,
    IterableDataset,
    RandomSampler,
    Subset,
    WeightedRandomSampler,
    default_collate,
    get_worker_info,
)

import feedbench
from feedbench.actors.measure.in_process import record_here
from feedbench.analysis.audit.audit import audit


@dataclass(frozen=True)
class Shape:
    seed: int
    ranks: int
    workers: int
    batch: int
    samples: int
    has_ids: bool
    twins: int = 0  # samples that honestly have the contents of another

    def sample(self, number):
        source = number // 2 if number < 2 * self.twins else number + self.samples
        x = np.random.default_rng(source).random(4)
        return {"id": number, "x": x} if self.has_ids else (x, source % 7)

    def loader(self, dataset, **more):
        return DataLoader(dataset, self.batch, num_workers=self.workers, **more)

    def split(self, dataset, rank, seed=0, **more):
        return self.loader(
            dataset, sampler=DistributedSampler(dataset, self.ranks, rank, seed=self.seed + seed), **more
        )


class Rows(Dataset):
    def __init__(self, shape, unreadable=lambda number: False, instead=None):
        self.shape, self.unreadable, self.instead = shape, unreadable, instead

    def __len__(self):
        return self.shape.samples

    def __getitem__(self, index):
        if self.unreadable(index):
            return self[(index + 1) % len(self)] if self.instead == "next" else None
        return self.shape.sample(index)


class Stream(IterableDataset):
    """`choose(order, worker, workers)` gives a worker's samples, where `order(*seeds)` shuffles all for this epoch."""

    def __init__(self, shape, choose, shares_its_epoch=True):
        self.shape, self.choose = shape, choose
        self.epoch = multiprocessing.RawValue("i") if shares_its_epoch else 0

    def set_epoch(self, epoch):
        if isinstance(self.epoch, int):
            self.epoch = epoch
        else:
            self.epoch.value = epoch

    def __iter__(self):
        info, epoch = get_worker_info(), getattr(self.epoch, "value", self.epoch)

        def order(*seeds):
            return np.random.default_rng([self.shape.seed, epoch, *seeds]).permutation(self.shape.samples)

        return map(self.shape.sample, map(int, self.choose(order, *((info.id, info.num_workers) if info else (0, 1)))))


def _stream(shape, choose, **more):
    return shape.loader(Stream(shape, choose), **more)


def no_sampler(shape, rank, mended):
    generator = torch.Generator().manual_seed(shape.seed + rank * (shape.seed % 2))
    return shape.split(Rows(shape), rank) if mended else shape.loader(Rows(shape), shuffle=True, generator=generator)


def not_split_by_rank(shape, rank, mended):
    return _stream(shape, lambda order, w, ws: (order()[rank :: shape.ranks] if mended else order())[w::ws])


def not_split_by_worker(shape, rank, mended):
    return _stream(shape, lambda order, w, ws: order()[rank :: shape.ranks][slice(w, None, ws) if mended else ...])


def one_seed_for_the_draws(shape, rank, mended):
    weights, generator = 1 + np.arange(shape.samples) % 5, torch.Generator().manual_seed(shape.seed + rank * mended)
    sampler = WeightedRandomSampler(weights, shape.samples // shape.ranks, generator=generator)
    return feedbench.declare(shape.loader(Rows(shape), sampler=sampler), replacement=True)


def sampler_seeded_by_rank(shape, rank, mended):
    return shape.split(Rows(shape), rank, seed=0 if mended else 100 * rank)


def stream_seeded_by_rank(shape, rank, mended):
    return _stream(shape, lambda order, w, ws: order(0 if mended else rank)[rank :: shape.ranks][w::ws])


def stream_seeded_by_worker(shape, rank, mended):
    return _stream(shape, lambda order, w, ws: order(0 if mended else w)[rank :: shape.ranks][w::ws])


def share_split_again(shape, rank, mended):
    mine = Subset(Rows(shape), range(rank, shape.samples, shape.ranks))
    return shape.loader(mine, shuffle=True) if mended else shape.split(mine, rank)


def stream_split_again(shape, rank, mended):
    again = slice(None) if mended else slice(rank, None, shape.ranks)
    return _stream(shape, lambda order, w, ws: order()[rank :: shape.ranks][again][w::ws])


def sampler_draws(shape, rank, mended):
    generator = torch.Generator().manual_seed(shape.seed + rank)
    sampler = RandomSampler(Rows(shape), True, shape.samples // shape.ranks, generator)
    return feedbench.declare(shape.loader(Rows(shape), sampler=sampler), replacement=mended)


def stream_draws(shape, rank, mended):
    def choose(order, w, ws):
        return np.random.default_rng(order(rank, w)[:8]).integers(
            shape.samples, size=shape.samples // shape.ranks // ws
        )

    return feedbench.declare(_stream(shape, choose), replacement=mended)


def shard_is_skipped(shape, rank, mended):
    size = shape.ranks * max(shape.workers, 1) * shape.batch
    lost = range(0) if mended else range(start := shape.seed % (shape.samples - 2 * size), start + size)
    return _stream(shape, lambda order, w, ws: [n for n in order() if n not in lost][rank :: shape.ranks][w::ws])


def unreadable_is_replaced(shape, rank, mended):
    return shape.split(Rows(shape, lambda number: not mended and number % 23 == shape.seed % 23, "next"), rank)


def unreadable_is_dropped(shape, rank, mended):
    rows = Rows(shape, lambda number: not mended and number % 41 == shape.seed % 41)
    return shape.split(rows, rank, collate_fn=lambda rows: default_collate([row for row in rows if row is not None]))


def persistent_workers_keep_the_epoch(shape, rank, mended):
    stream = Stream(shape, lambda order, w, ws: order()[rank :: shape.ranks][w::ws], shares_its_epoch=mended)
    return shape.loader(stream, persistent_workers=True)


class Wrapper:
    def __init__(self, loader, passes_it_on):
        self.inner = loader
        if passes_it_on:
            self.set_epoch = loader.sampler.set_epoch

    def __iter__(self):
        return iter(self.inner)


def wrapper_hides_the_sampler(shape, rank, mended):
    return Wrapper(shape.split(Rows(shape), rank), mended)


def pads(shape, rank, mended):
    return shape.split(Rows(shape), rank)


def drops(shape, rank, mended):
    return shape.split(Rows(shape), rank, drop_last=True)


def stream_drops(shape, rank, mended):
    each = shape.samples // shape.ranks
    return _stream(shape, lambda order, w, ws: order()[rank :: shape.ranks][:each][w::ws], drop_last=True)


# Each fault's cause, and the least ranks and workers that it takes.
FAULTS = {
    no_sampler: ("ranks_alike", 2, 0),
    not_split_by_rank: ("ranks_alike", 2, 0),
    one_seed_for_the_draws: ("ranks_alike", 2, 0),
    not_split_by_worker: ("workers_alike", 1, 2),
    sampler_seeded_by_rank: ("seeds_differ", 2, 0),
    stream_seeded_by_rank: ("seeds_differ", 2, 0),
    stream_seeded_by_worker: ("seeds_differ", 1, 2),
    share_split_again: ("split_twice", 2, 0),
    stream_split_again: ("split_twice", 2, 0),
    sampler_draws: ("replacement", 1, 0),
    stream_draws: ("replacement", 1, 0),
    shard_is_skipped: ("same_ids_lost", 1, 0),
    unreadable_is_replaced: ("same_ids_lost", 1, 0),
    unreadable_is_dropped: ("same_ids_lost", 1, 0),
    persistent_workers_keep_the_epoch: ("epoch_not_passed", 1, 1),
    wrapper_hides_the_sampler: ("epoch_not_passed", 1, 0),
    pads: ("padding", 2, 0),
    drops: ("drop_last", 1, 0),
    stream_drops: ("drop_last", 1, 0),
}
_OF_THE_BATCHES = ("short_batches", "len_mismatch", "uneven_ranks")  # which a fault may bring about besides


def shape_for(fault, seed, mended, has_ids, most_ranks=4, most_workers=3):
    rng, (cause, least_ranks, least_workers) = random.Random(seed), FAULTS[fault]
    ranks, workers = rng.randint(least_ranks, most_ranks), rng.randint(least_workers, most_workers)
    batch = rng.choice([4, 8, 16])
    step = ranks * max(workers, 1) * batch
    shape = Shape(seed, ranks, workers, batch, step * max(rng.randint(200, 700) // step, 4), has_ids)
    if mended:
        return replace(shape, twins=rng.choice([0, 5, 30]))
    extra = {"padding": rng.randint(1, max(ranks - 1, 1)), "drop_last": ranks * rng.randint(1, batch - 1)}
    return replace(shape, samples=shape.samples + extra.get(cause, 0))


def audited(fault, shape, mended):
    """--samples is given for streams, whose length cannot be seen."""
    loaders = [fault(shape, rank, mended) for rank in range(shape.ranks)]
    samples = shape.samples if isinstance(getattr(loaders[0], "dataset", None), Stream) else None
    ranks = [record_here(loader, samples).model_copy(update={"rank": rank}) for rank, loader in enumerate(loaders)]
    return audit(ranks, samples, own_data=True, batch_size=shape.batch)


def causes(result):
    return {finding.cause for finding in result.findings if finding.kind not in _OF_THE_BATCHES}
