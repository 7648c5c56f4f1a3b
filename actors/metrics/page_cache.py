"""Warming and emptying the page cache for a trial's files, and measuring how much of them it holds."""

import ctypes
import mmap
import os
import stat
from collections.abc import Callable, Collection
from contextlib import suppress
from pathlib import Path

import numpy as np
import psutil

_MOST_LOOKED_AT = 500  # files, evenly spread, from which the size and residency of the rest are judged


def room() -> int:
    """The bytes of data that can stay cached: three quarters of the free memory, or of a container's limit."""
    available = psutil.virtual_memory().available
    for limit in ("memory.max", "memory/memory.limit_in_bytes"):
        with suppress(OSError, ValueError):
            available = min(available, int(Path("/sys/fs/cgroup", limit).read_text()))
    return available * 3 // 4


def _sizes(paths: list[str]) -> dict[str, int]:
    """Of a sample of the paths, with 0 for what is not a plain file."""
    sizes = dict.fromkeys(paths[:: 1 + len(paths) // _MOST_LOOKED_AT], 0)
    for path in sizes:
        with suppress(OSError):
            status = os.stat(path)
            sizes[path] = status.st_size if stat.S_ISREG(status.st_mode) else 0
    return sizes


def total_bytes(paths: list[str]) -> int:
    sizes = _sizes(paths)
    return sum(sizes.values()) * len(paths) // len(sizes) if paths else 0


def _resident_bytes(path: str, size: int) -> int:
    pages = np.zeros(-(-size // mmap.PAGESIZE), np.uint8)
    with open(path, "rb") as file, mmap.mmap(file.fileno(), size, access=mmap.ACCESS_READ) as mapped:
        address = np.frombuffer(mapped, np.uint8).ctypes.data
        if ctypes.CDLL(None, use_errno=True).mincore(ctypes.c_void_p(address), ctypes.c_size_t(size), pages.ctypes):
            raise OSError(ctypes.get_errno(), "mincore failed", path)
    return min(int(np.count_nonzero(pages & 1)) * mmap.PAGESIZE, size)


def resident_fraction(paths: list[str]) -> float | None:
    """None where it cannot be told: Linux calls every page resident unless we own the file or may write it."""
    sizes = {path: size for path, size in _sizes(paths).items() if size}
    with suppress(OSError, ValueError):  # a loader's own files may come and go
        if sizes and all(os.stat(path).st_uid == os.geteuid() or os.access(path, os.W_OK) for path in sizes):
            return sum(map(_resident_bytes, sizes, sizes.values())) / sum(sizes.values())
    return None


def warm(paths: list[str], on_progress: Callable[[int], None] = lambda _: None) -> None:
    """Read the files, as far as there is room."""
    if (resident_fraction(paths) or 0) > 0.995:
        return
    left, buffer = room(), bytearray(1 << 20)
    for path in paths:
        with suppress(OSError), open(path, "rb", buffering=0) as file:
            while left > 0 and (read := file.readinto(buffer)):
                on_progress(read)
                left -= read


def drop(path: str) -> None:
    """Needs no privilege. Pages that are not yet written, or that a process has mapped, stay."""
    with suppress(OSError):
        if hasattr(os, "posix_fadvise") and os.path.isfile(path):
            descriptor = os.open(path, os.O_RDONLY)
            try:
                os.posix_fadvise(descriptor, 0, 0, os.POSIX_FADV_DONTNEED)
            finally:
                os.close(descriptor)


def empty(paths: Collection[str], on_progress: Callable[[int], None] = lambda _: None) -> None:
    os.sync()
    for path in paths:
        drop(path)
        on_progress(1)


def unmap(is_data: Callable[[str], bool]) -> None:
    """Let go of the pages of data files that this process has mapped. They are read again when they are touched."""
    with suppress(OSError):
        lines = Path("/proc/self/maps").read_text(errors="surrogateescape").splitlines()
        regions = [(fields[0], fields[1], fields[5]) for line in lines if len(fields := line.split(None, 5)) == 6]
        programs = {path for _, rights, path in regions if "x" in rights}
        for addresses, rights, path in regions:
            # A private mapping that can be written may hold changes, which this would undo.
            if rights in ("r--p", "r--s", "rw-s") and path not in programs and is_data(path):
                start, end = (int(address, 16) for address in addresses.split("-"))
                ctypes.CDLL(None).madvise(ctypes.c_void_p(start), ctypes.c_size_t(end - start), mmap.MADV_DONTNEED)
