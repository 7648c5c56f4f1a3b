"""CPython, for the fork server and the watch."""

import _posixshmem
import atexit
import multiprocessing
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress


def forget_exit_functions() -> None:
    atexit._clear()


def run_exit_functions() -> None:
    atexit._run_exitfuncs()


def on_new_shared_memory(note: Callable[[str, int], object]) -> None:
    """`note(name, inode)` is called for each named segment that this process or its forks create."""
    create = _posixshmem.shm_open

    def noting(name: str, flags: int, mode: int = 0o777) -> int:
        descriptor = create(name, flags, mode)
        if flags & os.O_CREAT:
            note(name, os.fstat(descriptor).st_ino)
        return descriptor

    _posixshmem.shm_open = noting


def remove_shared_memory(name: str, inode: int) -> None:
    with suppress(OSError), open(_posixshmem.shm_open(name, os.O_RDONLY, 0), "rb") as segment:
        if os.fstat(segment.fileno()).st_ino == inode:  # the name may be someone else's by now
            _posixshmem.shm_unlink(name)


def start_method() -> str:
    """Asked without settling it, which a script may yet want to do."""
    return multiprocessing.get_start_method(allow_none=True) or multiprocessing.get_all_start_methods()[0]


@contextmanager
def forking() -> Iterator[None]:
    """In place of the fork server, which is Python's default. The probe sees into workers that are forked."""
    before = multiprocessing.get_start_method(allow_none=True)
    if start_method() == "forkserver":
        multiprocessing.set_start_method("fork", force=True)
    try:
        yield
    finally:
        multiprocessing.set_start_method(before, force=True)


def tell_children(name: str, value: object) -> None:
    """Those that multiprocessing starts from now on, by any method. A variable would not pass a fork server."""
    multiprocessing.current_process()._config[name] = value  # type: ignore[attr-defined]


def told_by_parent(name: str) -> object:
    return multiprocessing.current_process()._config.get(name)  # type: ignore[attr-defined]
