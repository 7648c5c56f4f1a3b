"""When an epoch has gone on for long enough. Each of these is asked after every step, and answers True to stop."""

import time
from bisect import bisect_left
from collections.abc import Callable
from typing import Any

from feedbench.actors.contracts.record import WARM_UP_SHARE
from feedbench.actors.metrics.family import family_heap_bytes
from feedbench.actors.runtime.counters import MARKS, SAMPLES

_LOOKS = 200  # in a window of the least length
_LONGEST = 4  # times that length
_STEADY = 1.10  # the most that the rates of a window's two halves may differ by
_FALLING = 1.03  # and the most that is let pass where it falls, as when a queue has run dry, until time is up
_CHANGING, _MOST_RESTARTS = 1.25, 5  # halves that still differ by so much at the longest begin the window anew
_PAUSES = 8  # a window spans so many of the loader's longest, since queues and downloads deliver in bursts
_LEAST_BATCHES = 8
_GROWING, _MOST_GROWTHS = 1.1, 3  # memory that grew by so much begins it anew, but a leak must not do so forever


class Window:
    """Goes on until the rate is steady, on every rank.

    A queue holds no more than was made before the first batch, so it flatters the rate only for a few times as long
    as that took. That head start counts as a pause. A loader whose memory still grows is not warm either: a shuffle
    buffer can pin more of its files for several fillings, and new pages are slow.
    """

    def __init__(
        self,
        seconds: float,
        workers: int,
        head_start: float,
        counters: Any,
        all_have_arrived: Callable[[], bool],
        in_warm_up: Callable[[int], object],
        now: Callable[[], float] = time.perf_counter,
        memory: Callable[[], int] = family_heap_bytes,
    ) -> None:
        self._seconds, self._workers, self._counters, self._now = seconds, workers, counters, now
        self._all_have_arrived = all_have_arrived
        self._in_warm_up, self._next_look, self._restarts = in_warm_up, 0.0, 0
        self._memory, self._held, self._growths = memory, 0, 0
        self.settled: bool | None = None  # None until this rank has seen enough
        self._begin(now() - head_start, 0)

    def _begin(self, began: float, batches: int) -> None:
        self._began, self.batches_before = began, batches
        self._times, self._samples = list[float](), list[int]()
        self._longest_pause, self._has_told = 0.0, False

    def __call__(self) -> bool:
        if (now := self._now()) < self._next_look:
            return False
        self._next_look = now + self._seconds / _LOOKS
        if self._times:
            self._longest_pause = max(self._longest_pause, now - self._times[-1])
        self._times.append(now)
        self._samples.append(self._counters[SAMPLES])
        elapsed, batches = now - self._times[0], self._counters[MARKS] // 2
        if not self._has_told and elapsed >= self._seconds * WARM_UP_SHARE / 2:
            self._has_told = True
            self._in_warm_up(batches)
            self._held = self._memory()
        if self.settled is None and elapsed >= self._seconds and batches - self.batches_before >= _LEAST_BATCHES:
            self._judge(elapsed, batches)
        return self.settled is not None and self._all_have_arrived()

    def _judge(self, elapsed: float, batches: int) -> None:
        fall = self._fall()
        # Over fewer than four bursts, the halves would differ whatever the rate.
        longest = _LONGEST * min(max(self._seconds, self._longest_pause), _LONGEST * self._seconds)
        steady = elapsed >= _PAUSES * self._longest_pause and 1 / _STEADY <= fall <= _STEADY
        if steady and fall <= _FALLING and elapsed >= _PAUSES * (self._times[0] - self._began):
            self.settled = True
        elif elapsed >= longest and batches - self.batches_before >= 4 * self._workers:
            if 1 / _CHANGING <= fall <= _CHANGING or self._restarts == _MOST_RESTARTS:
                self.settled = steady
            else:  # all of it was warm-up, as when the first batches download every shard
                self._restarts += 1
                self._begin(self._times[-1], batches)
        if self.settled and self._growths < _MOST_GROWTHS and self._memory() > _GROWING * self._held:
            self.settled, self._growths = None, self._growths + 1
            self._begin(self._times[-1], batches)

    def _fall(self) -> float:
        """The rate in the first half after the warm-up, over that in the second. 0 if a pause fills either."""
        times, samples = self._times, self._samples
        shares = WARM_UP_SHARE, (1 + WARM_UP_SHARE) / 2
        start, middle = (bisect_left(times, times[0] + share * (times[-1] - times[0])) for share in shares)
        if not times[start] < times[middle] < times[-1] or samples[-1] == samples[middle]:
            return 0
        first, second = ((samples[b] - samples[a]) / (times[b] - times[a]) for a, b in ((start, middle), (middle, -1)))
        return first / second


def deadline(seconds: float) -> Callable[[], bool]:
    end = time.monotonic() + seconds
    return lambda: time.monotonic() > end


def while_it_can_finish(samples: float, end: float, counters: Any) -> Callable[[], bool]:
    """Gives up as soon as the pace shows that so many samples will not have come by the monotonic time `end`."""
    before, began = counters[SAMPLES], 0.0

    def is_hopeless() -> bool:
        nonlocal began
        now = time.monotonic()
        began = began or now
        done = max(counters[SAMPLES] - before, 1)
        return now > end or (now - began > 3 and began + (now - began) * samples / done > end)

    return is_hopeless
