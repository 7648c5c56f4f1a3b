"""Gives a trial the page cache that training would have, or the one that was asked for."""

import os
import signal
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil

from feedbench.actors.contracts import storage
from feedbench.actors.contracts.context import LoaderContext
from feedbench.actors.metrics import page_cache
from feedbench.actors.metrics.family import family
from feedbench.actors.probe.opened_files import MOST_LISTED, OpenedFiles, is_data
from feedbench.actors.runtime.counters import PHASE, SET_UP_BYTES
from feedbench.actors.runtime.messages import Phase, Start
from feedbench.actors.runtime.process_group import Peers

_STILL_COLD = 0.1  # the share of the data that may be left in memory
_UNMAP = signal.SIGURG  # which a process that has no handler for it ignores


def _bytes_read() -> tuple[int, int] | None:
    """By this rank and its workers, past and present: from a disk, and through read() from anywhere."""
    counts = []
    for process in family():
        with suppress(psutil.Error, AttributeError, ValueError, NotImplementedError):
            counts.append(process.io_counters())
    return (sum(each.read_bytes for each in counts), sum(each.read_chars for each in counts)) if counts else None


class TrialCache:
    """Made before the loader's file is imported. Every rank calls each method, and a node's first does the work."""

    def __init__(self, asked: str | None, start: Start, scratch: str, peers: Peers, counters: Any) -> None:
        self._spec, self._peers, self._counters = start.spec, peers, counters
        self._asked, self._is_first_here = asked, not start.placement.local_rank
        self._files: list[str] = []
        self._opened: OpenedFiles | None = None
        self.state: str | None = None
        self.resident_fraction: float | None = None
        if asked in ("auto", "cold"):
            signal.signal(_UNMAP, lambda *_: page_cache.unmap(is_data))
            if not self._spec.cell.is_built_in:
                self._opened = OpenedFiles(f"{scratch}/opened-files", self._is_like_too_large_a_set)

    def _is_like_too_large_a_set(self, files: list[str]) -> bool:
        return page_cache.total_bytes(files) / len(files) * self._spec.samples > page_cache.room()

    def count(self, size: int) -> None:
        self._counters[SET_UP_BYTES] += size

    def prepare(self, ctx: LoaderContext) -> None:
        """Once the loader is built, when it is known which formats it reads."""
        if not self._asked:
            return
        self._counters[PHASE] = Phase.CACHING
        self._files = _prepared_files(ctx) if self._is_first_here else []
        full_samples = self._spec.data and self._spec.data.manifest.full_samples
        whole = full / self._spec.samples if (full := full_samples or self._spec.whole_samples) else 1
        is_too_large = self._peers.meet(page_cache.total_bytes(self._files) * whole > page_cache.room())
        if self._asked == "cold" or (self._asked == "auto" and is_too_large):
            self.state = "cold"
            if "files" in ctx.formats_read and not self._opened:
                self._opened = OpenedFiles(f"{ctx.scratch}/opened-files", bool)
            if self._opened:
                self._opened.before_first_opening = page_cache.drop
        elif self._files:
            self.state = "warm"
            page_cache.warm(self._files, self.count)
            self.resident_fraction = page_cache.resident_fraction(self._files)
        self._read_before = _bytes_read() if self._opened else None

    def before_epoch(self) -> None:
        if self.state != "cold":
            return
        self._counters[PHASE] = Phase.CACHING
        for process in family():
            with suppress(psutil.Error):
                process.send_signal(_UNMAP)
        time.sleep(0.02)
        self._peers.meet()
        if self._opened:
            self._opened.next_epoch()
        if self._is_first_here:
            files = [*self._files[:MOST_LISTED], *(path for each in self._own_files() for path in each)]
            for pause in (0.1, 0.3, 0):  # a busy worker may take a moment to let go of its pages
                page_cache.empty(files, self.count)
                if (resident := page_cache.resident_fraction(files)) is None or resident <= _STILL_COLD:
                    break
                time.sleep(pause)
            if resident is not None:
                self.resident_fraction = max(resident, self.resident_fraction or 0)

    def _own_files(self) -> tuple[list[str], list[str]]:
        return self._opened.so_far() if self._opened else ([], [])

    def finish(self, delivered: int, was_cut: bool) -> None:
        """`state` is then what came about. A window over a user's files that outgrow memory leaves none cached."""
        if self.state == "cold" and (self.resident_fraction or 0) > _STILL_COLD:
            self.state = "warm"
        if not self._opened or not self._read_before or not (read := _bytes_read()):
            return
        from_disk, from_anywhere = (now - before for now, before in zip(read, self._read_before, strict=True))
        if self._asked == "cold":
            has_files = bool(self._files) or any(map(page_cache.total_bytes, self._own_files()))
            if not self._peers.meet(has_files and from_disk >= delivered) and self.state == "cold":
                self.state = None
        elif was_cut and self._is_first_here and not self._files:
            self._counters[PHASE] = Phase.CACHING
            opened, listed = self._own_files()
            known = page_cache.total_bytes(opened) + page_cache.total_bytes(listed)
            if max(known, min(known, from_anywhere) * self._spec.samples / max(delivered, 1)) > page_cache.room():
                page_cache.empty([*opened, *listed], self.count)
                self.state = "cold"


def _prepared_files(ctx: LoaderContext) -> list[str]:
    """A loader that copied the data to its scratch folder reads that copy."""
    files = [str(path) for path in Path(ctx.scratch).rglob("*.arrow")]
    if files or not (data := ctx.prepared) or storage.is_remote(data.folder):
        return files
    if "files" in ctx.formats_read:
        files = [f"{folder}/{name}" for folder, _, names in os.walk(data.path("files")) for name in names]
    return files + data.files_of(ctx.formats_read)
