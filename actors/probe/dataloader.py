"""Seeing into a torch DataLoader, however deep in a user's loader it lies: who made each batch, and in what time.

Torch has no hooks for either, so the methods that fetch a batch and hand it over are wrapped while an epoch runs.
"""

import mmap
import os
import time
from collections.abc import Callable
from contextlib import AbstractContextManager, suppress
from functools import partial
from typing import Any

import numpy as np
from torch.utils.data import get_worker_info

from feedbench.actors.compat import torch as torch_compat
from feedbench.actors.contracts.record import Fetching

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


class WorkerWatch:
    def __init__(self) -> None:
        self.dataset: Any = None
        # Sums for the rank itself, then for each worker, in memory that forked workers share.
        self._sums = memoryview(mmap.mmap(-1, 8 * _SUMS * (1 + _MOST_WORKERS))).cast("d")
        self.reset()

    def reset(self) -> None:
        self.last = -1
        self.made: list[int] = []
        np.asarray(self._sums)[:] = 0

    def fetching(self) -> Fetching | None:
        sums = np.asarray(self._sums).reshape(-1, _SUMS)
        sums = sums[1:] if self.made else sums[:1]
        if not sums[:, _BATCHES].any():
            return None
        batches, seconds, cpu_seconds, queued_seconds, collate_seconds, watched_seconds = sums.sum(axis=0)
        scale = seconds / watched_seconds if watched_seconds else 0
        return Fetching(
            processes=int(np.count_nonzero(sums[:, _BATCHES])),
            in_rank=not self.made,
            batches=int(batches),
            seconds=seconds,
            cpu_seconds=cpu_seconds * scale,
            queued_seconds=queued_seconds * scale,
            collate_seconds=collate_seconds * scale,
        )

    def _timing(self, fetch: Callable[..., Any]) -> Callable[..., Any]:
        sums, now = self._sums, time.perf_counter
        at, unwatched = 0, 0

        def collating(collate: Callable[[Any], Any], samples: Any) -> Any:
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
                    batch = fetch(fetcher, index)
                finally:
                    fetcher.collate_fn = collate
                cpu_seconds, seconds = time.thread_time() - cpu_began, now() - began
                sums[at + _WATCHED_SECONDS] += seconds
                sums[at + _CPU_SECONDS] += cpu_seconds
                sums[at + _QUEUED_SECONDS] += _queued_seconds() - queued
                unwatched = 31 if seconds < 0.002 else 0
            sums[at + _SECONDS] += seconds
            sums[at + _BATCHES] += 1
            return batch

        return timed

    def _note(self, dataset: Any, workers: int, worker: int) -> None:
        if len(self.made) < workers:
            self.made += [0] * (workers - len(self.made))
            self.dataset = dataset
        self.made[worker] += 1
        self.last = worker

    def watching(self) -> AbstractContextManager[None]:
        return torch_compat.watching_dataloaders(self._timing, self._note)
