"""What an audit notes where a DataLoader makes a batch, and how those notes reach the rank."""

import mmap
import os
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass, field
from typing import Any
from weakref import WeakKeyDictionary

from torch.utils.data import get_worker_info

from feedbench.actors.contracts.observed import Draw, Fingerprints
from feedbench.actors.probe import fingerprints
from feedbench.actors.probe.generators import generators, states
from feedbench.actors.probe.reachable import epoch_counters
from feedbench.actors.probe.stand_ins import ReadTracer

_BATCHES_WATCHED_FOR_DRAWS = 3  # of each worker, in each epoch


@dataclass
class Notes:
    samples: int | None = None  # that were fetched one by one, less any None
    nones: int = 0
    fingerprints: Fingerprints = field(default_factory=dict)
    reads: list[int] = field(default_factory=list)  # how each came about: see stand_ins
    asks_for_its_worker: bool = False
    draws: list[Draw] = field(default_factory=list)
    epoch_counters: dict[str, int] = field(default_factory=dict)


_ARRIVED: dict[tuple[int, int, int], Notes] = {}  # by data set, worker, and that worker's batch


class _Noted:
    """Unpickling it gives the plain batch, so neither torch nor the user's loop ever sees it."""

    def __init__(self, batch: Any, key: tuple[int, int, int], notes: Notes) -> None:
        self._arguments = batch, key, notes

    def __reduce__(self) -> tuple[Any, ...]:
        return _arrive, self._arguments


def _arrive(batch: Any, key: tuple[int, int, int], notes: Notes) -> Any:
    _ARRIVED[key] = notes
    return batch


def take(dataset: Any, worker: int, number: int) -> Notes | None:
    return _ARRIVED.pop((id(dataset), worker, number), None)


class NoteTaker:
    def __init__(self) -> None:
        self._is_over = mmap.mmap(-1, 1)  # shared: persistent workers outlive the audit
        self.latest: Notes | None = None  # of a batch that the rank itself made
        self._rank_pid, self._fetching_pid = os.getpid(), 0
        self._made: WeakKeyDictionary[Any, int] = WeakKeyDictionary()  # a fetcher lasts for one pass

    def close(self) -> None:
        self._is_over[0] = 1

    def wrap(self, fetch: Callable[[Any, Any], Any]) -> Callable[[Any, Any], Any]:
        def noted(fetcher: Any, index: Any) -> Any:
            info = get_worker_info()
            in_worker = os.getpid() != self._rank_pid
            if self._is_over[0] or self._fetching_pid == os.getpid() or bool(info) != in_worker:
                return fetch(fetcher, index)
            number = self._made[fetcher] = self._made.get(fetcher, -1) + 1
            self._fetching_pid = os.getpid()  # a DataLoader inside this one is left alone
            try:
                batch, notes = _fetch_with_notes(fetch, fetcher, index, info.id if info else -1, number)
            finally:
                self._fetching_pid = 0
            if info:
                return _Noted(batch, (id(fetcher.dataset), info.id, number), notes)
            self.latest = notes
            return batch

        return noted


def _fetch_with_notes(fetch: Any, fetcher: Any, index: Any, worker: int, number: int) -> tuple[Any, Notes]:
    notes, collate, tracer = Notes(), fetcher.collate_fn, ReadTracer()
    stream = getattr(fetcher, "dataset_iter", None)
    found = {}
    if number < _BATCHES_WATCHED_FOR_DRAWS:
        found = generators(dataset=fetcher.dataset, collate_fn=collate, iterator=stream)
    before, reads = states(found), 0

    def collating(samples: Any) -> Any:
        nonlocal reads
        reads = len(tracer.outcomes)
        if fetcher.auto_collation and isinstance(samples, list) and len(samples) <= len(index):
            real = [sample for sample in samples if sample is not None]
            notes.samples, notes.nones = len(real), len(samples) - len(real)
            notes.fingerprints = fingerprints.of_samples(real, with_passages=stream is not None)
        return collate(samples)

    fetcher.collate_fn = collating
    try:
        with tracer.tracing() if stream is None else nullcontext():
            batch = fetch(fetcher, index)
    finally:
        fetcher.collate_fn = collate
    if reads == notes.samples:
        notes.reads = tracer.outcomes[:reads]
    notes.asks_for_its_worker = tracer.asks_for_its_worker
    moved = [name for name, state in states(found).items() if state != before[name]]
    notes.draws = [Draw(worker=worker, batch=number, generator=name, state=before[name]) for name in moved]
    if worker >= 0 and not number:
        notes.epoch_counters = epoch_counters(dataset=fetcher.dataset)
    return batch, notes
