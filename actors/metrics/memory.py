"""What a process holds in memory apart from files, as Linux tells it. Elsewhere all of it is 0."""

import ctypes
import re
from contextlib import suppress
from pathlib import Path


def _sizes(pid: int, file: str) -> dict[str, int]:
    with suppress(OSError):
        lines = re.findall(r"(\w+):\s+(\d+) kB", Path(f"/proc/{pid}/{file}").read_text(errors="replace"))
        return {name: 1024 * int(size) for name, size in lines}
    return {}


def heap_bytes(pid: int) -> int:
    return _sizes(pid, "status").get("RssAnon", 0)


def copied_bytes(worker: int, heap_at_fork: int) -> int:
    """How much of the heap that it was forked with a worker no longer shares."""
    sizes = _sizes(worker, "smaps_rollup")
    return max(min(heap_at_fork - sizes.get("Shared_Dirty", 0), sizes.get("Private_Dirty", 0)), 0)


class _Allocations(ctypes.Structure):
    _fields_ = (("before", ctypes.c_size_t * 8), ("free", ctypes.c_size_t), ("after", ctypes.c_size_t))


def free_in_heap() -> int:
    """What glibc's allocator holds for this process and is not in use. It can come to an epoch's batches."""
    if not (ask := getattr(ctypes.CDLL(None), "mallinfo2", None)):
        return 0
    ask.restype = _Allocations
    return ask().free
