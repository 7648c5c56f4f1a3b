"""What holds a trial back, with the evidence."""

from dataclasses import dataclass
from statistics import fmean, median

from feedbench.actors.contracts.record import RankEpoch, TrialRecord
from feedbench.analysis.stats.resources import over
from feedbench.analysis.stats.timing import Timing, ratio, timing

FED_STALL_PCT = 10  # MLPerf Storage passes an accelerator that is busy for 90% of the time

_ADVICE = {
    "step": "The device is fed, so a faster loader would gain little.",
    "start-up": "Keep workers alive between epochs, shrink the shuffle buffer, or make epochs longer.",
    "slow rank": "Look at that rank's shards, its node's disk, and what else runs there.",
    "reading": "Use faster or nearer storage, more workers, or a format that is cheaper to parse.",
    "transform": "Add workers and cores, or do more of the work once, when preparing.",
    "hand-over": "Use larger batches, smaller types or fewer tensors in a batch; for light work, --num-workers 0.",
}


@dataclass(frozen=True)
class Diagnosis:
    bound_by: str
    message: str
    speedup_without_stall: float | None
    cores_per_gpu: float | None  # to feed one at the step's own pace
    step_alone_samples_per_sec: float | None
    loader_alone_samples_per_sec: float | None
    cold_samples_per_sec: float | None
    reading_share: float | None  # these three divide up the time of the processes that make batches
    transform_share: float | None
    hand_over_share: float | None


def _rate(epoch: list[RankEpoch] | None) -> float | None:
    times = timing(epoch, in_lockstep=False) if epoch else None
    return ratio(times.samples, times.seconds) if times else None


def diagnose(record: TrialRecord, times: list[Timing], cpu_seconds: float | None) -> Diagnosis:
    samples, seconds = sum(t.samples for t in times), sum(t.seconds for t in times)
    stall, start_up = sum(t.stall_seconds for t in times), sum(t.first_batch_seconds for t in times)
    waits = [sum(by_epoch) for by_epoch in zip(*(t.wait_seconds for t in times), strict=True)]
    has_step = record.step.kind != "none"
    step_seconds = over(max, (rank.step_alone_seconds for rank in record.ranks))
    step_alone = ratio(samples / sum(t.steps for t in times), step_seconds) if record.has_device else None
    alone, cold = _rate(record.alone.get("warm")), _rate(record.alone.get("cold"))
    if not has_step and alone is None and record.cache != "cold":
        alone = samples / seconds
    shares = _shares(record, times, cpu_seconds)

    slowest = waits.index(max(waits))
    others = waits[:slowest] + waits[slowest + 1 :]
    if has_step and 100 * stall <= FED_STALL_PCT * seconds:
        bound, evidence = "step", f"the device waited for data {stall / seconds:.0%} of the time"
    elif start_up >= stall / 2:
        bound, evidence = "start-up", f"{start_up / stall:.0%} of the waiting was for each epoch's first batch"
    elif others and max(waits) > 2.5 * median(others):
        bound, evidence = (
            "slow rank",
            f"rank {slowest} waited {max(waits):.2f} s for data, the others {median(others):.2f} s",
        )
    else:
        bound = max(shares, key=shares.__getitem__)
        evidence = (
            f"making batches was {shares['reading']:.0%} reading, {shares['transform']:.0%} decoding and transforming, "
            f"{shares['hand-over']:.0%} hand-over"
        )

    speedup = ratio(seconds, seconds - stall) if record.has_device else None
    cores = cpu_seconds / samples * step_alone / len(waits) if cpu_seconds and step_alone else None
    facts = [
        step_alone and f"The step alone could take {step_alone:,.0f} samples/s",
        has_step and alone and f"The loader alone gives {alone:,.0f}/s",
        cold and alone and f"From a cold cache it gives {cold:,.0f}/s, {cold / alone:.0%} of that with a warm one",
        bound != "step" and speedup and f"With no stall, training would be {speedup:.1f}x as fast",
        cores
        and f"Each GPU needs {f'about {cores:.1f}' if cores >= 0.1 else 'under 0.1'} cores at the step's own pace",
    ]
    what = {"step": "the step", "slow rank": "one slow rank", "transform": "decoding and transforming"}.get(
        bound, bound
    )
    message = ". ".join([f"Bound by {what}: {evidence}", *(str(fact) for fact in facts if fact), _ADVICE[bound]])
    return Diagnosis(
        bound,
        message,
        speedup,
        cores,
        step_alone,
        alone,
        cold,
        shares["reading"],
        shares["transform"],
        shares["hand-over"],
    )


def _shares(record: TrialRecord, times: list[Timing], cpu_seconds: float | None) -> dict[str, float]:
    """Time in making batches is on a core or off it; a user's loader is taken to read off it and to decode on it.

    A built-in loader reads and calls the shared transform, which has been timed alone. What its `collate_fn` takes
    beyond that is copying the batch into shared memory. Hand-over also gets the stall that making batches cannot
    explain. Workers idle during the step too, behind a full queue, but that says nothing of the hand-over.
    """
    samples = sum(t.samples for t in times)
    each = over(fmean, (rank.transform_alone_seconds for rank in record.ranks))
    shared = (each or 0) * samples
    fetches = [(epoch.fetching, t) for rank in record.ranks for epoch, t in zip(rank.epochs, times, strict=True)]
    waited = sum(sum(t.wait_seconds) + t.first_batch_seconds * len(t.wait_seconds) for t in times)
    making, on_core, handing = waited, min(cpu_seconds or 0, waited), 0.0
    if seen := [(fetch, t) for fetch, t in fetches if fetch]:
        on_core = sum(fetch.cpu_seconds for fetch, _ in seen)
        making = max(sum(fetch.seconds - fetch.queued_seconds for fetch, _ in seen), on_core)
        handing = sum(max(f.processes * t.stall_seconds - f.seconds, 0) for f, t in seen if not f.in_rank)
    elif cpu_seconds and cpu_seconds > waited:  # other processes work for it, as Ray Data's do
        making = on_core = cpu_seconds
    is_built_in = record.cell.is_built_in
    shared = 0 if shared > 2 * making and not is_built_in else shared  # then the loader does not call it
    transform = min(shared if is_built_in and each is not None else max(shared, on_core), making)
    collating = min(sum(fetch.collate_seconds for fetch, _ in seen), making) if is_built_in else 0
    copying = max(collating - transform, 0)
    if any(fetch.in_rank for fetch, _ in seen):  # with no workers, nothing is handed over
        transform, copying = transform + copying, 0
    parts = {"reading": making - transform - copying, "transform": transform, "hand-over": handing + copying}
    return {name: seconds / (making + handing or 1) for name, seconds in parts.items()}
