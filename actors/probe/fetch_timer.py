"""The time that making batches takes: on a core, waiting for one, or off it."""

import mmap
import os
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np
from torch.utils.data import get_worker_info

from feedbench.actors.probe.batches import bytes_in
from feedbench.actors.runtime.counters import BATCH_BYTES

_MOST_WORKERS = 1024
_BATCHES, _SECONDS, _CPU_SECONDS, _QUEUED_SECONDS, _COLLATE_SECONDS, _WATCHED_SECONDS = range(_SUMS := 6)


def _queued_seconds() -> float:
    """How long this thread has waited for a core, on Linux."""
    with suppress(OSError):
        descriptor = os.open("/proc/thread-self/schedstat", os.O_RDONLY)
        try:
            return int(os.read(descriptor, 100).split()[1]) / 1e9
        finally:
            os.close(descriptor)
    return 0


class FetchTimer:
    def __init__(self, counters: Any = None) -> None:
        self._counters = counters
        # Sums for the rank itself, then for each worker, in memory that forked workers share.
        self._sums = memoryview(mmap.mmap(-1, 8 * _SUMS * (1 + _MOST_WORKERS))).cast("d")

    def reset(self) -> None:
        np.asarray(self._sums)[:] = 0

    def fetching(self, in_rank: bool) -> dict[str, Any] | None:
        """The fields of a `Fetching`."""
        sums = np.asarray(self._sums).reshape(-1, _SUMS)
        sums = sums[:1] if in_rank else sums[1:]
        if not sums[:, _BATCHES].any():
            return None
        batches, seconds, cpu_seconds, queued_seconds, collate_seconds, watched_seconds = sums.sum(axis=0).tolist()
        scale = seconds / watched_seconds if watched_seconds else 0
        return {
            "processes": int(np.count_nonzero(sums[:, _BATCHES])),
            "in_rank": in_rank,
            "batches": int(batches),
            "seconds": seconds,
            "cpu_seconds": cpu_seconds * scale,
            "queued_seconds": queued_seconds * scale,
            "collate_seconds": collate_seconds * scale,
        }

    def wrap(
        self,
        fetch: Callable[..., Any],
        made_in_rank: Callable[[Any, Any], None] | None = None,
        closely: Callable[..., Any] | None = None,
    ) -> Callable[..., Any]:
        """`closely` takes the place of `fetch` for the batches that are asked about."""
        sums, now = self._sums, time.perf_counter
        at, unwatched = 0, 0

        def collating(collate: Callable[[Any], Any], samples: Any) -> Any:
            # Before collating, which is what fails without shared memory.
            if at and self._counters and not self._counters[BATCH_BYTES]:
                self._counters[BATCH_BYTES] = bytes_in(samples) or 1
            began = time.thread_time()
            batch = collate(samples)
            sums[at + _COLLATE_SECONDS] += time.thread_time() - began
            return batch

        def timed(fetcher: Any, index: Any) -> Any:
            """Asking how the time was spent costs 15 µs, so of batches under 2 ms only each 32nd is asked about."""
            nonlocal at, unwatched
            if unwatched:
                began = now()
                batch = fetch(fetcher, index)
                seconds = now() - began
                unwatched = unwatched - 1 if seconds < 0.002 else 0
            else:
                at = _SUMS * (1 + info.id % _MOST_WORKERS) if (info := get_worker_info()) else 0
                fetcher.collate_fn = partial(collating, collate := fetcher.collate_fn)
                queued, began, cpu_began = _queued_seconds(), now(), time.thread_time()
                try:
                    batch = (closely or fetch)(fetcher, index)
                finally:
                    fetcher.collate_fn = collate
                cpu_seconds, seconds = time.thread_time() - cpu_began, now() - began
                sums[at + _WATCHED_SECONDS] += seconds
                sums[at + _CPU_SECONDS] += cpu_seconds
                sums[at + _QUEUED_SECONDS] += _queued_seconds() - queued
                unwatched = 31 if seconds < 0.002 else 0
            sums[at + _SECONDS] += seconds
            sums[at + _BATCHES] += 1
            if not at and made_in_rank:
                made_in_rank(fetcher.dataset, index)
            return batch

        return timed
