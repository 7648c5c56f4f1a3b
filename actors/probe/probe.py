"""One rank's notes on which samples it gets: their ids, the sampler's indices, or fingerprints of their contents."""

import os
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

import numpy as np

from feedbench.actors.contracts.declaration import declaration_of
from feedbench.actors.contracts.fingerprint import Depth
from feedbench.actors.metrics import memory
from feedbench.actors.probe import fingerprints
from feedbench.actors.probe.batches import IdLog, bytes_in, narrowed
from feedbench.actors.probe.dataloader import Handed, WorkerWatch
from feedbench.actors.probe.fetch_notes import NoteTaker
from feedbench.actors.probe.fingerprints import Budget, FingerprintLog
from feedbench.actors.probe.reachable import epoch_counters
from feedbench.actors.probe.setup import length_of, setup_of, under_subsets
from feedbench.actors.probe.stand_ins import AFTER_AN_ERROR, AS_ASKED, REPLACED
from feedbench.actors.probe.tokens import TokenCount

# The share of the time that fingerprints may take, and the seconds in advance.
_TIMED_BUDGET, _WATCHED_BUDGET = (0.003, 0.01), (0.004, 0.03)
_WATCHED_SHARE_IF_NEEDED = 0.02


class Probe:
    """What it finds is in plain dictionaries, which the records' models take as they are."""

    def __init__(
        self,
        id_key: str,
        depth: Depth = "timed",
        ranks: int = 1,
        counters: Any = None,
        length_of: Callable[[Any], int | None] = length_of,
    ) -> None:
        self.id_key, self.depth, self._ranks, self._length_of = id_key, depth, ranks, length_of
        self._is_watching = depth == "watched"
        self.watch = WorkerWatch(counters, NoteTaker(self._is_watching) if depth in ("thorough", "watched") else None)
        self.watch.weighs_workers = not self._is_watching
        self.setup: dict[str, Any] | None = None
        self.dataset: Any = None  # of the DataLoader that `setup` is of
        self.epoch_counters: dict[str, int] | None = None  # where they cannot be read at the epoch's end
        self.was_cut = False  # the fingerprints of an epoch, for want of time
        self._first_bytes = 0

    def begin(self, loader: Any) -> None:
        self.watch.reset()
        self.ids, self._contents, self._bytes = IdLog(self.id_key), FingerprintLog(), list[int]()
        share, advance = _WATCHED_BUDGET if self._is_watching else _TIMED_BUDGET
        self._loader, self._budget = loader, Budget(share, 0 if self.was_cut else advance)
        self.looks_at_contents, self.tokens = True, TokenCount()

    @contextmanager
    def epoch(self, loader: Any) -> Iterator[None]:
        self.begin(loader)
        with self.watch.watching():
            yield

    def look_at(self, batch: Any, size: int) -> None:
        """For each batch, once `ids` has it and for as long as `looks_at_contents`."""
        began, is_thorough = time.perf_counter(), self.depth == "thorough"
        if len(self.ids.sizes) == 1:
            self._first_bytes = self._first_bytes or bytes_in(batch)
            self._only_labels = not is_thorough and not self._needs_contents()
            if self._only_labels and not self._is_watching:
                self.looks_at_contents = False
                return
            if self._is_watching and not self._only_labels:
                self._budget.share = _WATCHED_SHARE_IF_NEEDED
        if self.watch.note_taker:
            self._bytes.append(bytes_in(batch))
        try:
            self._contents.add(
                fingerprints.of_batch(batch, size, is_thorough, self._is_watching, self._only_labels), size
            )
        except (TypeError, ValueError, RuntimeError):  # a kind of tensor that has no bytes to read
            self._contents.add({}, size)
        if self.depth in ("timed", "watched") and not self._budget.lasts_after(began):
            self.looks_at_contents, self.was_cut = False, True

    def _needs_contents(self) -> bool:
        if declaration_of(self._loader).source_field:
            return True
        if self.ids.complete:
            return False
        for handed in self.watch.handed.values():
            if handed.indices and handed.sizes[0] == self.ids.sizes[0]:
                share = (self._length_of(handed.iteration.sampler) or 0) * handed.sizes[0]
                # Ranks that each read all of a data set may hold one and the same, or each its own.
                return self._ranks > 1 and not 0 < share < 0.75 * (self._length_of(handed.iteration.dataset) or 0)
        return True

    def length(self, batch_size: int) -> int:
        """The samples in the data sets that DataLoaders are seen to read, or 0."""
        iterations = [handed.iteration for handed in self.watch.handed.values()]
        return sum((self._length_of(each.dataset) or 0) * (1 if each.collates else batch_size) for each in iterations)

    def samples_read(self, counted: int) -> int:
        """By the DataLoader's count where the batches are its own, since their first axis need not be the samples."""
        for each in self.watch.handed.values():
            if each.iteration.collates and each.batches >= len(self.ids.sizes):
                return (
                    len(each.indices or ())
                    or each.batches * getattr(each.iteration.sampler, "batch_size", 0)
                    or counted
                )
        return counted

    def notes(self, drained: bool) -> dict[str, Any]:
        """The fields of the epoch's record."""
        sizes = np.array(self.ids.sizes, np.int32)
        found: dict[str, Any] = {"sizes": sizes, "ids": self.ids.ids(), "contents": self._contents.columns()}
        found["tokens"] = self.tokens.fields()
        handed = self._source(len(sizes), drained)
        if handed:
            found |= self._from_the_dataloader(handed, sizes, found["ids"] is not None)
        elif len(self.watch.handed) == 1 and len(sizes) and not self.setup:
            (only,) = self.watch.handed.values()
            setup = setup_of(only.iteration, only.sizes[:2] == self.ids.sizes[:2], self._length_of)
            self.setup = setup | {"batch_size": None, "has_batch_sampler": False}
            self.dataset = only.iteration.dataset
        if self.watch.note_taker:
            found["inside"] = self._inside(handed, len(sizes))
        pids = self.watch.worker_pids()
        for pid in filter(memory.heap_bytes, pids):
            self.watch.worker_ends(pid)
        heap = sum(map(memory.heap_bytes, pids))
        if not self._is_watching:  # a script's own heap is not its loader's doing
            heap += max(memory.heap_bytes(os.getpid()) - memory.free_in_heap(), 0)
        found["memory"] = {
            "heap_bytes": heap,
            "batch_bytes": self._first_bytes,
            "copied_bytes": self.watch.copied_bytes,
        }
        self.watch.weighs_workers = False
        return found

    def _source(self, batches: int, drained: bool) -> Handed | None:
        """The DataLoader whose batches these are, one for one. What wraps it may read a few ahead."""
        ahead = 0 if drained else max(batches // 4, self._is_watching)
        matching = [each for each in self.watch.handed.values() if 0 <= each.batches - batches <= ahead]
        if len(matching) > 1:  # one inside another, or two side by side
            matching = [each for each in matching if each.iteration.collates]
        return matching[0] if batches and len(matching) == 1 else None

    def _from_the_dataloader(self, handed: Handed, sizes: np.ndarray, has_ids: bool) -> dict[str, Any]:
        iteration, notes, found = handed.iteration, handed.notes[: len(sizes)], dict[str, Any]()
        chosen = np.array(handed.sizes[: len(sizes)], np.int32) if handed.indices is not None else None
        if iteration.is_stream and notes and all(each and each.samples for each in notes):
            chosen = np.array([each.samples for each in notes if each], np.int32)
        is_bare = getattr(self._loader, "dataset", None) is iteration.dataset and iteration.collates
        if chosen is not None and is_bare and not has_ids and _says_nothing_of(sizes, chosen, self._ranks):
            sizes, found = chosen, {"sizes": chosen, "contents": {}}
        if chosen is not None and handed.indices is not None and np.array_equal(chosen, sizes):
            with suppress(IndexError, ValueError):  # a Subset's subclass that reads its indices otherwise
                indices = np.array(handed.indices[: sizes.sum()], np.int64)
                found["indices"] = narrowed(under_subsets(iteration.dataset, indices)[1])
        if notes and all(each and each.samples == size for each, size in zip(notes, sizes, strict=True)):
            log = FingerprintLog()
            for each in filter(None, notes):
                log.add(each.fingerprints, each.samples or 0)
            found["fetched"] = log.columns()
        if not self.setup:
            self.setup = setup_of(iteration, iteration.collates or "indices" in found, self._length_of)
            self.dataset = iteration.dataset
        if has_ids and not self.setup.get("parts") and not self._is_watching:  # they would only double the record
            found.pop("indices", None)
        return found

    def _inside(self, handed: Handed | None, batches: int) -> dict[str, Any]:
        notes = [each for each in (handed.notes[:batches] if handed else ()) if each]
        reads = np.array([read for each in notes for read in each.reads or [AS_ASKED] * (each.samples or 0)])
        iteration = handed and handed.iteration
        roots = {"dataset": iteration.dataset, "sampler": iteration.sampler} if iteration else {}
        counters = self.epoch_counters
        return {
            "batch_bytes": np.array(self._bytes if len(self._bytes) == batches else [0] * batches, np.int64),
            "draws": [draw for each in notes for draw in each.draws],
            "stand_ins": np.flatnonzero(reads == REPLACED),
            "after_errors": np.flatnonzero(reads == AFTER_AN_ERROR),
            "nones": sum(each.nones for each in notes),
            "asks_for_its_worker": any(each.asks_for_its_worker for each in notes),
            "epochs_in_rank": epoch_counters(**roots or {"loader": self._loader}) if counters is None else counters,
            "epochs_in_worker": next((each.epoch_counters for each in notes if each.epoch_counters), {}),
        }


def _says_nothing_of(sizes: np.ndarray, chosen: np.ndarray, ranks: int) -> bool:
    """Whether a batch's first axis is something else than its samples, as where they are packed or time comes first."""
    is_a_slice = ranks > 1 and sizes[0] * ranks == chosen[0]
    is_filtered = ((sizes <= chosen) & (2 * sizes > chosen)).mean() > 0.9
    return not is_a_slice and not is_filtered and (sizes == chosen).mean() < 0.1
