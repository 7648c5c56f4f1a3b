"""A trial's record boiled down to its figures, so that the raw ids and times need not be kept."""

from dataclasses import asdict, dataclass, field
from statistics import fmean
from typing import Any

from feedbench.actors.contracts.record import TrialRecord
from feedbench.actors.contracts.trial import Cell, trial_name
from feedbench.analysis.audit.audit import Audit, audit
from feedbench.analysis.stats import resources
from feedbench.analysis.stats.diagnosis import Diagnosis, diagnose
from feedbench.analysis.stats.resources import GB, over
from feedbench.analysis.stats.timing import Timing, ratio, step_quantiles, timing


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
    hardware: str | None = None
    hostname: str | None = None
    gpu_name: str | None = None
    audit: Audit = field(default_factory=Audit)
    figures: dict[str, float | None] = field(default_factory=dict)
    epochs: list[dict[str, Any]] = field(default_factory=list)
    short_window: bool = False
    shared_nodes: bool = False  # with another job's tasks
    cut: bool = False  # by a tuner, for being slow
    diagnosis: Diagnosis | None = None
    step_ms: list[float] = field(default_factory=list)
    over_time: dict[str, list[float | None]] = field(default_factory=dict)

    @property
    def name(self) -> str:
        return trial_name(self.cell, self.repeat, self.screening)

    @property
    def rate(self) -> float | None:
        """What rankings use: a sample that comes twice counts once."""
        unique = self.figures.get("unique_samples_per_sec")
        return self.figures.get("samples_per_sec") if unique is None else unique


def summarise(record: TrialRecord) -> TrialSummary:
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
        shared_nodes=record.foreign_cpus > 0,
    )
    if record.nodes:
        first = record.nodes[0].hardware
        trial.hardware = " + ".join(dict.fromkeys(resources.describe(node.hardware) for node in record.nodes))
        trial.hostname = first.hostname
        trial.gpu_name = first.gpu_names.get(record.ranks[0].gpu_uuid or "") if record.ranks else None
    if record.error:
        return trial
    trial.audit = audit(
        record.ranks,
        record.samples,
        own_data=record.own_data,
        shuffle=record.shuffle,
        batch_size=record.cell.batch_size,
        resume=record.resume,
    )
    trial.epochs = [asdict(counts) for counts in trial.audit.epochs]
    if record.nodes:  # an audit shares its cores and skips the decoding, so its times would mislead
        _add_figures(trial, record)
    return trial


def _speed(times: list[Timing], unique: list[int | None]) -> dict[str, float | None]:
    seconds = sum(t.seconds for t in times)
    return {
        "samples_per_sec": ratio(sum(t.samples for t in times), seconds),
        "unique_samples_per_sec": None if None in unique else ratio(sum(filter(None, unique)), seconds),
        "steady_samples_per_sec": ratio(sum(t.steady_samples for t in times), sum(t.steady_seconds for t in times)),
        "data_stall_pct": ratio(sum(t.stall_seconds for t in times), seconds, 100),
        "first_batch_sec": fmean(t.first_batch_seconds for t in times),
        "elapsed_sec": seconds,
    }


def _add_figures(trial: TrialSummary, record: TrialRecord) -> None:
    epochs = [list(epoch) for epoch in zip(*(rank.epochs for rank in record.ranks), strict=True)]
    times = [timing(epoch, record.step.in_lockstep) for epoch in epochs]
    unique = [counts.unique for counts in trial.audit.epochs]
    usages = [[rank.usage for rank in epoch if rank.usage] for epoch in epochs]
    for number, row in enumerate(trial.epochs):
        row |= _speed(times[number : number + 1], unique[number : number + 1]) | asdict(
            resources.resources(record, number)
        )
        row["fetched_bytes"] = over(sum, (usage.fetched_bytes for usage in usages[number]))

    cpu_seconds = over(sum, (usage.cpu_seconds for epoch in usages for usage in epoch)) or None  # 0 is below one tick
    figures = trial.figures = _speed(times, unique)
    stall = figures["data_stall_pct"]
    figures |= {
        "accelerator_util_pct": 100 - stall if record.has_device and stall is not None else None,
        "first_epoch_samples_per_sec": trial.epochs[0]["samples_per_sec"],
        "later_epochs_samples_per_sec": ratio(sum(t.samples for t in times[1:]), sum(t.seconds for t in times[1:])),
        "build_sec": max(rank.build_seconds for rank in record.ranks),
        "cpu_seconds_per_sample": ratio(cpu_seconds, sum(t.samples for t in times)),
        "memory_gb": over(max, (over(sum, (usage.memory_bytes for usage in epoch)) for epoch in usages), GB),
        "resident_fraction": over(fmean, (rank.resident_fraction for rank in record.ranks)),
        "fetched_bytes": over(sum, (row["fetched_bytes"] for row in trial.epochs)),
        "gpu_util_pct": over(fmean, (row["gpu_util_pct"] for row in trial.epochs)),
        "cpu_util_pct": over(fmean, (row["cpu_util_pct"] for row in trial.epochs)),
    }
    every = [rank for epoch in epochs for rank in epoch]
    queued = max(record.cell.num_workers, 1) * _prefetch(record.cell)
    trial.short_window = any(rank.stopped != "drained" and len(rank.sizes) <= 2 * queued for rank in every)
    trial.cut = any(rank.stopped == "deadline" for rank in every)
    trial.diagnosis = diagnose(record, times, cpu_seconds)
    trial.step_ms = step_quantiles(every)
    trial.over_time = resources.over_time(record)


def _prefetch(cell: Cell) -> int:
    """How many batches each worker makes ahead; torch's default where the options do not say."""
    depth = cell.options.get("prefetch_factor", cell.options.get("prefetch_batches"))
    return depth if isinstance(depth, int) and depth > 0 else 2
