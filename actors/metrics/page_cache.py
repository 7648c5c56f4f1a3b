"""Warming and emptying the page cache for a trial's files, and measuring how much of them it holds."""

import ctypes
import mmap
import os
from collections.abc import Callable

import numpy as np
import psutil


def _resident_bytes(path: str) -> int:
    size = os.path.getsize(path)
    if not size:
        return 0
    pages = np.zeros(-(-size // mmap.PAGESIZE), np.uint8)
    with open(path, "rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as mapped:
        address = np.frombuffer(mapped, np.uint8).ctypes.data
        if ctypes.CDLL(None, use_errno=True).mincore(ctypes.c_void_p(address), ctypes.c_size_t(size), pages.ctypes):
            raise OSError(ctypes.get_errno(), "mincore failed", path)
    return min(int(np.count_nonzero(pages & 1)) * mmap.PAGESIZE, size)


def resident_fraction(paths: list[str]) -> float | None:
    """None where it cannot be told: Linux calls every page resident unless we own the file or may write it."""
    total = sum(map(os.path.getsize, paths))
    if not total or not all(os.stat(path).st_uid == os.geteuid() or os.access(path, os.W_OK) for path in paths):
        return None
    return sum(map(_resident_bytes, paths)) / total


def warm(paths: list[str], on_progress: Callable[[int], None] = lambda _: None) -> None:
    """Read the files, as far as three quarters of the free memory go."""
    room, buffer = psutil.virtual_memory().available * 3 // 4, bytearray(1 << 20)
    for path in paths:
        room -= (size := os.path.getsize(path))
        if room < 0:
            return
        if _resident_bytes(path) < size or not os.access(path, os.W_OK):
            with open(path, "rb", buffering=0) as file:
                while read := file.readinto(buffer):
                    on_progress(read)
        else:
            on_progress(size)


def empty(paths: list[str], on_progress: Callable[[int], None] = lambda _: None) -> None:
    """Needs no privilege. Where the system lacks the call, nothing happens, and the resident fraction shows that."""
    if hasattr(os, "posix_fadvise"):
        for path in paths:
            with open(path, "rb") as file:
                os.fsync(file.fileno())  # pages that are not yet written cannot be dropped
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
            on_progress(os.path.getsize(path))
