"""A trial's record boiled down to its figures, so that the raw ids and times need not be kept."""

from dataclasses import asdict, dataclass, field, replace
from statistics import fmean
from typing import Any

from feedbench.actors.contracts.observed import Stage
from feedbench.actors.contracts.record import RankEpoch, TrialRecord, Work
from feedbench.actors.contracts.trial import Cell, Probe, trial_name
from feedbench.analysis.audit.audit import Audit, audit
from feedbench.analysis.audit.coverage import EpochCounts
from feedbench.analysis.audit.notes import needs_one_thread
from feedbench.analysis.stats import resources
from feedbench.analysis.stats.diagnosis import Evidence, evidence_of
from feedbench.analysis.stats.resources import GB, over
from feedbench.analysis.stats.timing import (
    Timing,
    after_download,
    first_batches,
    projected,
    ratio,
    step_quantiles,
    timing,
)
from feedbench.analysis.stats.tokens import token_figures

SLOWS_LATER = 1.1
_LONG_EPOCH = 100  # windows, where nothing tells its length


@dataclass
class TrialSummary:
    cell: Cell
    repeat: int
    screening: bool
    timestamp: str
    seconds: float
    step: str
    model: str | None
    error: str | None
    unfinished: bool
    log: str = ""  # kept only where it failed
    probe: Probe | None = None
    modality: str | None = None
    hardware: str | None = None
    cpus: int = 0  # for each rank
    hostname: str | None = None
    gpu_name: str | None = None
    audit: Audit = field(default_factory=Audit)
    figures: dict[str, float | None] = field(default_factory=dict)
    epochs: list[dict[str, Any]] = field(default_factory=list)
    short_window: bool = False
    shared_nodes: bool = False  # with another job's tasks
    cut: bool = False  # by a tuner, for being slow
    windowed: bool = False
    unsettled: bool = False  # the rate, by the end of its window
    has_whole_epoch: bool = False
    slowed_epoch_seconds: float | None = None  # of a quick audit's epoch, if it took longer than its beginning promised
    cache: str | None = None  # as it was, whatever was asked for
    work: Work | None = None
    evidence: Evidence | None = None
    stages: list[Stage] = field(default_factory=list)
    step_ms: list[float] = field(default_factory=list)
    over_time: dict[str, list[float | None]] = field(default_factory=dict)

    @property
    def name(self) -> str:
        return trial_name(self.cell, self.repeat, self.screening, self.probe)

    @property
    def rate(self) -> float | None:
        """What rankings use: a sample that comes twice counts once."""
        unique = self.figures.get("unique_samples_per_sec")
        return self.figures.get("samples_per_sec") if unique is None else unique


def _without_ends(record: TrialRecord) -> TrialRecord:
    """Shards that were not counted were read as far as their estimates, which is no whole epoch."""

    def cut(epoch: RankEpoch) -> RankEpoch:
        return epoch.model_copy(update={"stopped": "window"}) if epoch.stopped == "drained" else epoch

    ranks = [rank.model_copy(update={"epochs": list(map(cut, rank.epochs))}) for rank in record.ranks]
    return record.model_copy(update={"ranks": ranks})


def _samples_for_the_audit(record: TrialRecord) -> int | None:
    if not record.samples_are_estimated:
        return record.samples if record.samples_are_known else None
    ids = [epoch.ids for rank in record.ranks for epoch in rank.epochs if epoch.ids is not None and len(epoch.ids)]
    return max([record.samples, *(int(each.max()) + 1 for each in ids)]) if record.cell.is_built_in else None


