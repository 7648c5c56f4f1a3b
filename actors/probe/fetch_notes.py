"""What an audit notes where a DataLoader makes a batch, and how those notes reach the rank."""

import mmap
import os
import sys
import time
from collections.abc import Callable
from contextlib import nullcontext, suppress
from dataclasses import dataclass, field
from typing import Any
from weakref import WeakKeyDictionary

from torch.utils.data import get_worker_info

from feedbench.actors.contracts.fingerprint import Columns
from feedbench.actors.probe import fingerprints
from feedbench.actors.probe.batches import is_on_a_device
from feedbench.actors.probe.generators import generators, states
from feedbench.actors.probe.reachable import epoch_counters
from feedbench.actors.probe.stand_ins import ReadTracer

_BATCHES_WATCHED_FOR_DRAWS = 3  # of each worker, in each epoch
_SPARING_BUDGET, _SPARING_READS = (0.004, 0.02), 2


@dataclass
class Notes:
    samples: int | None = None  # that were fetched one by one, less any None
    nones: int = 0
    fingerprints: Columns = field(default_factory=dict)
    reads: list[int] = field(default_factory=list)  # how each came about: see stand_ins
    asks_for_its_worker: bool = False
    draws: list[dict[str, Any]] = field(default_factory=list)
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


def _with_the_batch(batch: Any, dataset: Any, worker: int, number: int, notes: Notes) -> Any:
    return _Noted(batch, (id(dataset), worker, number), notes)


class NoteTaker:
    def __init__(
        self, sparing: bool = False, send: Callable[[Any, Any, int, int, Notes], Any] = _with_the_batch
    ) -> None:
        """`send` gets a worker's notes to its rank, and returns the batch. `sparing` is for a script at work."""
        self._is_over = mmap.mmap(-1, 1)  # shared: persistent workers outlive the audit
        self.latest: Notes | None = None  # of a batch that the rank itself made
        self._sparing, self._send = sparing, send
        self._rank_pid, self._fetching_pid = 0 if get_worker_info() else os.getpid(), 0
        self._made: WeakKeyDictionary[Any, int] = WeakKeyDictionary()  # a fetcher lasts for one pass
        self._budget: fingerprints.Budget | None = None  # None where it is spent
        self.is_done = False  # with this pass
        self.takes_fingerprints = True

    def close(self) -> None:
        self._is_over[0] = 1

    def wrap(self, fetch: Callable[[Any, Any], Any]) -> Callable[[Any, Any], Any]:
        def noted(fetcher: Any, index: Any) -> Any:
            info, self.latest = get_worker_info(), None
            in_worker = os.getpid() != self._rank_pid
            if self._is_over[0] or self._fetching_pid == os.getpid() or bool(info) != in_worker:
                return fetch(fetcher, index)
            number = self._made[fetcher] = self._made.get(fetcher, -1) + 1
            if not number and self.takes_fingerprints:
                self._budget = fingerprints.Budget(*(_SPARING_BUDGET if self._sparing else (1, 1)))
            self.is_done = not self._budget and number >= _BATCHES_WATCHED_FOR_DRAWS
            if self.is_done:
                return fetch(fetcher, index)
            self._fetching_pid = os.getpid()  # a DataLoader inside this one is left alone
            try:
                batch, notes = self._fetch_with_notes(fetch, fetcher, index, info.id if info else -1, number)
            finally:
                self._fetching_pid = 0
            if self._sparing and notes.samples is None and number >= _BATCHES_WATCHED_FOR_DRAWS:
                self._budget = None  # its samples come as whole batches
            if info:
                return self._send(batch, fetcher.dataset, info.id, number, notes)
            self.latest = notes
            return batch

        return noted

    def _fetch_with_notes(self, fetch: Any, fetcher: Any, index: Any, worker: int, number: int) -> tuple[Any, Notes]:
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
                with suppress(Exception):  # what cannot be read tells no samples apart
                    self._note_samples(notes, samples, with_passages=stream is not None and not self._sparing)
            return collate(samples)

        fetcher.collate_fn = collating
        # Tracing slows all Python code, and would take a debugger's place.
        traces = stream is None and not (self._sparing and (number or sys.gettrace()))
        try:
            with tracer.tracing(_SPARING_READS if self._sparing else None) if traces else nullcontext():
                batch = fetch(fetcher, index)
        finally:
            fetcher.collate_fn = collate
        if reads == notes.samples and not self._sparing:
            notes.reads = tracer.outcomes[:reads]
        notes.asks_for_its_worker = tracer.asks_for_its_worker
        moved = [name for name, state in states(found).items() if state != before[name]]
        notes.draws = [{"worker": worker, "batch": number, "generator": name, "state": before[name]} for name in moved]
        if worker >= 0 and not number:
            notes.epoch_counters = epoch_counters(dataset=fetcher.dataset)
        return batch, notes

    def _note_samples(self, notes: Notes, samples: list[Any], with_passages: bool) -> None:
        began, real = time.perf_counter(), [sample for sample in samples if sample is not None]
        if self._budget and not (self._sparing and is_on_a_device(real[:1])):
            notes.fingerprints = fingerprints.of_samples(real, with_passages, self._sparing)
            notes.samples, notes.nones = len(real), len(samples) - len(real)
            if not self._budget.lasts_after(began):  # which the later passes would be, too
                self._budget, self.takes_fingerprints = None, False
