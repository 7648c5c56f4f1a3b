"""A cell's result, from its repeats."""

from collections import defaultdict
from dataclasses import asdict, dataclass, field, replace
from statistics import fmean, median, stdev
from typing import Any

from feedbench.actors.contracts.names import OUR_LOADER
from feedbench.actors.contracts.trial import Cell
from feedbench.analysis.audit.audit import is_checked, unmade
from feedbench.analysis.audit.findings import Finding, Verdict, told_once, verdict_of
from feedbench.analysis.audit.mixture import Source
from feedbench.analysis.stats.diagnosis import Diagnosis, diagnose
from feedbench.analysis.stats.resources import over
from feedbench.analysis.stats.stages import stage_shares
from feedbench.analysis.stats.statistics import interval
from feedbench.analysis.stats.trials import SLOWS_LATER, TrialSummary
from feedbench.analysis.stats.unfinished import NEVER_RAN

FIGURES = (
    *("samples_per_sec", "unique_samples_per_sec", "steady_samples_per_sec", "data_stall_pct", "accelerator_util_pct"),
    *("first_epoch_samples_per_sec", "later_epochs_samples_per_sec", "first_batch_sec", "build_sec", "elapsed_sec"),
    *("cpu_seconds_per_sample", "memory_gb", "gpu_util_pct", "cpu_util_pct", "resident_fraction", "fetched_bytes"),
    *("epoch_seconds", "startup_sec", "tokens_per_sec", "padding_pct"),
    *("requests", "fetched_bytes_per_sample", "requests_per_sample", "store_cpu_pct"),
)
_NOISY = 0.10  # the repeats' standard deviation over their mean


@dataclass
class CellResult:
    cell: Cell
    trials: list[TrialSummary]
    typical: TrialSummary  # the median repeat
    error: str | None = None
    figures: dict[str, float | None] = field(default_factory=lambda: dict.fromkeys(FIGURES))
    rates: list[float] = field(default_factory=list)
    interval: tuple[float, float] | None = None
    verdict: Verdict = "unchecked"
    findings: list[Finding] = field(default_factory=list)
    shuffle_score: float | None = None
    skipped: dict[str, str] = field(default_factory=dict)  # the checks that no trial made, and why
    notes: list[str] = field(default_factory=list)
    sources: list[Source] = field(default_factory=list)  # of a declared mixture
    probes: list[TrialSummary] = field(default_factory=list)
    diagnosis: Diagnosis | None = None
    marks: list[str] = field(default_factory=list)
    script: str | None = None  # where it lies, for a built-in loader
    # Set by the ranking.
    tokens_each: float | None = None  # real tokens in a sample, where it is ranked by those
    place: int | None = None
    tied: bool | None = None
    recommended: bool = False
    scaling_efficiency: float | None = None

    @property
    def rate(self) -> float:
        return median(self.rates) if self.rates else 0

    @property
    def worth(self) -> float:
        """Of a sample, in what it is ranked by."""
        return self.tokens_each or 1

    @property
    def speed(self) -> float:
        return self.rate * self.worth

    @property
    def speed_in_words(self) -> str:
        return f"{self.speed:,.0f} {'real tokens' if self.tokens_each else 'samples'}/s"

    @property
    def unmade(self) -> dict[str, str]:
        return unmade(self.skipped)

    @property
    def is_ours(self) -> bool:
        return self.cell.loader == OUR_LOADER

    @property
    def has_whole_epoch(self) -> bool:
        """Only that can show missing samples and uneven ranks."""
        return any(trial.has_whole_epoch for trial in (*self.trials, *self.probes))

    def as_json(self) -> dict[str, Any]:
        typical = self.typical
        return {
            **self.cell.model_dump(),
            "status": "failed" if self.error else "ok",
            "error": self.error,
            **self.figures,
            "verdict": self.verdict,
            "findings": [asdict(finding) for finding in self.findings],
            "checks_skipped": list(self.skipped),
            "skipped_because": self.skipped,
            "notes": self.notes,
            "samples": typical.audit.samples,
            "identified_by": typical.audit.identified_by,
            "mixture": [asdict(source) for source in self.sources] or None,
            "shuffle_score": self.shuffle_score,
            "epochs": [] if self.error else typical.epochs,
            "repeats": self.rates,
            "interval": self.interval and list(self.interval),
            "marks": self.marks,
            "place": self.place,
            "ranked_by": "tokens_per_sec" if self.tokens_each else "samples_per_sec",
            "tied_with_fastest": self.tied,
            "recommended": self.recommended,
            "ours": self.is_ours,
            "scaling_efficiency": self.scaling_efficiency,
            "diagnosis": self.diagnosis and asdict(self.diagnosis),
            "timed_by": "window" if typical.windowed else "epochs",
            "cache": typical.cache,
            "step": typical.step,
            "model": typical.model,
            "hardware": typical.hardware,
            "script": self.script,
        }


