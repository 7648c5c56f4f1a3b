"""A declared mixture: each source's share, and how often its samples were repeated."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from feedbench.actors.contracts.fingerprint import fingerprint_of
from feedbench.actors.contracts.record import RankEpoch
from feedbench.analysis.audit.delivery import Delivery
from feedbench.analysis.audit.fields import EPOCHS_COMPARED, distinct
from feedbench.analysis.audit.findings import Finding
from feedbench.analysis.audit.identity import by_worker

_SIGMAS, _LEAST_GAP = 4.5, 0.005


@dataclass(frozen=True)
class Source:
    """In the first epoch."""

    name: str
    declared_share: float
    share: float
    delivered: int
    unique: int | None
    times_each: float | None  # that its delivered samples came, on average
    samples: int | None  # that it has


def _ranges(delivery: Delivery) -> dict[str, tuple[int, int]]:
    declared, parts = delivery.declared, delivery.setup.parts if delivery.setup else []
    if declared.source_ranges or declared.source_field or len(parts) != len(declared.mixture):
        return declared.source_ranges
    ends = np.cumsum([0, *parts]).tolist()
    return dict(zip(declared.mixture, itertools.pairwise(ends), strict=False))


def _sources_of(delivery: Delivery, rank: RankEpoch) -> np.ndarray | None:
    """Each sample's place among the declared sources, or -1."""
    declared, ranges = delivery.declared, _ranges(delivery)
    keys = rank.ids if declared.source_ranges and rank.ids is not None else rank.indices
    # Each is in the order of its own keys: a collate function may sort.
    table = rank.fetched if rank.ids is None and (declared.source_field or "") in rank.fetched else rank.contents
    if declared.source_field and (column := table.get(declared.source_field)) is not None:
        spellings: list[list[int | str]] = [
            [name, *([int(name)] if name.isdecimal() else [])] for name in declared.mixture
        ]
        tests = [np.isin(column, np.array(list(map(fingerprint_of, names)), np.uint64)) for names in spellings]
    elif ranges and keys is not None and keys.dtype.kind == "i":
        tests = [(keys >= ranges[name][0]) & (keys < ranges[name][1]) for name in declared.mixture]
    else:
        return None
    return np.select(tests, list(range(len(tests))), -1)


def _epoch_of(delivery: Delivery, number: int) -> list[np.ndarray]:
    found = [each for rank in delivery.epochs[number] if (each := _sources_of(delivery, rank)) is not None]
    return found if len(found) == len(delivery.ranks) and any((each >= 0).any() for each in found) else []


def sources(delivery: Delivery) -> list[Source]:
    """Empty where no mixture is declared, or the samples' sources cannot be told."""
    if not delivery.declared.mixture or not (by_rank := _epoch_of(delivery, 0)):
        return []
    origins, ranges, found = np.concatenate(by_rank), _ranges(delivery), []
    codes = np.concatenate(delivery.codes(0)) if delivery.ids else np.empty(0)
    for place, (name, declared) in enumerate(delivery.declared.mixture.items()):
        delivered = int((origins == place).sum())
        unique = distinct(codes[origins == place]) if len(codes) == len(origins) else None
        times, samples = delivered / unique if unique else None, ranges[name][1] - ranges[name][0] if ranges else None
        found.append(Source(name, declared, delivered / len(origins), delivered, unique, times, samples))
    return found


def _independent_draws(epoch: list[RankEpoch], by_rank: list[np.ndarray]) -> float:
    """Fewer than the samples where readers choose their sources in step, or a batch comes from one source."""
    readers = [
        part.tobytes() for rank, each in zip(epoch, by_rank, strict=True) for part in by_worker(rank, each).values()
    ]
    origins = np.concatenate(by_rank)
    batches = np.concatenate(
        [np.repeat(np.arange(len(r.sizes)), r.sizes)[: len(o)] for r, o in zip(epoch, by_rank, strict=True)]
    )
    is_inside = np.diff(batches) == 0
    is_pure = is_inside.any() and not np.diff(origins)[is_inside].any() and distinct(origins) > 1
    draws = len(origins) - is_inside.sum() if is_pure else len(origins)
    return draws * (len(set(readers)) / len(readers) if distinct(origins) > 1 else 1)


def mixture_mismatch(delivery: Delivery) -> Iterator[Finding]:
    for number, epoch in enumerate(delivery.epochs[:EPOCHS_COMPARED]):
        if not (by_rank := _epoch_of(delivery, number)):
            continue
        origins, draws, wrong = np.concatenate(by_rank), _independent_draws(epoch, by_rank), []
        for place, (name, declared) in enumerate(delivery.declared.mixture.items()):
            share = (origins == place).mean()
            by_chance = _SIGMAS * math.sqrt(declared * (1 - declared) / draws) + 3 / draws
            if abs(share - declared) > max(by_chance, _LEAST_GAP):
                wrong.append(f"{name} has {share:.1%} where {declared:.1%} is declared")
        if (others := (origins < 0).mean()) > _LEAST_GAP:
            wrong.append(f"{others:.1%} are of no declared source")
        if wrong:
            yield Finding(
                "mixture_mismatch",
                "fail",
                f"Of {len(origins):,} samples in epoch {number}, {'; '.join(wrong)}. That is beyond chance. Look for a "
                "source that runs out early, or for weights that apply to each sample and not to its source.",
            )
