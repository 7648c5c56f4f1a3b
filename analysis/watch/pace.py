"""How fast a watched loader's ranks went, and how long their devices waited."""

from dataclasses import dataclass

import numpy as np

from feedbench.actors.contracts.watched import Timeline

_WARMING_STEPS, _LEAST_LATER_STEPS = 3, 5
_PARTS, _LEAST_IN_A_PART = 5, 4


@dataclass(frozen=True)
class Pace:
    """Times are in seconds, over all passes."""

    samples: int
    batches: int  # of one rank
    passes: int
    seconds: float
    stall_seconds: float
    start_seconds: float  # the part of that which was for each pass's first batch
    first_batch_seconds: float  # of the first pass
    wait_seconds: list[float]  # by rank
    warm_up_seconds: float  # in the first steps, and left out
    periods: np.ndarray  # from one batch to the next, on the first rank
    part_rates: list[float]  # of consecutive parts, which stand in for repeats
    by_pass: dict[int, tuple[float, float]]  # seconds, and those of stall

    @property
    def step_seconds(self) -> float:
        return (self.seconds - self.stall_seconds) / self.batches

    @property
    def once_seconds(self) -> float:
        """What the very first batch took beyond a later pass's first, or with one pass beyond any other."""
        if self.passes < 2:
            return max(self.first_batch_seconds - self.steady_wait_seconds - self.step_seconds, 0) * (self.batches > 1)
        return max(self.first_batch_seconds - (self.start_seconds - self.first_batch_seconds) / (self.passes - 1), 0)

    @property
    def going_seconds(self) -> float:
        return self.seconds - self.once_seconds

    @property
    def steady_wait_seconds(self) -> float:
        """For one batch."""
        return max(self.stall_seconds - self.start_seconds, 0) / self.batches


def _steps(timeline: Timeline) -> tuple[np.ndarray, float, float]:
    """Each one's time, their mean, and the warm-up: what the first took beyond all later ones, as in compiling."""
    steps = timeline.step_times.astype(np.float64)
    first, later = steps[:_WARMING_STEPS], steps[_WARMING_STEPS:][~np.isnan(steps[_WARMING_STEPS:])]
    is_warming = first > (3 * np.quantile(later, 0.95) if len(later) >= _LEAST_LATER_STEPS else np.inf)
    warming, timed = float(first[is_warming].sum()), timeline.steps - int(is_warming.sum())
    mean = (timeline.step_seconds - warming) / timed if timed else 0
    first[is_warming] = mean
    return np.nan_to_num(steps, nan=mean), mean, warming - mean * int(is_warming.sum())


def _stall(waits: np.ndarray, steps: np.ndarray) -> float:
    """By rank and batch. Under DDP a rank that has its batch idles in its step until the last has its own.

    That is so only as far as its steps are longer than the quickest rank's, which they are not if ranks never meet.
    """
    together = min(waits.max(axis=0).sum(), (waits + steps).sum(axis=1).max() - steps.min(axis=0).sum())
    return float(max(together, waits.sum(axis=1).max()))


def pace_of(timelines: list[Timeline]) -> Pace:
    common, first = min(len(each.waits) for each in timelines), timelines[0]
    by_rank, means, warm_ups = zip(*map(_steps, timelines), strict=True)
    waits, steps = (
        np.array([each.waits[:common] for each in timelines], np.float64),
        np.array([each[:common] for each in by_rank]),
    )
    batches = max(each.batches for each in timelines)
    wait_seconds = [each.wait_seconds for each in timelines]
    seconds = max(each.wait_seconds + mean * each.batches for each, mean in zip(timelines, means, strict=True))
    alone = float(waits.sum(axis=1).max())
    stall = max(wait_seconds) * (_stall(waits, steps) / alone if alone else 1)
    periods, numbers = (waits + steps)[0], first.pass_numbers[:common]
    samples = sum(each.samples for each in timelines)
    parts = np.array_split(np.arange(1, common), _PARTS) if common > _PARTS * _LEAST_IN_A_PART else []
    rates = np.array([first.sizes[part].sum() / periods[part].sum() for part in parts])
    masks = {int(number): numbers == number for number in np.unique(numbers)[:100]}
    return Pace(
        samples=samples,
        batches=batches,
        passes=max(each.passes for each in timelines),
        seconds=seconds,
        stall_seconds=min(stall, seconds),
        start_seconds=max(each.start_seconds for each in timelines),
        first_batch_seconds=float(waits[:, 0].max()),
        wait_seconds=wait_seconds,
        warm_up_seconds=max(warm_ups),
        periods=periods[1:],
        part_rates=(rates * samples / seconds / np.median(rates)).tolist() if parts else [samples / seconds],
        by_pass={
            number: (float((waits + steps)[:, mask].sum(axis=1).max()), _stall(waits[:, mask], steps[:, mask]))
            for number, mask in masks.items()
        },
    )
