"""A node's CPU and memory, as a whole and for one trial's processes."""

import ctypes
import os
import platform
import re
import shutil
import socket
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import psutil

from feedbench.actors.contracts.names import WORKER_SERVER
from feedbench.actors.contracts.record import GpuSample, Hardware, HostSample, Usage
from feedbench.actors.metrics.cpus import usable_cpus
from feedbench.actors.metrics.family import STRANGERS
from feedbench.actors.metrics.nvml import Gpus


def _libcuda() -> ctypes.CDLL | None:
    with suppress(OSError):
        return ctypes.CDLL("libcuda.so.1")
    return None


def driver_cuda() -> int | None:
    """The newest CUDA that runs here, by its major version. A compatibility package can raise it above the driver's."""
    version = ctypes.c_int()
    if ask := getattr(_libcuda(), "cuDriverGetVersion", None):
        ask(ctypes.byref(version))
    return version.value // 1000 or None


def hardware(gpus: Gpus, address: str) -> Hardware:
    info = Path("/proc/cpuinfo")
    model = re.search(r"model name\s*: (.*)", info.read_text()) if info.exists() else None
    return Hardware(
        hostname=socket.gethostname(),
        has_cuda=bool(gpus.names() and _libcuda()),
        address=address,
        cpu=model[1] if model else platform.machine(),
        cpus=usable_cpus(),
        memory_bytes=psutil.virtual_memory().total,
        gpu_names=gpus.names(),
        gpu_driver=gpus.driver(),
    )


def read_host(gpus: list[GpuSample]) -> HostSample:
    times, memory = psutil.cpu_times(), psutil.virtual_memory()
    total = sum(times) - getattr(times, "guest", 0) - getattr(times, "guest_nice", 0)  # these are within `user` too
    return HostSample(
        time=time.time(),
        busy_cpu_seconds=total - times.idle - getattr(times, "iowait", 0),
        total_cpu_seconds=total,
        ram_bytes=memory.total - memory.available,
        shm_bytes=shutil.disk_usage("/dev/shm").used if os.path.isdir("/dev/shm") else None,
        gpus=gpus,
    )


def _is_fork_server(process: psutil.Process) -> bool:
    """A fork server leads its session's first process group, and each rank has a group of its own."""
    with suppress(OSError):
        return os.getpgid(process.pid) == os.getsid(process.pid)
    return False


class TrialProcesses:
    """The ranks with their workers, and the Ray workers that they set going, which are children of the raylet.

    Made in a rank, before any loader is: Ray's processes that are already at work by then are not the trial's.
    """

    def __init__(self) -> None:
        self.store_cpu_seconds: Callable[[], float] = float  # of an imitated store's server, so far
        self._raylet = psutil.Process(int(os.environ["RAY_RAYLET_PID"]))
        # The ranks descend from a Ray Train worker, which on an embedded Ray is a fork of the worker server.
        servers = [each for each in psutil.Process().parents() if str(each.pid) == os.environ.get(WORKER_SERVER)]
        self._parents = {each.pid: each for each in (self._raylet, *servers)}
        self._others: set[psutil.Process] = set()
        for process in self._descendants(recursive=False):
            with suppress(psutil.Error):
                if not process.name().startswith("ray::IDLE"):
                    servers = [child for child in process.children(recursive=True) if _is_fork_server(child)]
                    self._others |= {process, *servers}
        self._ray_workers: dict[psutil.Process, float] = {}
        self._stopped = threading.Event()

    def _descendants(self, recursive: bool) -> list[psutil.Process]:
        return [child for parent in self._parents.values() for child in parent.children(recursive)]

    def _cpu_seconds(self) -> tuple[float, list[psutil.Process]]:
        """The time of the trial's processes so far, and those that are alive.

        A rank's time includes that of the workers that it has outlived. The raylet keeps no such account, so each
        Ray worker's last known time is remembered.
        """
        uses_ray = "ray" in sys.modules and sys.modules["ray"].is_initialized()
        seconds, alive = sum(self._raylet.cpu_times()[:2]) * uses_ray, []  # it moves the objects
        for process in self._descendants(recursive=True):
            with suppress(psutil.Error):
                if process in self._others or process.pid in STRANGERS:
                    continue
                if (parent := process.ppid()) not in self._parents:
                    seconds += sum(process.cpu_times()[:4])
                elif uses_ray and parent == self._raylet.pid:
                    self._ray_workers[process] = sum(process.cpu_times()[:2])
                else:
                    continue
                alive.append(process)
        return seconds + sum(self._ray_workers.values()), alive

    def _follow_ray_workers(self) -> None:
        while not self._stopped.wait(0.9):  # Ray lets a worker idle for a second before it ends it
            self._cpu_seconds()

    def start(self) -> None:
        self._seconds_before = self._cpu_seconds()[0]
        self._stopped.clear()
        self._follower = threading.Thread(target=self._follow_ray_workers, daemon=True) if self._ray_workers else None
        if self._follower:
            self._follower.start()
        self._before, self._store_before = read_host([]), self.store_cpu_seconds()
        self._early: tuple[int, float] | None = None

    def note_early(self, batches: int) -> None:
        """So that what the start cost can be told from what a sample costs."""
        self._early = batches, max(self._cpu_seconds()[0] - self._seconds_before, 0)

    def stop(self, fetched_bytes: int | None = None, requests: int | None = None) -> Usage:
        after, of_store = read_host([]), self.store_cpu_seconds() - self._store_before
        self._stopped.set()
        if self._follower:
            self._follower.join()
        seconds, alive = self._cpu_seconds()
        memory = 0
        for process in alive:
            with suppress(psutil.Error):
                # Forked workers share most of their pages, which the proportional size counts once.
                memory += getattr(process.memory_full_info(), "pss", 0)
        used = max(seconds - self._seconds_before, 0)
        return Usage(
            before=self._before,
            after=after,
            cpu_seconds=used,
            memory_bytes=memory or None,
            fetched_bytes=fetched_bytes,
            requests=requests,
            store_cpu_seconds=of_store,
            early=self._early,
        )
