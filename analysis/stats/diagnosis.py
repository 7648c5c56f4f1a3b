"""What holds a cell back, with the evidence. Each figure is the median of the repeats, as its rate is."""

from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from statistics import fmean, median, mode
from typing import Any

from feedbench.actors.contracts.record import RankEpoch, TrialRecord
from feedbench.analysis.stats.resources import over
from feedbench.analysis.stats.stages import StageShare
from feedbench.analysis.stats.timing import Timing, ratio, timing

FED_STALL_PCT = 10  # MLPerf Storage passes an accelerator that is busy for 90% of the time
_SLOWED = 1.2  # times as long as alone, which a step's own noise does not reach

_REMEDIES = {
    "step": "The device is fed",
    "contention": (
        "Look for threads or a collate function in the training process, workers on its core, unpinned batches, or "
        "batches that are more work than the first"
    ),
    "start-up": "Make epochs longer, shrink any shuffle buffer, or keep workers alive if they are not",
    "download": "Keep a copy on the node, or use a loader that trains while it downloads",
    "slow rank": "Look at that rank's shards, its node's disk, and what else runs there",
    "reading": "Use faster or nearer storage, or a format that is cheaper to parse",
    "transform": "Do more of the work once, when preparing",
    "hand-over": "Use larger batches, smaller types or fewer tensors in a batch",
}
_IN_WORDS = {
    "step": "the step",
    "contention": "a loader that slows the step itself",
    "download": "the download",
    "slow rank": "one slow rank",
    "transform": "decoding and transforming",
}


@dataclass(frozen=True)
class Diagnosis:
    bound_by: str
    message: str
    speedup_without_stall: float | None  # at the step's own pace
    cores_per_gpu: float | None  # to feed one at that pace
    step_alone_samples_per_sec: float | None
    loader_alone_samples_per_sec: float | None
    cold_samples_per_sec: float | None
    reading_share: float | None  # these three divide up the time of the processes that make batches
    transform_share: float | None
    hand_over_share: float | None
    stages: list[StageShare] = field(default_factory=list)  # the same time by function, the largest first


@dataclass(frozen=True)
class Evidence:
    """Of one trial. The times are for one sample."""

    start_up_share: float  # of the stall
    download_share: float
    slowest_wait: float
    others_wait: float | None  # the median of the other ranks'
    step_alone_rate: float | None
    loader_alone_rate: float | None
    cold_rate: float | None
    transform_alone: float | None
    making: float
    on_core: float
    collating: float
    handing_over: float
    slowest_rank: int
    in_rank: bool  # there are no workers


def _rate(epoch: list[RankEpoch] | None) -> float | None:
    times = timing(epoch, in_lockstep=False) if epoch else None
    return ratio(times.samples, times.seconds) if times else None


def evidence_of(
    record: TrialRecord, whole: list[Timing], epochs: list[list[RankEpoch]], measured: list[Timing], cpu: float | None
) -> Evidence | None:
    """`whole` are the epochs as projected, and the other two as they were measured.

    Time in making batches is on a core or off it. Hand-over gets the stall that making batches cannot explain.
    Workers idle during the step too, behind a full queue, but that says nothing of the hand-over.
    """
    samples, delivered = sum(t.samples for t in whole), sum(t.samples for t in measured)
    if not delivered:
        return None
    stall = sum(t.stall_seconds for t in whole) or 1
    start_up = sum(t.first_batch_seconds for t in whole)
    waits = [sum(by_epoch) / samples for by_epoch in zip(*(t.wait_seconds for t in whole), strict=True)]
    step_seconds = over(max, (rank.step_alone_seconds for rank in record.ranks)) if record.has_device else None

    seen = [(rank.fetching, t) for epoch, t in zip(epochs, measured, strict=True) for rank in epoch if rank.fetching]
    waited = sum(sum(t.wait_seconds) + t.first_batch_seconds * len(t.wait_seconds) for t in measured)
    making, on_core, handing_over = waited, min(cpu or 0, waited), 0.0
    if seen:
        on_core = sum(fetch.cpu_seconds for fetch, _ in seen)
        making = max(sum(fetch.seconds - fetch.queued_seconds for fetch, _ in seen), on_core)
        handing_over = sum(max(f.processes * t.stall_seconds - f.seconds, 0) for f, t in seen if not f.in_rank)
    elif cpu and cpu > waited:  # other processes work for it, as Ray Data's do
        making = on_core = cpu
    return Evidence(
        start_up_share=start_up / stall,
        download_share=(start_up - sum(t.first_batch_seconds for t in measured)) / stall,
        slowest_wait=max(waits),
        others_wait=over(median, sorted(waits)[:-1]),
        step_alone_rate=ratio(samples / sum(t.steps for t in whole), step_seconds),
        loader_alone_rate=_rate(record.alone.get("warm")),
        cold_rate=_rate(record.alone.get("cold")),
        transform_alone=over(fmean, (rank.transform_alone_seconds for rank in record.ranks)),
        making=making / delivered,
        on_core=on_core / delivered,
        collating=sum(fetch.collate_seconds for fetch, _ in seen) / delivered,
        handing_over=handing_over / delivered,
        slowest_rank=waits.index(max(waits)),
        in_rank=any(fetch.in_rank for fetch, _ in seen),
    )


