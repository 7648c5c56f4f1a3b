"""What a process holds in memory apart from files, as Linux tells it. Elsewhere all of it is 0."""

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
