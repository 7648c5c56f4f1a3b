"""The cores that this process may use."""

import os
from contextlib import suppress
from pathlib import Path


def usable_cpus() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def cpus_within_quota() -> int:
    """A container's."""
    with suppress(OSError, ValueError):
        quota, period = Path("/sys/fs/cgroup/cpu.max").read_text().split()
        return min(usable_cpus(), max(int(quota) // int(period), 1))
    return usable_cpus()
