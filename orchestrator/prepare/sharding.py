"""Cutting the spools into shards."""

import math
from collections.abc import Iterator

from feedbench.actors.contracts.errors import UsageError
from feedbench.actors.prepare.shards import Shard, SpoolSlice

MAX_SHARDS = 100_000
_LEAST_SHARDS = 64
_SHARD_BYTES = 64 << 20


def shard_sizes(samples: int, total_bytes: int, shards: int | None, shard_size: int | None) -> list[int]:
    """Samples in each shard. They differ by one at most, so `shard_size` is an upper bound."""
    if shards and shards > samples:
        raise UsageError(f"--shards {shards} is more than the {samples:,} samples. Ask for {samples:,} or fewer.")
    default = _LEAST_SHARDS * max(1, math.ceil(total_bytes / (_LEAST_SHARDS * _SHARD_BYTES)))
    count = shards or (math.ceil(samples / shard_size) if shard_size else min(samples, default))
    if count > MAX_SHARDS:
        raise UsageError(f"{count:,} shards are past the limit of {MAX_SHARDS:,}. Ask for larger shards.")
    size, larger = divmod(samples, count)
    return [size + (index < larger) for index in range(count)]


def cut_shards(sizes: list[int], spools: list[tuple[str, list[int]]], units_per_sample: int) -> Iterator[Shard]:
    """`spools` holds each spool's path and the units in each of its batches."""
    batches = (SpoolSlice(path, batch, 0, units) for path, counts in spools for batch, units in enumerate(counts))
    rest = SpoolSlice("", 0, 0, 0)
    first_id = 0
    for index, samples in enumerate(sizes):
        cuts, needed = [], samples * units_per_sample
        while needed:
            if rest.start == rest.stop:
                rest = next(batches)
            stop = min(rest.stop, rest.start + needed)
            cuts.append(rest._replace(stop=stop))
            needed -= stop - rest.start
            rest = rest._replace(start=stop)
        yield Shard(index, first_id, samples, cuts)
        first_id += samples
