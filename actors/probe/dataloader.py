"""Seeing into a torch DataLoader, however deep in a user's loader it lies: who made each batch, of what, and when.

Torch has no hooks for that, so the methods that fetch a batch and hand it over are wrapped while an epoch runs.
"""

import mmap
import os
import time
from array import array
from collections.abc import Callable
from contextlib import AbstractContextManager, suppress
from functools import partial
from typing import Any

import numpy as np
from torch.utils.data import get_worker_info

from feedbench.actors.compat import torch as torch_compat
from feedbench.actors.compat.torch import Iteration
from feedbench.actors.contracts.record import Fetching
from feedbench.actors.metrics import memory
from feedbench.actors.probe import fetch_notes
from feedbench.actors.probe.batches import bytes_in
from feedbench.actors.probe.fetch_notes import Notes, NoteTaker
from feedbench.actors.runtime.messages import BATCH_BYTES, COUNTERS, QUEUED_BATCHES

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


class Handed:
    """The batches that the DataLoaders over one data set have handed over in this epoch."""

    def __init__(self, iteration: Iteration) -> None:
        self.iteration = iteration
        self.indices: array[int] | None = None if iteration.is_stream else array("q")
        self.sizes: list[int] = []  # as the sampler chose them
        self.batches = 0
        self.notes: list[Notes | None] = []

    def add(self, index: Any) -> None:
        self.batches += 1
        if self.indices is not None:
            try:
                if type(index) is not list:
                    index = np.asarray(index).tolist() if np.ndim(index) else [index]
                self.indices.fromlist(index)
                self.sizes.append(len(index))
            except (TypeError, ValueError, OverflowError):  # keys of another kind, or asked for before the watch began
                self.indices = None


class WorkerWatch:
    def __init__(self, counters: Any = None, takes_notes: bool = False) -> None:
        self.dataset: Any = None
        self.copied_bytes = 0
        self.weighs_workers = True
        self.note_taker = NoteTaker() if takes_notes else None
        self._counters = counters or [0] * COUNTERS
        self._heap_at_fork = 0
        # Sums for the rank itself, then for each worker, in memory that forked workers share.
        self._sums = memoryview(mmap.mmap(-1, 8 * _SUMS * (1 + _MOST_WORKERS))).cast("d")
        self.reset()

    def reset(self) -> None:
        self.last = -1
        self.made: list[int] = []
        self.handed: dict[int, Handed] = {}
        np.asarray(self._sums)[:] = 0

    def fetching(self) -> Fetching | None:
        sums = np.asarray(self._sums).reshape(-1, _SUMS)
        sums = sums[1:] if any(self.made) else sums[:1]
        if not sums[:, _BATCHES].any():
            return None
        batches, seconds, cpu_seconds, queued_seconds, collate_seconds, watched_seconds = sums.sum(axis=0)
        scale = seconds / watched_seconds if watched_seconds else 0
        return Fetching(
            processes=int(np.count_nonzero(sums[:, _BATCHES])),
            in_rank=not any(self.made),
            batches=int(batches),
            seconds=seconds,
            cpu_seconds=cpu_seconds * scale,
            queued_seconds=queued_seconds * scale,
            collate_seconds=collate_seconds * scale,
        )

    def _timing(self, fetch: Callable[..., Any]) -> Callable[..., Any]:
        sums, now, taker = self._sums, time.perf_counter, self.note_taker
        at, unwatched = 0, 0
        fetch = taker.wrap(fetch) if taker else fetch

        def collating(collate: Callable[[Any], Any], samples: Any) -> Any:
            if at and not self._counters[BATCH_BYTES]:  # before collating, which is what fails without shared memory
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
            if not at and (handed := self.handed.get(id(fetcher.dataset))):
                handed.add(index)
                if taker:
                    handed.notes.append(taker.latest)
            return batch

        return timed

    def begins(self, iteration: Iteration) -> None:
        self.handed.setdefault(id(iteration.dataset), Handed(iteration)).iteration = iteration
        if workers := len(iteration.worker_pids):
            self.made += [0] * (workers - len(self.made))
            self.dataset = iteration.dataset
            self._counters[QUEUED_BATCHES] = iteration.queued_batches
            self._heap_at_fork = self._heap_at_fork or memory.heap_bytes(os.getpid())

    def hands_over(self, dataset: Any, worker: int, number: int, index: Any) -> None:
        self.made[worker] += 1
        self.last = worker
        (handed := self.handed[id(dataset)]).add(index)
        if self.note_taker:
            handed.notes.append(fetch_notes.take(dataset, worker, number))

    def worker_ends(self, pid: int) -> None:
        if self.weighs_workers and pid in self.worker_pids():
            self.copied_bytes = max(self.copied_bytes, memory.copied_bytes(pid, self._heap_at_fork))
            self.weighs_workers = False  # it takes milliseconds, and workers are alike

    def worker_pids(self) -> list[int]:
        return [pid for handed in self.handed.values() for pid in handed.iteration.worker_pids]

    def watching(self) -> AbstractContextManager[None]:
        return torch_compat.watching_dataloaders(self._timing, self)
