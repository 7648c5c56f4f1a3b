"""When a loop asked for each batch and when it got it, on the clock of the device that it trains on."""

import time
from array import array
from collections import deque
from typing import Any

import numpy as np
import torch

from feedbench.actors.compat import torch as torch_compat

BEGUN, ENDED = -1, -2  # in place of a batch's size: iter() returned, or next() found no more
_MOST_BATCHES = 50_000  # that are kept one by one. The totals go on
_MOST_PENDING = 4096


class Timeline:
    def __init__(self) -> None:
        # For each batch: its pass and size, the wait for it, and the step after it, or NaN where that is not known.
        self._rows = array("d")
        self.batches = self.samples = self.passes = self.steps = 0
        self.wait_seconds = self.start_seconds = self.step_seconds = 0.0
        self._got: float | None = None  # when the last batch came, while its step is on
        self._owed, self._is_first = 0.0, False

    def add(self, asked: float, answered: float, size: int, follows_a_step: bool) -> None:
        if self._got is not None and follows_a_step:
            self.steps += 1
            self.step_seconds += asked - self._got
            if self.batches <= _MOST_BATCHES:
                self._rows[-1] = asked - self._got
        wait = answered - asked
        if size < 0:  # the next pass's first batch takes the blame
            self._got, self._is_first = None, True
            self._owed += wait
            return
        if self._is_first:
            wait, self._owed, self._is_first = wait + self._owed, 0.0, False
            self.start_seconds += wait
            self.passes += 1
        self._got = answered
        self.batches += 1
        self.samples += size
        self.wait_seconds += wait
        if self.batches <= _MOST_BATCHES:
            self._rows.fromlist([self.passes, size, wait, np.nan])

    def fields(self) -> dict[str, Any]:
        columns = np.array(self._rows[:], np.float32).reshape(-1, 4).T
        totals = "batches", "samples", "passes", "steps", "wait_seconds", "start_seconds", "step_seconds"
        series = dict(zip(("pass_numbers", "sizes", "waits", "step_times"), columns, strict=True))
        fields = series | {name: getattr(self, name) for name in totals}
        return fields | {name: fields[name] + self._owed for name in ("wait_seconds", "start_seconds")}


class GpuClock:
    """Events on the GPU's default stream, read once they have passed, so that the host never waits for them.

    An event that is queued behind a running step is stamped when that ends. So the time between two around next() is
    the time that the GPU sat idle, however long the host was there.
    """

    def __init__(self, device: int) -> None:
        self.device, self._stream = device, torch.cuda.default_stream(device)
        self._pending: deque[tuple[Any, Any, int, bool, Timeline]] = deque()
        self._spare: list[Any] = []
        self._last: Any = None
        self._seconds = 0.0

    def mark(self) -> Any:
        """None while a CUDA graph is captured, which any event would spoil."""
        if torch.cuda.is_current_stream_capturing() or len(self._pending) > _MOST_PENDING:
            return None
        event = self._spare.pop() if self._spare else torch.cuda.Event(enable_timing=True)
        event.record(self._stream)
        return event

    def add(self, timeline: Timeline, asked: Any, size: int, follows_a_step: bool) -> None:
        if asked and (answered := self.mark()):
            self._pending.append((asked, answered, size, follows_a_step, timeline))
        if not torch.cuda.is_current_stream_capturing():
            self.read(leaving=1)

    def read(self, leaving: int = 0) -> None:
        while len(self._pending) > leaving and self._pending[0][1].query():
            asked, answered, size, follows_a_step, timeline = self._pending.popleft()
            if self._last:
                self._seconds += self._last.elapsed_time(asked) / 1000
                self._spare.append(self._last)
            began = self._seconds
            self._seconds += asked.elapsed_time(answered) / 1000
            timeline.add(began, self._seconds, size, follows_a_step)
            self._spare.append(asked)
            self._last = answered

    def finish(self) -> None:
        """As the process ends."""
        patience = time.monotonic() + 0.5
        while self._pending and time.monotonic() < patience:
            self.read()


def gpu_in_use() -> int | None:
    """Asked without starting CUDA on any GPU that the script has left alone."""
    if not torch.cuda.is_initialized():
        return None
    started = list(filter(torch_compat.has_cuda_context, range(torch.cuda.device_count())))
    return max(started, key=torch.cuda.memory_allocated) if len(started) > 1 else next(iter(started), None)
