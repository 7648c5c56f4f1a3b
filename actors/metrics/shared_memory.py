"""Telling a failure for want of shared memory, through which a DataLoader's workers hand over their batches."""

import math
import os
import re
import shutil

_FULL = re.compile(r"(shared memory|/torch_)[^\n]*No space left")
_BUS_ERROR = re.compile(r"bus error", re.IGNORECASE)


def shortage(log: str, batch_bytes: int, batches: int, ranks: int) -> str | None:
    """`batches` are those that each of the node's ranks may hold at once."""
    if not os.path.isdir("/dev/shm"):
        return None
    size, needed = shutil.disk_usage("/dev/shm").total, batch_bytes * batches * ranks
    if not _FULL.search(log) and not (_BUS_ERROR.search(log) and needed > size):
        return None
    text = f"out of shared memory: /dev/shm has {size / 2**20:,.0f} MB"
    if needed:
        text += (
            f", and this set-up needs about {needed / 2**20:,.0f} MB, for {batches * ranks} batches of "
            f"{batch_bytes / 2**20:,.1f} MB at once"
        )
    if 0 < needed < size:
        text += ", so other files or kept batches took the rest"
    flag = f"--shm-size={math.ceil(2 * max(needed, size) / 2**30)}g"
    return f"{text}. Start Docker with {flag}, or on Kubernetes mount an emptyDir with medium: Memory at /dev/shm"
