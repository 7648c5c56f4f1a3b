"""One of a watched loader's first passes, with the probe's notes on its samples."""

from types import SimpleNamespace
from typing import Any

import numpy as np

from feedbench.actors.compat import torch as torch_compat
from feedbench.actors.contracts.fingerprint import digest
from feedbench.actors.probe.batches import is_on_a_device, size_of
from feedbench.actors.probe.fetch_notes import Notes
from feedbench.actors.probe.probe import Probe
from feedbench.actors.probe.reachable import epoch_counters
from feedbench.actors.watch.careful import harmless_length

_SMALL = np.uint64(1 << 20)  # the audit takes a field of smaller numbers for labels
_MIXING = np.uint64(0x9E3779B97F4A7C15)


class AuditedPass:
    def __init__(self, dataset: Any, id_key: str, ranks: int, earlier: tuple[bool, bool]) -> None:
        """`earlier` is the last pass's `cuts`."""
        self.probe = Probe(id_key, "watched", ranks, length_of=harmless_length)
        self._taker = self.probe.watch.note_taker
        assert self._taker
        self.probe.was_cut, self._taker.takes_fingerprints = earlier[0], not earlier[1]
        self.probe.begin(SimpleNamespace(dataset=dataset))
        self.probe.watch.take_notes = lambda _, worker, number: (worker, number)  # looked up when they are wanted
        self.samples, self.is_drained, self.declared_batches = 0, False, None
        self._workers = list[int]()

    def begins(self, iterator: Any) -> None:
        self.probe.watch.begins(iteration := torch_compat.iteration_of(iterator))
        self.pids = iteration.worker_pids

    @property
    def batches(self) -> int:
        return len(self._workers)

    @property
    def cuts(self) -> tuple[bool, bool]:
        """Whether the fingerprints took too long: of the batches, and of their samples."""
        return self.probe.was_cut, not (self._taker and self._taker.takes_fingerprints)

    def add(self, batch: Any) -> int:
        probe = self.probe
        if not self._workers:
            iteration = next(iter(probe.watch.handed.values())).iteration
            probe.epoch_counters = epoch_counters(dataset=iteration.dataset, sampler=iteration.sampler)
            if is_on_a_device(batch):
                probe.ids.complete = probe.looks_at_contents = False
        try:
            size = probe.ids.add(batch)
        except (TypeError, LookupError):  # nobody chose that field for us
            probe.ids.complete = False
            probe.ids.sizes.append(size := size_of(batch))
        if probe.looks_at_contents:
            probe.look_at(batch, size)
        if len(self._workers) >= probe.tokens.next_batch:
            probe.tokens.add(batch, len(self._workers))
        self._workers.append(probe.watch.last)
        self.samples += size
        return size

    def fields(self, notes: dict[tuple[int, int], Notes], keeps_numbers: bool) -> dict[str, Any]:
        """Of a `RankEpoch`. Its times are in the timeline."""
        watch = self.probe.watch
        for handed in watch.handed.values():
            for place, key in enumerate(handed.notes):  # in place, since the script's thread may be adding one
                if isinstance(key, tuple):
                    handed.notes[place] = notes.get((self.pids[key[0]], key[1]))
        is_whole = self.is_drained or self.batches == self.declared_batches
        found = self.probe.notes(is_whole)
        if found["ids"] is not None and found["ids"].dtype.kind == "S":
            found["ids"] = np.array([b"%016x" % digest(each) for each in found["ids"].tolist()], np.bytes_)
        for stage in () if keeps_numbers else ("contents", "fetched"):
            found[stage] = {name: _scrambled(column) for name, column in found.get(stage, {}).items()}
        return found | {
            "started": 0,
            "arrived": np.empty(0),
            "finished": np.empty(0),
            "workers": np.array(self._workers, np.int16),
            "worker_batches": list(watch.made) if any(watch.made) else None,
            "declared_batches": self.declared_batches,
            "stopped": "drained" if is_whole else "deadline",
        }


def _scrambled(column: np.ndarray) -> np.ndarray:
    """A whole number is its own fingerprint, and no sample's contents are to be stored."""
    mixed = (column + np.uint64(1)) * _MIXING
    return np.where(column < _SMALL, mixed % _SMALL, mixed)
