"""Which files a loader reads: those that it opens from Python, maps or holds open, or whose folder it lists."""

import mmap
import os
import sys
from collections.abc import Callable
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import Any

import psutil

from feedbench.actors.metrics.family import family

_EVENTS = frozenset(("open", "os.scandir", "os.listdir"))
_PYTHON = sys.prefix, sys.base_prefix, os.path.realpath(sys.prefix), os.path.realpath(sys.base_prefix)
_NOT_DATA = tuple(f"{folder}/" for folder in ("/proc", "/sys", "/dev", "/etc", "/usr/lib", *_PYTHON))
_CODE = (".py", ".pyc", ".so", " (deleted)")
_ENOUGH_TO_JUDGE = 1000
MOST_LISTED = 200_000


def is_data(path: str) -> bool:
    return path.startswith("/") and not path.startswith(_NOT_DATA) and not path.endswith(_CODE) and ".so." not in path


class OpenedFiles:
    """Forked workers inherit it. All of a node's ranks write to one log."""

    def __init__(self, log: str, is_worth_following: Callable[[list[str]], bool]) -> None:
        """Following costs some microseconds for each file, so after the first thousand it goes on only if asked to."""
        self._log, self._is_worth_following = log, is_worth_following
        self._descriptor = os.open(log, os.O_WRONLY | os.O_CREAT | os.O_APPEND)
        self._epoch = memoryview(mmap.mmap(-1, 8)).cast("q")
        self._seen, self._seen_in, self._opened = {log}, 0, list[str]()
        self._events = _EVENTS
        self.before_first_opening: Callable[[str], None] | None = None  # in each epoch and process

        def hear(event: str, arguments: tuple[Any, ...]) -> None:
            if event in self._events and isinstance(arguments[0], str | bytes | os.PathLike):
                with suppress(OSError):  # or the loader's own call would fail
                    self._note(os.path.abspath(os.fsdecode(arguments[0])), is_folder=event != "open")

        sys.addaudithook(hear)

    def next_epoch(self) -> None:
        self._epoch[0] += 1

    def _note(self, path: str, is_folder: bool) -> None:
        if self._seen_in != self._epoch[0]:
            self._seen, self._seen_in = {self._log}, self._epoch[0]
        if path in self._seen or not is_data(path) or (is_folder and path in sys.path):
            return
        self._seen.add(path)
        os.write(self._descriptor, os.fsencode(path) + (b"/\0" if is_folder else b"\0"))
        if self.before_first_opening:
            self.before_first_opening(path)
        elif not is_folder and len(self._opened) < _ENOUGH_TO_JUDGE:
            self._opened.append(path)
            if len(self._opened) == _ENOUGH_TO_JUDGE and not self._is_worth_following(self._opened):
                self._events = frozenset()

    def so_far(self) -> tuple[list[str], list[str]]:
        """The files that were opened, and those that only lie in a folder that was listed."""
        noted = set(map(os.fsdecode, Path(self._log).read_bytes().split(b"\0")))
        for process in family():
            with suppress(psutil.Error):
                noted |= {each.path for each in process.open_files()} | {each.path for each in process.memory_maps()}
        folders, listed = {path for path in noted if path.endswith("/")}, list[str]()
        for folder in sorted(folders):
            with suppress(OSError), os.scandir(folder) as entries:
                listed += islice((entry.path for entry in entries if entry.is_file()), MOST_LISTED - len(listed))
        opened = sorted(filter(is_data, noted - folders - {self._log}))
        return opened, [path for path in listed if path not in noted and is_data(path)]
