"""Dividing an epoch among ranks and workers, so that DDP cannot hang and no worker makes a needless short batch."""

from typing import NamedTuple

import numpy as np


def rank_sizes(samples: int, ranks: int, batch_size: int, drop_last: bool) -> list[int]:
    """Samples for each rank: equal batch counts, one short batch at most, and the fewest left out."""
    each, extra = divmod(samples, ranks)
    if drop_last:
        return [each - each % batch_size] * ranks
    if each % batch_size == 0:  # one more sample would be one more batch, on some ranks only
        return [each] * ranks
    return [each + (rank < extra) for rank in range(ranks)]


def worker_sizes(samples: int, workers: int, batch_size: int) -> list[int]:
    """Samples for each of a rank's workers, who take turns: whole batches, but for the very last."""
    full, short = divmod(samples, batch_size)
    sizes = [len(range(worker, full, workers)) * batch_size for worker in range(workers)]
    sizes[full % workers] += short
    return sizes


class ShardRange(NamedTuple):
    """Samples start to stop of one shard."""

    shard: int
    start: int
    stop: int


def stretches(shard_samples: list[int], order: np.ndarray, start: int, stop: int) -> list[ShardRange]:
    """Where samples start to stop lie, when the shards are read in this order."""
    found, first = [], 0
    for shard in order.tolist():
        last = first + shard_samples[shard]
        if max(start, first) < min(stop, last):
            found.append(ShardRange(shard, max(start, first) - first, min(stop, last) - first))
        first = last
    return found
