"""Cutting the spools into shards."""

import math
from bisect import bisect_right
from collections.abc import Iterator
from itertools import accumulate

import numpy as np

from feedbench.actors.contracts.errors import UsageError
from feedbench.actors.contracts.layout import default_shards
from feedbench.actors.prepare.shards import SHUFFLED_BYTES, Shard, SpoolSlice

MAX_SHARDS = 100_000
_PLACES = 512


def shard_sizes(samples: int, total_bytes: int, shards: int | None, shard_size: int | None) -> list[int]:
    """Samples in each shard. They differ by one at most, so `shard_size` is an upper bound."""
    if shards and shards > samples:
        raise UsageError(f"--shards {shards} is more than the {samples:,} samples. Ask for {samples:,} or fewer.")
    count = shards or (math.ceil(samples / shard_size) if shard_size else min(samples, default_shards(total_bytes)))
    if count > MAX_SHARDS:
        raise UsageError(f"{count:,} shards are past the limit of {MAX_SHARDS:,}. Ask for larger shards.")
    size, larger = divmod(samples, count)
    return [size + (index < larger) for index in range(count)]


def shuffled_runs(samples: int, sizes: list[int], total_bytes: int, seed: int) -> Iterator[tuple[int, int]]:
    """Short runs of neighbours in random order, so that what a task shuffles at once comes from 512 places or more."""
    at_once = min(sizes[0], SHUFFLED_BYTES * sum(sizes) // max(total_bytes, 1))
    length = max(at_once // _PLACES, 1)
    for start in map(int, length * np.random.default_rng(seed).permutation(math.ceil(samples / length))):
        yield start, min(start + length, samples)


def cut_shards(
    sizes: list[int], spools: list[tuple[str, list[int]]], units_per_sample: int, runs: Iterator[tuple[int, int]]
) -> Iterator[Shard]:
    """`spools` holds each spool's path and the units in each of its batches. `runs` of samples are laid end to end."""
    batches = [(path, batch) for path, counts in spools for batch in range(len(counts))]
    firsts = list(accumulate((units for _, counts in spools for units in counts), initial=0))
    first_id = start = stop = 0
    for index, samples in enumerate(sizes):
        cuts, needed = [], samples * units_per_sample
        while needed:
            if start == stop:
                start, stop = (units_per_sample * sample for sample in next(runs))
            at = bisect_right(firsts, start) - 1
            end = min(stop, start + needed, firsts[at + 1])
            cuts.append(SpoolSlice(*batches[at], start - firsts[at], end - firsts[at]))
            needed, start = needed - (end - start), end
        yield Shard(index, first_id, samples, cuts)
        first_id += samples
