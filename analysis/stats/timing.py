"""Throughput and stall from the ranks' clocks."""

from dataclasses import dataclass, replace

import numpy as np

from feedbench.actors.contracts.record import WARM_UP_SHARE, RankEpoch


@dataclass(frozen=True)
class Timing:
    """One epoch of all ranks."""

    samples: int
    steps: int
    seconds: float  # the slowest rank's, from asking for the iterator to its last step's end
    stall_seconds: float
    first_batch_seconds: float
    steady_samples: int  # these two leave out each rank's first batch
    steady_seconds: float
    wait_seconds: list[float]  # by rank, after its first batch


def waits(rank: RankEpoch) -> np.ndarray:
    """How long the device was idle before each batch."""
    return rank.arrived - np.append(0, rank.finished[:-1])[: len(rank.arrived)]


def timing(ranks: list[RankEpoch], in_lockstep: bool) -> Timing:
    gaps = np.zeros((len(ranks), max(len(rank.sizes) for rank in ranks)))
    for row, rank in zip(gaps, ranks, strict=True):
        row[: len(rank.sizes)] = waits(rank)
    busy = [rank for rank in ranks if len(rank.sizes)]
    seconds = float(max((rank.finished[-1] for rank in busy), default=0))
    # In lockstep one starved rank idles all, and looks like a long step on the others. Otherwise each idles alone.
    stall = gaps.max(axis=0, initial=0).sum() if in_lockstep else gaps.sum(axis=1).max()
    return Timing(
        samples=sum(int(rank.sizes.sum(dtype=np.int64)) for rank in ranks),
        steps=gaps.shape[1],
        seconds=seconds,
        stall_seconds=min(float(stall), seconds),
        first_batch_seconds=float(max((rank.arrived[0] for rank in busy), default=0)),
        steady_samples=sum(int(rank.sizes[1:].sum(dtype=np.int64)) for rank in ranks),
        steady_seconds=float(max((rank.finished[-1] - rank.finished[0] for rank in busy), default=0)),
        wait_seconds=gaps[:, 1:].sum(axis=1).tolist(),
    )


def after_download(epoch: Timing, seconds: float) -> Timing:
    """The device waits for that too."""
    return replace(
        epoch,
        seconds=epoch.seconds + seconds,
        stall_seconds=epoch.stall_seconds + seconds,
        first_batch_seconds=epoch.first_batch_seconds + seconds,
    )


def first_batches(ranks: list[RankEpoch], count: int) -> list[RankEpoch]:
    timed = "arrived", "finished", "sizes"
    return [rank.model_copy(update={name: getattr(rank, name)[:count] for name in timed}) for rank in ranks]


def _steady_line(rank: RankEpoch, start: int) -> np.ndarray:
    """Seconds against samples from batch `start` on: over whole bursts where there are any, or else through all."""
    samples, times = rank.sizes.cumsum(dtype=np.float64), rank.finished
    gaps = np.diff(times)
    after_pauses = 1 + np.flatnonzero(gaps >= max(gaps[start:].max() / 2, 5 * np.median(gaps)))
    after_pauses = after_pauses[after_pauses > rank.batches_before_window]
    # When a long pause ends the queues are empty, so all that was made has been delivered.
    for first in (*after_pauses[after_pauses >= start][:1], *after_pauses[after_pauses < start][-1:]):
        if times[after_pauses[-1]] - times[first] >= (times[-1] - times[start]) / 2:
            ends = [first, after_pauses[-1]]
            return np.polyfit(samples[ends], times[ends], 1)
    return np.polyfit(samples[start:], times[start:], 1)


def projected(ranks: list[RankEpoch], samples: int, in_lockstep: bool) -> Timing:
    """A whole epoch of so many samples, from its beginning: the warm-up as it was, and the rest at the steady rate."""
    measured, lines, warm_up = timing(ranks, in_lockstep), [], []
    for rank in ranks:
        if len(times := rank.finished) > 2:
            began = times[min(rank.batches_before_window, len(times) - 1)]
            start = min(times.searchsorted(began + WARM_UP_SHARE * (times[-1] - began)), len(times) - 2)
            lines.append(_steady_line(rank, int(start)))
            warm_up.append(int(start) + 1)
    if not lines or measured.samples >= samples:
        return measured
    early = timing(first_batches(ranks, min(warm_up)), in_lockstep)
    seconds = max(measured.seconds, *(float(np.polyval(line, samples / len(lines))) for line in lines))
    scale = (seconds - early.seconds) / (measured.seconds - early.seconds)

    def extended(so_far: float, in_warm_up: float) -> float:
        return in_warm_up + scale * (so_far - in_warm_up)

    return Timing(
        samples=samples,
        steps=round(measured.steps * samples / measured.samples),
        seconds=seconds,
        stall_seconds=min(extended(measured.stall_seconds, early.stall_seconds), seconds),
        first_batch_seconds=measured.first_batch_seconds,
        steady_samples=samples,
        steady_seconds=max(float(slope) for slope, _ in lines) * samples / len(lines),
        wait_seconds=list(map(extended, measured.wait_seconds, early.wait_seconds)),
    )


def ratio(amount: float | None, per: float | None, scale: float = 1) -> float | None:
    return scale * amount / per if amount is not None and per else None


def step_quantiles(epochs: list[RankEpoch]) -> list[float]:
    """Milliseconds from one step's end to the next one's: the least, the quartiles, the 99th percentile, the most."""
    return quantiles(np.concatenate([np.diff(epoch.finished) for epoch in epochs]))


def quantiles(times: np.ndarray) -> list[float]:
    return (1000 * np.quantile(times, [0, 0.25, 0.5, 0.75, 0.99, 1])).tolist() if len(times) else []
