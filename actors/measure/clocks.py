"""The clocks of the timed loop. A mark costs next to nothing, and is turned into seconds after the epoch."""

import time
from collections.abc import Callable
from itertools import pairwise
from typing import Any, Protocol

import numpy as np
import torch


class Clock(Protocol):
    mark: Callable[[], Any]

    def seconds(self, marks: list[Any]) -> np.ndarray:
        """The time from the first mark to each of the others."""


class HostClock:
    def __init__(self, now: Callable[[], float] = time.perf_counter) -> None:
        self.mark: Callable[[], Any] = now

    def seconds(self, marks: list[Any]) -> np.ndarray:
        return np.array(marks[1:], np.float64) - marks[0]


class CudaClock:
    """The GPU's own time. An event that is queued behind a running step is stamped when that step ends, so the gap
    before a batch is the time that the GPU sat idle, and the host never has to wait for it."""

    def __init__(self) -> None:
        self.mark: Callable[[], Any] = self._record

    @staticmethod
    def _record() -> Any:
        event = torch.cuda.Event(enable_timing=True)
        event.record()
        return event

    def seconds(self, marks: list[Any]) -> np.ndarray:
        marks[-1].synchronize()
        # From one to the next: the result is a float32, which after an hour could not tell a millisecond's gap.
        return np.cumsum([a.elapsed_time(b) for a, b in pairwise(marks)], dtype=np.float64) / 1000
