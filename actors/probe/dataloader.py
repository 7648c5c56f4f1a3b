"""Seeing into a torch DataLoader, however deep in a user's loader it lies: who made each batch, of what, and when.

Torch has no hooks for that, so the methods that fetch a batch and hand it over are wrapped while an epoch runs.
"""

import os
from array import array
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import numpy as np

from feedbench.actors.compat import torch as torch_compat
from feedbench.actors.compat.torch import Iteration
from feedbench.actors.metrics import memory
from feedbench.actors.probe import fetch_notes
from feedbench.actors.probe.fetch_notes import Notes, NoteTaker
from feedbench.actors.probe.fetch_timer import FetchTimer
from feedbench.actors.probe.stages import ForkedStages
from feedbench.actors.runtime.counters import COUNTERS, QUEUED_BATCHES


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
    def __init__(self, counters: Any = None, note_taker: NoteTaker | None = None) -> None:
        self.dataset: Any = None
        self.copied_bytes = 0
        self.weighs_workers = True
        self.note_taker, self.timer = note_taker, FetchTimer(counters)
        self.stages: ForkedStages | None = None
        self.take_notes: Callable[[Any, int, int], Any] = fetch_notes.take  # by data set, worker, and its batch
        self._counters = counters or [0] * COUNTERS
        self._heap_at_fork = 0
        self.reset()

    def reset(self) -> None:
        self.last = -1
        self.made: list[int] = []
        self.handed: dict[int, Handed] = {}
        self.timer.reset()

    def fetching(self) -> dict[str, Any] | None:
        return self.timer.fetching(in_rank=not any(self.made))

    def wrap_fetch(self, fetch: Callable[..., Any]) -> Callable[..., Any]:
        fetch = self.note_taker.wrap(fetch) if self.note_taker else fetch
        return self.timer.wrap(fetch, self.made_in_rank, self.stages.wrap(fetch) if self.stages else None)

    def made_in_rank(self, dataset: Any, index: Any) -> None:
        if handed := self.handed.get(id(dataset)):
            handed.add(index)
            if self.note_taker:
                handed.notes.append(self.note_taker.latest)

    def failed(self, error: Exception) -> None:
        raise error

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
            handed.notes.append(self.take_notes(dataset, worker, number))

    def worker_ends(self, pid: int) -> None:
        if self.weighs_workers and pid in self.worker_pids():
            self.copied_bytes = max(self.copied_bytes, memory.copied_bytes(pid, self._heap_at_fork))
            self.weighs_workers = False  # it takes milliseconds, and workers are alike

    def worker_pids(self) -> list[int]:
        return [pid for handed in self.handed.values() for pid in handed.iteration.worker_pids]

    def watching(self) -> AbstractContextManager[None]:
        return torch_compat.watching_dataloaders(self.wrap_fetch, self)
