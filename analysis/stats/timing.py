"""Throughput and stall from the ranks' clocks."""

from dataclasses import dataclass

import numpy as np

from feedbench.actors.contracts.record import RankEpoch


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


def ratio(amount: float | None, per: float | None, scale: float = 1) -> float | None:
    return scale * amount / per if amount is not None and per else None


def step_quantiles(epochs: list[RankEpoch]) -> list[float]:
    """Milliseconds from one step's end to the next one's: the least, the quartiles, the 99th percentile, the most."""
    times = np.concatenate([np.diff(epoch.finished) for epoch in epochs])
    return (1000 * np.quantile(times, [0, 0.25, 0.5, 0.75, 0.99, 1])).tolist() if len(times) else []
