"""How the ranks' and workers' samples overlap, and which way of choosing them would leave that pattern."""

import math
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from feedbench.actors.contracts.record import RankEpoch
from feedbench.analysis.audit.ids import chunks

_MOST_COUNTS, _MOST_SAMPLES = 2_000_000, 50_000  # of more, every so many are followed
_LEAST_TO_BE_ALIKE = 8
_SIGMAS = 4.5

Reader = tuple[int, int]  # a rank and its worker, or -1


@dataclass(frozen=True)
class Alike:
    """Two ranks, and two workers of a rank, that deliver the same samples."""

    ranks: tuple[int, int] | None = None
    workers: tuple[int, int, int] | None = None
    seen_in: str = "samples"

    def __bool__(self) -> bool:
        return bool(self.ranks or self.workers)


def pairs_alike(is_alike: np.ndarray, readers: list[Reader]) -> tuple[int, int, int] | None:
    """The first two workers of one rank, from a matrix over the readers."""
    for a, b in np.argwhere(np.triu(is_alike, 1)).tolist():
        if readers[a][0] == readers[b][0]:
            return readers[a][0], readers[a][1], readers[b][1]
    return None


class Overlap:
    """How often each reader delivered each sample, in a few epochs that are all whole or all cut."""

    def __init__(
        self, epochs: list[list[RankEpoch]], codes: list[list[np.ndarray]], pool: int | None, is_ordered: bool
    ) -> None:
        """`pool` is the number of samples that there are to choose from."""
        self._is_whole = all(rank.stopped == "drained" for rank in epochs[0])
        self._is_ordered, self._ranks = is_ordered, len(epochs[0])
        self._batch = max(int(rank.sizes.max(initial=0)) for rank in epochs[0])
        self._readers = sorted(
            {(n, w) for e in epochs for n, rank in enumerate(e) for w in np.unique(rank.workers).tolist()}
        )
        delivered = max(sum(map(len, epoch)) for epoch in codes)
        self._stride = math.ceil(delivered / min(_MOST_SAMPLES, _MOST_COUNTS // len(self._readers)))
        self._pool = pool and pool / self._stride
        followed = [
            [self._followed(*each) for each in zip(*pair, strict=True)] for pair in zip(epochs, codes, strict=True)
        ]
        known = np.unique(np.concatenate([some for epoch in followed for some, _ in epoch]))
        self._counts = np.zeros((len(epochs), len(self._readers), len(known)), np.float32)
        for counts, epoch in zip(self._counts, followed, strict=True):
            for number, (some, makers) in enumerate(epoch):
                for worker in np.unique(makers).tolist():
                    places = known.searchsorted(some[makers == worker])
                    counts[self._readers.index((number, worker))] = np.bincount(places, minlength=len(known))
        self._of_rank = np.array([[rank == n for rank, _ in self._readers] for n in range(self._ranks)], np.float32)
        self._by_rank = self._of_rank @ self._counts

    def _followed(self, rank: RankEpoch, codes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        places = [np.empty(0, np.int64)]
        for start, chunk in chunks(codes):
            hashed = chunk.astype(np.uint64) * np.uint64(0x9E3779B97F4A7C15) >> np.uint64(32)
            places.append(start + np.flatnonzero(hashed % np.uint64(self._stride) == 0))
        at = np.concatenate(places)
        return codes[at], rank.workers[rank.sizes.cumsum(dtype=np.int64).searchsorted(at, "right")]

    def alike(self, in_every_epoch: bool) -> Alike:
        """Under replacement a few shards may be drawn alike by chance, but hardly in every epoch."""
        over = np.all if in_every_epoch else np.any
        workers = len(self._readers) // self._ranks
        ranks = np.argwhere(np.triu(over([self._same(each, workers) for each in self._by_rank], axis=0), 1)).tolist()
        readers = over([self._same(each, 1) for each in self._counts], axis=0)
        return Alike((ranks[0][0], ranks[0][1]) if ranks else None, pairs_alike(readers, self._readers))

    def _same(self, counts: np.ndarray, short_batches: int) -> np.ndarray:
        """Of each two rows: equal but for their last batches, or in a cut epoch as far as the shorter goes."""
        products = counts.astype(np.float64) @ counts.T
        own = products.diagonal()
        enough = np.count_nonzero(counts, axis=1) >= _LEAST_TO_BE_ALIKE
        if self._is_whole:
            sums = np.add.outer(own, own)
            is_same = sums - 2 * products <= np.minimum(2 * self._batch * short_batches, 0.2 * sums)
        else:
            came = (counts > 0).astype(np.float32)
            sizes = came.sum(axis=1)
            is_same = came @ came.T >= 0.98 * np.minimum.outer(sizes, sizes)
            if self._pool:  # readers that each go through nearly all are alike however they choose
                is_same &= np.maximum.outer(sizes, sizes) <= 2 * np.minimum.outer(sizes, sizes)
        return is_same & np.outer(enough, enough)

    @cached_property
    def _unit(self) -> float:
        """How many samples go together, as a shard's do. Chance acts on those units."""
        rows = self._counts.reshape(-1, self._counts.shape[-1])
        kinds = np.random.default_rng(0).random(len(rows)) @ rows
        unit = float(np.gcd.reduce(np.unique(kinds, return_counts=True)[1]))
        if self._is_ordered:
            runs = np.diff(np.flatnonzero(np.diff(kinds, prepend=-1, append=-1)))
            unit = max(unit, float(np.median(runs)))
        return unit

    @property
    def epochs_differ_by(self) -> float:
        """The most deliveries by which a later epoch differs from the first."""
        totals = self._counts.sum(axis=1)
        return float(np.abs(totals - totals[0]).sum(axis=1).max()) * self._stride

    def seeds_differ(self) -> str | None:
        """ "ranks" or "workers", if each takes a share of a shuffle of its own."""
        if not self._pool:
            return None
        if self._ranks > 1 and self._are_independent(self._by_rank, self._pool):
            return "ranks"
        if len(self._readers) > self._ranks:
            are_apart = not ((self._by_rank > 0).sum(axis=1) > 1).any()
            pool = self._pool / self._ranks if are_apart else self._pool
            if all(self._are_independent(self._counts[:, readers > 0], pool) for readers in self._of_rank):
                return "workers"
        return None

    def _are_independent(self, counts: np.ndarray, pool: float) -> bool:
        if counts.max() > 1:
            return False
        sizes, totals, unit = counts.sum(axis=2), counts.sum(axis=1), self._unit
        shared = (totals * (totals - 1) / 2).sum(axis=1)
        expected = (sizes.sum(axis=1) ** 2 - (sizes**2).sum(axis=1)) / 2 / pool
        spread = _SIGMAS * np.sqrt(expected * unit) * (1 - sizes.mean() / pool)
        has_many_units = expected[0] >= 8 * unit or bool(((totals > 1) != (totals[0] > 1)).any())
        repeats_if_replaced = (sizes / unit * (sizes / unit - 1) / 2).sum() / (pool / unit)
        fits = (abs(shared - expected) <= np.minimum(spread, 0.75 * expected) + 0.03 * expected).all() and shared.any()
        return bool(fits and has_many_units and repeats_if_replaced > 6)

    def is_drawn_with_replacement(self) -> bool:
        """Independent draws bring some samples once, some twice and some more often, and leave out 1 in e or more."""
        if not self._pool or self._counts.max() < 2:
            return False
        totals = self._counts.sum(axis=1)
        absent = self._pool - np.count_nonzero(totals, axis=1)
        expected = self._pool * np.exp(-totals.sum(axis=1) / self._pool)
        spread = _SIGMAS * 0.32 * math.sqrt(self._pool * self._unit) + (self._stride > 1) * 0.02 * self._pool
        if len(np.unique(totals[totals > 0])) < 3 or (absent < np.maximum(expected - spread, expected / 3)).any():
            return False
        repeated = totals[0].sum() - np.count_nonzero(totals[0])
        is_uniform = bool((absent <= expected + spread).all()) and self._pool >= 30 * self._unit
        within_a_reader = self._counts[0].sum() - np.count_nonzero(self._counts[0])
        is_new_each_epoch = self.epochs_differ_by / self._stride >= repeated
        return bool((is_uniform or is_new_each_epoch) and within_a_reader * len(self._readers) >= 0.2 * repeated)
