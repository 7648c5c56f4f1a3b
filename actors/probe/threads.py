"""What Linux can do for a thread. Elsewhere these do nothing."""

import ctypes
import os
import platform
import struct
import sys
import threading
import time
from contextlib import suppress

_SCHED_SETATTR = {"x86_64": 314, "aarch64": 274}
_PR_SET_TIMERSLACK, _SHORTEST_SLICE_NANOSECONDS = 29, 100_000


def cpu_seconds_of(thread: threading.Thread | None) -> float:
    """By its number, since asking by the handle of a thread that has just ended would crash."""
    if sys.platform == "linux" and thread and thread.native_id:
        with suppress(OSError):
            return time.clock_gettime(~thread.native_id << 3 | 6)
    return 0


def wake_on_time() -> None:
    """From Linux 6.6 a thread that wakes may wait until a running one blocks, unless it asks for short turns (6.12)."""
    if sys.platform != "linux":
        return
    libc = ctypes.CDLL(None)
    libc.prctl(_PR_SET_TIMERSLACK, ctypes.c_ulong(1), 0, 0, 0)
    if (number := _SCHED_SETATTR.get(platform.machine())) and os.sched_getscheduler(0) == os.SCHED_OTHER:
        niceness = os.getpriority(os.PRIO_PROCESS, 0)
        libc.syscall(number, 0, struct.pack("IIQiIQQQ", 48, 0, 0, niceness, 0, _SHORTEST_SLICE_NANOSECONDS, 0, 0), 0)
