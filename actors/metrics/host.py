"""A node's CPU and memory, as a whole and for one trial's processes."""

import ctypes
import os
import platform
import re
import shutil
import socket
import time
from contextlib import suppress
from pathlib import Path

import psutil

from actors.contracts.record import GpuReading, Hardware, Reading, Usage
from actors.metrics.nvml import Gpus


def usable_cpus() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def _has_cuda_driver() -> bool:
    with suppress(OSError):
        return bool(ctypes.CDLL("libcuda.so.1"))
    return False


def hardware(gpus: Gpus, address: str) -> Hardware:
    info = Path("/proc/cpuinfo")
    model = re.search(r"model name\s*: (.*)", info.read_text()) if info.exists() else None
    return Hardware(
        hostname=socket.gethostname(),
        has_cuda=bool(gpus.names() and _has_cuda_driver()),
        address=address,
        cpu=model[1] if model else platform.machine(),
        cpus=usable_cpus(),
        memory_bytes=psutil.virtual_memory().total,
        gpu_names=gpus.names(),
        gpu_driver=gpus.driver(),
    )


def read_host(gpus: list[GpuReading]) -> Reading:
    times, memory = psutil.cpu_times(), psutil.virtual_memory()
    total = sum(times) - getattr(times, "guest", 0) - getattr(times, "guest_nice", 0)  # these are within `user` too
    return Reading(
        time=time.time(),
        busy_cpu_seconds=total - times.idle - getattr(times, "iowait", 0),
        total_cpu_seconds=total,
        ram_bytes=memory.total - memory.available,
        shm_bytes=shutil.disk_usage("/dev/shm").used if os.path.isdir("/dev/shm") else None,
        gpus=gpus,
    )


class TrialProcesses:
    """The ranks, their workers, and the Ray workers that they set going, which are children of the raylet.

    Made in a rank, before any loader is: Ray's processes that are already at work by then are not the trial's.
    """

    def __init__(self) -> None:
        parents = psutil.Process().parents()
        self._root = next((parent for parent in parents if parent.name() == "raylet"), parents[0])
        self._others: set[psutil.Process] = set()
        if self._root.name() == "raylet":
            for process in self._root.children():
                with suppress(psutil.Error):
                    if not process.name().startswith("ray::IDLE"):
                        self._others |= {process, *process.children()}  # such as a Train worker and its fork server
        self._cpu_before: dict[psutil.Process, float] = {}

    def _members(self) -> list[psutil.Process]:
        return [process for process in self._root.children(recursive=True) if process not in self._others]

    def _cpu_seconds(self) -> dict[psutil.Process, float]:
        """A process's time includes that of the children that it has outlived."""
        seconds = {}
        for process in (self._root, *self._members()):
            with suppress(psutil.Error):
                seconds[process] = sum(process.cpu_times()[:4])
        return seconds

    def start(self) -> None:
        self._cpu_before = self._cpu_seconds()
        self._before = read_host([])

    def stop(self) -> Usage:
        after, seconds = read_host([]), self._cpu_seconds()
        memory = 0
        for process in seconds.keys() - {self._root}:
            with suppress(psutil.Error):
                # Forked workers share most of their pages, which the proportional size counts once.
                memory += getattr(process.memory_full_info(), "pss", 0)
        used = max(sum(seconds.values()) - sum(self._cpu_before.values()), 0)
        return Usage(before=self._before, after=after, cpu_seconds=used, memory_bytes=memory or None)
