"""Whether a rate that was measured on a part of a data set holds for the whole."""

import math

from feedbench.actors.contracts import storage
from feedbench.actors.contracts.layout import default_shards
from feedbench.actors.contracts.record import DatasetInfo
from feedbench.analysis.stats.cells import CellResult

_MOST_START_UP = 0.25  # of an epoch
_SMALL_SHARD_BYTES, _TIMES_SMALLER = 8e6, 4
_ENOUGH_SHARDS, _TIMES_MORE = 8, 4


def _in_a_shard_of_the_whole(info: DatasetInfo) -> int:
    whole = info.full_samples or info.samples
    return math.ceil(whole / default_shards(min(info.bytes_by_format.values()) * whole // info.samples))


def unlike_the_whole(info: DatasetInfo, result: CellResult) -> str | None:
    """Why this cell's rate need not be that of the full size."""
    if (info.full_samples or 0) < 2 * info.samples:
        return None
    start, epoch = result.figures.get("first_batch_sec"), result.figures.get("epoch_seconds")
    if start and epoch and start > _MOST_START_UP * epoch:
        return f"{start / epoch:.0%} of its short epoch is the wait for the first batch"
    times = _in_a_shard_of_the_whole(info) * info.shards / info.samples
    is_small = min(info.bytes_by_format.values()) < _SMALL_SHARD_BYTES * info.shards and times >= _TIMES_SMALLER
    if is_small and (result.cell.storage or storage.is_remote(info.folder)):
        return f"the whole's shards would be {times:,.0f} times as large, and on a store each costs a wait"
    return None


def flags_for_a_fair_part(info: DatasetInfo) -> str:
    each = _in_a_shard_of_the_whole(info)
    return f"--limit {max(_ENOUGH_SHARDS * each, _TIMES_MORE * info.samples)} --shard-size {each}"