def cell_results(trials: list[TrialSummary], order: list[Cell], repeats: int) -> list[CellResult]:
    """In the grid's order. Repeats on different hardware make different results, and so do a tuner's first looks."""
    groups: dict[str, dict[Any, list[TrialSummary]]] = defaultdict(lambda: defaultdict(list))
    probes = [trial for trial in trials if trial.probe and not trial.unfinished]
    trials = [trial for trial in trials if not trial.probe]
    finished = {(trial.cell.name, trial.screening) for trial in trials if not trial.unfinished}
    for trial in sorted(trials, key=lambda trial: (trial.screening, trial.repeat)):
        if trial.unfinished and (trial.cell.name, trial.screening) in finished:
            continue  # a repeat that the cluster lost says nothing against the others
        if not (trial.screening and trial.cell.name in groups):
            groups[trial.cell.name][trial.hardware].append(trial)
    results = []
    for cell in order:
        by_hardware = groups.get(cell.name, {})
        if len(by_hardware) > 1 and None in by_hardware:  # trials that failed before they had a node
            stranded = by_hardware.pop(None)
            next(iter(by_hardware.values())).extend(stranded)
        its_probes = [probe for probe in probes if probe.cell.name == cell.name]
        results += [_result(cell, group, its_probes, repeats) for group in by_hardware.values()]
    _diagnose(results)
    return results


def _diagnose(results: list[CellResult]) -> None:
    series: dict[str, list[CellResult]] = defaultdict(list)
    for result in filter(lambda result: result.rate, results):
        series[
            repr((result.cell.model_dump(exclude={"name", "num_workers", "options"}), result.typical.hardware))
        ].append(result)
    for members in series.values():
        for result in members:
            with_more = [other for other in members if other.cell.num_workers > result.cell.num_workers]
            with_fewer = [other for other in members if other.cell.num_workers < result.cell.num_workers]
            gained_nothing = any(1.03 * other.rate >= result.rate for other in with_fewer)
            result.diagnosis = diagnose(
                [trial.evidence for trial in result.trials if trial.evidence],
                result.figures,
                step=result.typical.step,
                is_built_in=result.cell.is_built_in,
                ranks=result.cell.ranks,
                workers=result.cell.num_workers,
                cpus=result.typical.cpus,
                more_workers_failed=gained_nothing
                or (bool(with_more) and all(other.rate <= 1.03 * result.rate for other in with_more)),
            )
            stages = (stage for trial in result.trials for stage in trial.stages)
            result.diagnosis = replace(
                result.diagnosis, stages=stage_shares(stages, result.diagnosis.hand_over_share or 0)
            )


def never_run(cell: Cell) -> CellResult:
    """For the table's sake, a row with nothing in it."""
    trial = TrialSummary(cell, 0, False, "", 0, "", None, NEVER_RAN, unfinished=True)
    return CellResult(cell, [], trial, error=NEVER_RAN, marks=["missing"])


def _slowed(trial: TrialSummary, share: float) -> TrialSummary:
    """An audit does no more work than training, so no epoch is shorter than the audit's."""
    scales = dict.fromkeys(
        ("samples_per_sec", "unique_samples_per_sec", "accelerator_util_pct", "tokens_per_sec"), share
    )
    scales |= {"first_epoch_samples_per_sec": share, "epoch_seconds": 1 / share}
    figures = {name: value and value * scales.get(name, 1) for name, value in trial.figures.items()}
    return replace(trial, figures=figures | {"data_stall_pct": 100 - (100 - (figures["data_stall_pct"] or 0)) * share})


def _result(cell: Cell, trials: list[TrialSummary], probes: list[TrialSummary], repeats: int) -> CellResult:
    audits = [probe for probe in probes if probe.probe == "audit"]
    if failed := [trial for trial in (*trials, *audits) if trial.error]:
        lost = ["missing"] if failed[0].unfinished else []
        return CellResult(cell, trials, failed[0], error=failed[0].error, marks=["failed", *lost])
    slowed = next((audit.slowed_epoch_seconds for audit in audits), None)
    promised = over(median, (trial.figures.get("epoch_seconds") for trial in trials))
    if slows_later := bool(slowed and promised and slowed > SLOWS_LATER * promised):
        trials = [_slowed(trial, (promised or 1) / (slowed or 1)) for trial in trials]
    by_speed = sorted(trials, key=lambda trial: trial.figures.get("samples_per_sec") or 0)
    result = CellResult(cell, trials, by_speed[(len(trials) - 1) // 2], probes=probes)
    result.figures = {name: over(median, (trial.figures.get(name) for trial in trials)) for name in FIGURES}
    result.rates = [trial.rate for trial in trials if trial.rate is not None]
    result.interval = interval(result.rates)
    checked = [*audits, result.typical, *trials]
    result.findings = told_once([finding for trial in checked for finding in trial.audit.findings])
    result.skipped = {
        kind: reason
        for kind, reason in checked[0].audit.skipped.items()
        if all(kind in trial.audit.skipped for trial in checked)
    }
    result.verdict = verdict_of(result.findings, is_checked(result.skipped))
    result.notes, result.sources = checked[0].audit.notes, checked[0].audit.sources
    result.shuffle_score = over(median, (trial.audit.shuffle_score for trial in trials))
    marks = {
        "short": any(trial.short_window for trial in trials),
        "noisy": len(result.rates) > 1 and stdev(result.rates) > _NOISY * fmean(result.rates),
        "slows-later": slows_later,
        "unsettled": 2 * sum(trial.unsettled for trial in trials) > len(trials),
        "shared": any(trial.shared_nodes for trial in trials),
        "screened": trials[0].screening,
        "incomplete": len(trials) < repeats and not trials[0].screening,
    }
    result.marks = [mark for mark, applies in marks.items() if applies]
    return result