def summarise(record: TrialRecord) -> TrialSummary:
    if record.samples_are_estimated and record.cell.is_built_in:
        record = _without_ends(record)
    trial = TrialSummary(
        record.cell,
        record.repeat,
        record.screening,
        record.timestamp,
        record.seconds,
        str(record.step),
        record.model,
        record.error,
        record.unfinished,
        record.log if record.error else "",
        record.probe,
        modality=record.modality or record.cell.dataset,  # older records have no other names
        shared_nodes=record.foreign_cpus > 0,
        windowed=bool(record.window_seconds),
    )
    if record.nodes:
        first = record.nodes[0].hardware
        trial.hardware = " + ".join(dict.fromkeys(resources.describe(node.hardware) for node in record.nodes))
        trial.cpus = first.cpus * len(record.nodes) // record.cell.ranks
        trial.hostname = first.hostname
        trial.gpu_name = first.gpu_names.get(record.ranks[0].gpu_uuid or "") if record.ranks else None
    if record.error:
        return trial
    # A user's loader that opened none of the prepared data read its own, though it is ranked with those that did.
    work = record.ranks[0].work
    read_its_own = not record.own_data and not record.cell.is_built_in and bool(work and not work.formats)
    trial.audit = audit(
        record.ranks,
        None if read_its_own else _samples_for_the_audit(record),
        own_data=record.own_data or read_its_own or (record.in_place and not record.cell.is_built_in),
        otherwise=record.samples if read_its_own and not record.samples_are_estimated else None,
        stored_shuffled=record.stored_shuffled and not read_its_own,
        shuffle=record.shuffle,
        batch_size=record.cell.batch_size,
        resume=record.resume,
    )
    if record.with_threads:
        trial.audit.notes.append(needs_one_thread(record.with_threads))
    trial.epochs = [asdict(counts) for counts in trial.audit.epochs]
    ends = zip(*([epoch.stopped for epoch in rank.epochs] for rank in record.ranks), strict=True)
    trial.has_whole_epoch = not record.whole_samples and any(set(each) == {"drained"} for each in ends)
    if (
        record.nodes and record.probe != "audit"
    ):  # an audit shares its cores and skips the decoding, so its times would mislead
        _add_figures(trial, record)
    elif record.probe == "audit" and trial.has_whole_epoch:
        epoch = [rank.epochs[0] for rank in record.ranks]
        whole = timing(epoch, in_lockstep=False)
        promised = projected(first_batches(epoch, max(whole.steps // 5, 3)), whole.samples, in_lockstep=False)
        trial.slowed_epoch_seconds = whole.seconds if whole.seconds > SLOWS_LATER * promised.seconds else None
    return trial


def _speed(times: list[Timing], unique_share: float | None) -> dict[str, float | None]:
    seconds = sum(t.seconds for t in times)
    rate = ratio(sum(t.samples for t in times), seconds)
    return {
        "samples_per_sec": rate,
        "unique_samples_per_sec": None if rate is None or unique_share is None else rate * unique_share,
        "steady_samples_per_sec": ratio(sum(t.steady_samples for t in times), sum(t.steady_seconds for t in times)),
        "data_stall_pct": ratio(sum(t.stall_seconds for t in times), seconds, 100),
        "first_batch_sec": fmean(t.first_batch_seconds for t in times),
        "elapsed_sec": seconds,
    }


def _unique_share(counts: list[EpochCounts]) -> float | None:
    unique = [epoch.unique for epoch in counts]
    return None if None in unique else ratio(sum(filter(None, unique)), sum(epoch.delivered for epoch in counts))


def _counted(record: TrialRecord) -> slice:
    """The epochs that the trial's figures are of. Of many small ones, the first is the warm-up."""
    if not record.window_seconds:
        return slice(None)
    has_later = any(len(epoch.sizes) for rank in record.ranks for epoch in rank.epochs[1:])
    return slice(1, None) if has_later and not record.remote else slice(1)


def _cpu_seconds(epochs: list[list[RankEpoch]], is_projected: bool) -> float | None:
    """In a window, at the cost of a sample after the warm-up began: a whole epoch pays for its start only once."""
    seconds = 0.0
    for rank in (rank for epoch in epochs for rank in epoch):
        if usage := rank.usage:
            batches, early_seconds = usage.early if usage.early and is_projected else (0, 0)
            later = int(rank.sizes[batches:].sum())
            seconds += (
                (usage.cpu_seconds - early_seconds) * int(rank.sizes.sum()) / later if later else usage.cpu_seconds
            )
    return seconds or None  # 0 is below one tick


def _by_the_bytes(record: TrialRecord, whole: Timing, measured: Timing, fetched_bytes: float | None) -> Timing:
    """A loader that was still downloading far ahead of what it delivered will not keep that pace.

    Its epoch is taken to be the whole download, and then the transform or the steps, whichever is slower.
    """
    first = record.ranks[0]
    if not (fetched_bytes and record.data_bytes and any(rank.settled is False for rank in record.ranks)):
        return whole
    if fetched_bytes / record.data_bytes < 2 * measured.samples / whole.samples:
        return whole
    stepping = whole.seconds - whole.stall_seconds
    transforming = (
        whole.samples * (first.transform_alone_seconds or 0) / (record.cell.ranks * max(record.cell.num_workers, 1))
    )
    seconds = measured.seconds * max(record.data_bytes / fetched_bytes, 1) + max(stepping, transforming)
    return replace(whole, seconds=seconds, stall_seconds=seconds - stepping) if seconds < whole.seconds else whole


def _add_figures(trial: TrialSummary, record: TrialRecord) -> None:
    epochs = [list(epoch) for epoch in zip(*(rank.epochs for rank in record.ranks), strict=True)]
    measured = [timing(epoch, record.step.in_lockstep) for epoch in epochs]
    scale = record.whole_samples / record.samples if record.whole_samples else 1  # of what is copied first
    samples = record.whole_samples or (record.samples if record.samples_are_estimated else trial.audit.samples)
    download = max(rank.download_seconds for rank in record.ranks)
    times = [after_download(measured[0], download), *measured[1:]]
    usages = [[rank.usage for rank in epoch if rank.usage] for epoch in epochs]
    for number, row in enumerate(trial.epochs):
        row |= _speed([times[number]], _unique_share([trial.audit.epochs[number]]))
        row |= asdict(resources.resources(record, number))
        row["fetched_bytes"] = over(sum, (usage.fetched_bytes for usage in usages[number]))
        row["requests"] = over(sum, (usage.requests for usage in usages[number]))

    elapsed = sum(t.seconds for t in times)
    is_projected = bool(record.whole_samples) or any(rank.stopped == "window" for rank in epochs[0])
    if is_projected:
        whole = projected(epochs[0], samples or _LONG_EPOCH * measured[0].samples, record.step.in_lockstep)
        whole = _by_the_bytes(record, whole, measured[0], over(sum, (usage.fetched_bytes for usage in usages[0])))
        times[0] = after_download(whole, download * scale)
    counted = _counted(record)
    figures = trial.figures = _speed(times[counted], _unique_share(trial.audit.epochs[counted]))
    figures |= token_figures((rank for epoch in epochs[counted] for rank in epoch), figures["samples_per_sec"])
    stall, rows = figures["data_stall_pct"], trial.epochs[counted]
    build_seconds = max(rank.build_seconds for rank in record.ranks) * scale
    cpu_seconds = _cpu_seconds(epochs[counted], is_projected)
    figures |= {
        "elapsed_sec": elapsed,
        "epoch_seconds": fmean(t.seconds for t in times[counted])
        if (is_projected and samples) or trial.has_whole_epoch
        else None,
        "startup_sec": build_seconds + measured[0].first_batch_seconds,
        "accelerator_util_pct": 100 - stall if record.has_device and stall is not None else None,
        "first_epoch_samples_per_sec": ratio(times[0].samples, times[0].seconds),
        "later_epochs_samples_per_sec": ratio(sum(t.samples for t in times[1:]), sum(t.seconds for t in times[1:])),
        "build_sec": build_seconds,
        "cpu_seconds_per_sample": ratio(cpu_seconds, sum(t.samples for t in measured[counted])),
        "memory_gb": over(max, (over(sum, (usage.memory_bytes for usage in epoch)) for epoch in usages), GB),
        "resident_fraction": over(fmean, (rank.resident_fraction for rank in record.ranks)),
        "fetched_bytes": over(sum, (row["fetched_bytes"] for row in trial.epochs)),
        "requests": over(sum, (row["requests"] for row in trial.epochs)),
        "fetched_bytes_per_sample": ratio(trial.epochs[0]["fetched_bytes"], measured[0].samples),
        "requests_per_sample": ratio(trial.epochs[0]["requests"], measured[0].samples),
        "store_cpu_pct": resources.store_cpu_pct(usages[0]) if record.cell.storage else None,
        "gpu_util_pct": over(fmean, (row["gpu_util_pct"] for row in rows)),
        "cpu_util_pct": over(fmean, (row["cpu_util_pct"] for row in rows)),
    }
    every = [rank for epoch in epochs[counted] for rank in epoch]
    queued = max(record.cell.num_workers, 1) * _prefetch(record.cell)
    trial.short_window = any(r.stopped not in ("drained", "window") and len(r.sizes) <= 2 * queued for r in every)
    trial.cut = any(rank.stopped == "deadline" for rank in every)
    trial.unsettled = is_projected and any(rank.settled is False for rank in record.ranks)
    trial.work = record.ranks[0].work
    trial.cache = record.ranks[0].cache if trial.work else record.cache  # older records hold only what was asked for
    trial.evidence = evidence_of(record, times[counted], epochs[counted], measured[counted], cpu_seconds)
    trial.stages = [stage for rank in record.ranks for stage in rank.stages]
    trial.step_ms = step_quantiles(every)
    trial.over_time = resources.over_time(record.nodes[0].readings, {rank.gpu_uuid for rank in record.ranks})


def _prefetch(cell: Cell) -> int:
    """How many batches each worker makes ahead; torch's default where the options do not say."""
    depth = cell.options.get("prefetch_factor", cell.options.get("prefetch_batches"))
    return depth if isinstance(depth, int) and depth > 0 else 2