def _pooled(repeats: list[Evidence]) -> Evidence:
    values = {part.name: [getattr(each, part.name) for each in repeats] for part in fields(Evidence)}
    commonest = {name: mode(values.pop(name)) for name in ("slowest_rank", "in_rank")}
    medians: dict[str, Any] = {name: over(median, each) for name, each in values.items()}
    return Evidence(**medians, **commonest)


def _shares(evidence: Evidence, is_built_in: bool) -> dict[str, float]:
    """A user's loader is taken to read off the core and to decode on it.

    A built-in loader reads and calls the shared transform, which has been timed alone. What its `collate_fn` takes
    beyond that is copying the batch into shared memory.
    """
    making, alone = evidence.making, evidence.transform_alone
    shared = 0 if not alone or (alone > 2 * making and not is_built_in) else alone  # then the loader does not call it
    transform = min(shared if is_built_in and alone is not None else max(shared, evidence.on_core), making)
    copying = max(min(evidence.collating, making) - transform, 0) if is_built_in else 0
    if evidence.in_rank:
        transform, copying = transform + copying, 0
    parts = {
        "reading": making - transform - copying,
        "transform": transform,
        "hand-over": evidence.handing_over + copying,
    }
    return {name: seconds / (sum(parts.values()) or 1) for name, seconds in parts.items()}


def is_fed(figures: Mapping[str, float | None]) -> bool:
    return (figures.get("accelerator_util_pct") or 0) >= 100 - FED_STALL_PCT


def diagnose(
    repeats: list[Evidence],
    figures: Mapping[str, float | None],
    *,
    step: str,
    is_built_in: bool,
    ranks: int,
    workers: int,
    cpus: int,
    more_workers_failed: bool,
) -> Diagnosis:
    """`cpus` are a rank's. `more_workers_failed` is whether the run shows this loader to gain nothing by them."""
    seen = _pooled(repeats)
    shares = _shares(seen, is_built_in)
    rate, stall = figures["samples_per_sec"] or 0, (figures["data_stall_pct"] or 0) / 100
    step_alone, alone = seen.step_alone_rate, seen.loader_alone_rate
    speedup = step_alone and max(step_alone / rate, 1)
    if speedup is None and figures["accelerator_util_pct"] is not None:
        speedup = ratio(1, 1 - stall)
    slowdown = step_alone / rate * (1 - stall) if step_alone and not step.startswith("sleep") else 1
    slowed = f"each step takes {slowdown:.1f}x as long beside the loader as alone" if slowdown >= _SLOWED else None

    if slowed and (1 - stall) * (1 - 1 / slowdown) > stall:
        bound, because, slowed = "contention", slowed, None
    elif step != "none" and 100 * stall <= FED_STALL_PCT:
        bound, because = "step", f"the device waited for data {stall:.0%} of the time"
    elif seen.download_share >= 1 / 3:
        bound, because = "download", f"{seen.download_share:.0%} of the waiting was for it, before the first batch"
    elif seen.start_up_share >= 1 / 2:
        bound, because = "start-up", f"{seen.start_up_share:.0%} of the waiting was for each epoch's first batch"
    elif seen.others_wait is not None and seen.slowest_wait > 2.5 * seen.others_wait:
        waited = (f"{seconds * rate:.0%}" for seconds in (seen.slowest_wait, seen.others_wait))
        bound, because = (
            "slow rank",
            "rank {} waited for data {} of the time, the others {}".format(seen.slowest_rank, *waited),
        )
    else:
        bound = max(shares, key=shares.__getitem__)
        because = (
            f"making batches was {shares['reading']:.0%} reading, {shares['transform']:.0%} decoding and transforming, "
            f"{shares['hand-over']:.0%} hand-over"
        )

    cpu = figures["cpu_seconds_per_sample"]
    cores = cpu * step_alone / ranks if cpu and step_alone else None
    facts = [
        slowed and f"Also, {slowed}",
        step_alone and f"The step alone could take {step_alone:,.0f} samples/s, which is {step_alone / rate:.2f}x",
        alone and f"The loader alone gives {alone:,.0f}/s",
        seen.cold_rate
        and alone
        and f"From a cold cache it gives {seen.cold_rate:,.0f}/s, {seen.cold_rate / alone:.0%} of that",
        cores
        and f"Each GPU needs {f'about {cores:.1f}' if cores >= 0.1 else 'under 0.1'} cores at the step's own pace",
    ]
    has_spare_cores = workers < cpus
    waits_off_core = seen.on_core < seen.making / 2
    if bound in ("reading", "transform") and not more_workers_failed and (has_spare_cores or waits_off_core):
        facts.append("Try more workers")
    elif bound == "transform" and not has_spare_cores and (cores is None or cores > 0.8 * cpus):
        facts.append("Its workers have all of the rank's cores, so try a node with more")
    sentences = f"Bound by {_IN_WORDS.get(bound, bound)}: {because}", *filter(None, facts), _REMEDIES[bound]
    return Diagnosis(
        bound,
        ". ".join(map(str, sentences)) + ".",
        speedup,
        cores,
        step_alone,
        rate if step == "none" and alone is None else alone,
        seen.cold_rate,
        shares["reading"],
        shares["transform"],
        shares["hand-over"],
    )
