"""Keeps a prepare from changing a data set while a run reads it.

The lock is on the data set's folder itself, which takes no right to write, and which a prepare never replaces.
"""

import fcntl
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from feedbench.actors.contracts import storage
from feedbench.actors.contracts.errors import UsageError
from feedbench.orchestrator.console import say

_MOST_WAIT_SECONDS = 600
_held: set[int] = set()


def _close_inherited() -> None:
    """A lock lasts while any copy of its descriptor is open, and a forked child may outlive the run."""
    while _held:
        os.close(_held.pop())


os.register_at_fork(after_in_child=_close_inherited)


@contextmanager
def reading(folder: str) -> Iterator[None]:
    """Any number of runs may hold it. Read the manifest inside: until then the data set can be replaced."""
    with _opened(folder) as descriptor:
        deadline, said = time.monotonic() + _MOST_WAIT_SECONDS, False
        while _is_taken(descriptor, fcntl.LOCK_SH):
            if time.monotonic() > deadline:
                raise UsageError(f"a prepare is still moving new data into {folder}. Run again when it has ended.")
            if not said:
                say(f"Waiting for a prepare to move new data into {folder}")
                said = True
            time.sleep(0.05)
        yield


@contextmanager
def changing(folder: str, remark: str = "") -> Iterator[None]:
    """Refuses while a run reads the data set, and keeps new runs waiting."""
    with _opened(folder) as descriptor:
        if _is_taken(descriptor, fcntl.LOCK_EX):
            raise UsageError(
                f"a run is reading {folder}, so it is left as it is. "
                f"Prepare again when the run has ended, or choose another --output-dir.{remark}"
            )
        yield


@contextmanager
def _opened(folder: str) -> Iterator[int | None]:
    descriptor, process = None, os.getpid()
    if not storage.is_remote(folder):
        with suppress(OSError):  # no data set yet, or one that may not be listed
            _held.add(descriptor := os.open(folder, os.O_RDONLY | os.O_DIRECTORY))
    try:
        yield descriptor
    finally:
        if descriptor is not None and os.getpid() == process:
            with suppress(OSError):  # a child that C code forked still has its copy
                fcntl.flock(descriptor, fcntl.LOCK_UN)
            _held.discard(descriptor)
            os.close(descriptor)


def _is_taken(descriptor: int | None, kind: int) -> bool:
    """Takes the lock, unless another holds it."""
    if descriptor is None:
        return False
    try:
        fcntl.flock(descriptor, kind | fcntl.LOCK_NB)
    except OSError as error:
        return isinstance(error, BlockingIOError)  # any other error is that of a file system without locks
    return False
