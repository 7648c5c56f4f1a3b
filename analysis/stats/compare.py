"""Two runs of one job, as a gate: is the new one really slower, or does it deliver worse?"""

import math
from dataclasses import dataclass, field
from typing import Any, Literal

from feedbench.actors.contracts.errors import UsageError
from feedbench.actors.contracts.job import Job
from feedbench.analysis.results import Results
from feedbench.analysis.stats.cells import CellResult
from feedbench.analysis.stats.statistics import estimates, margin
from feedbench.analysis.text import listed

DEFAULT_MAX_LOSS_PCT = 5
_WORST_BLIND_SPOT = math.log(1 / 0.75)  # repeats that could hide a slow-down of more than a quarter tell nothing

Outcome = Literal["slower", "faster", "same", "cannot tell", "not timed", "failed", "not comparable"]


@dataclass
class Change:
    name: str
    outcome: Outcome
    old_samples_per_sec: float | None
    new_samples_per_sec: float | None
    detail: str = ""
    new_findings: list[dict[str, Any]] = field(default_factory=list)
    may_have_lost: bool = False  # it measured a loss beyond the limit, which the repeats neither prove nor dismiss

    @property
    def is_regression(self) -> bool:
        return self.outcome in ("slower", "failed") or bool(self.new_findings)


@dataclass(frozen=True)
class Comparison:
    old: str
    new: str
    cells: list[Change]
    versions: dict[str, tuple[str | None, str | None]]  # of the libraries that changed
    notes: list[str]

    @property
    def regressed(self) -> bool:
        return any(change.is_regression for change in self.cells)

    @property
    def exit_status(self) -> int:
        is_open = any(change.may_have_lost or change.outcome == "not comparable" for change in self.cells)
        return 1 if self.regressed else 2 if is_open else 0

    @property
    def verdict(self) -> str:
        unsure = any(change.outcome in ("cannot tell", "not comparable") for change in self.cells)
        return "regression" if self.regressed else "inconclusive" if unsure else "pass"

    def as_json(self) -> dict[str, Any]:
        cells = [vars(change) | {"regression": change.is_regression} for change in self.cells]
        versions = {name: {"old": old, "new": new} for name, (old, new) in self.versions.items()}
        return {
            "old": self.old,
            "new": self.new,
            "verdict": self.verdict,
            "cells": cells,
            "versions_changed": versions,
            "notes": self.notes,
        }


def judge(
    pairs: list[tuple[list[float], list[float]]], max_loss: float = DEFAULT_MAX_LOSS_PCT / 100
) -> list[tuple[Outcome, str]]:
    """For each cell's old and new rates. Over all cells together, chance is taken for a change once in twenty."""
    known = iter(estimates([rates for pair in pairs if min(map(len, pair)) > 1 for rates in pair]))
    outcomes: list[tuple[Outcome, str]] = []
    for pair in pairs:
        if min(map(len, pair)) < 2:
            outcomes.append(("cannot tell", "too few repeats: run both with --repeats 3 or more"))
            continue
        old, new = next(known), next(known)
        change, noise = new.mean - old.mean, margin(old, new, len(pairs))
        if abs(change) > max(noise, -math.log1p(-max_loss)):
            outcomes.append(("faster" if change > 0 else "slower", f"{math.expm1(change):+.0%}"))
        elif noise - change > _WORST_BLIND_SPOT:
            hidden = -math.expm1(change - noise)
            outcomes.append(("cannot tell", f"too few repeats for this noise: it could be up to {hidden:.0%} slower"))
        else:
            outcomes.append(("same", f"{math.expm1(change):+.0%}"))
    return outcomes


def _options(before: CellResult, after: CellResult) -> dict[str, tuple[Any, Any]]:
    """A built-in loader's are recorded with their defaults, so one that only a run has is new in that release."""
    old, new = before.cell.options, after.cell.options
    is_users = not after.cell.is_built_in
    return {key: (old.get(key), new.get(key)) for key in old | new if is_users or (key in old and key in new)}


def _caches(old: Results, new: Results, before: CellResult, after: CellResult) -> tuple[str, ...]:
    """As they were. Where nothing was done to it, as for a cell that failed, as they were asked for."""
    if before.typical.cache and after.typical.cache:
        return before.typical.cache, after.typical.cache
    return tuple("cold" if run.job.get("cache") == "cold" else "warm" for run in (old.run, new.run))


def _obstacle(old: Results, new: Results, before: CellResult, after: CellResult) -> str | None:
    """Why two cells' numbers would differ even if nothing had changed in the libraries."""
    shapes = [run.datasets.get(after.cell.dataset) for run in (old.run, new.run)]
    facts = {
        "the command": tuple(run.command.replace("tune", "run") for run in (old.run, new.run)),
        "the timing": tuple("by epochs" if run.job.get("epochs") else "by windows" for run in (old.run, new.run)),
        "the cache": _caches(old, new, before, after),
        **{key: (old.run.job.get(key), new.run.job.get(key)) for key in Job.tagged("compared")},
        **{f"the option {key}": pair for key, pair in _options(before, after).items() if new.run.command != "watch"},
        "the data (samples, shards, tokens)": tuple(
            data and (data.samples, data.shards, data.seq_len) for data in shapes
        ),
        "the model": (before.typical.model, after.typical.model),
        "the hardware": (
            before.typical.hardware or after.typical.hardware,
            after.typical.hardware or before.typical.hardware,
        ),
    }
    return next((f"{name} was {a} and is {b}" for name, (a, b) in facts.items() if a != b), None)


def compare(old: Results, new: Results, max_loss_pct: float) -> Comparison:
    earlier = {result.cell.name: result for result in old.results if not result.typical.screening}
    pairs = [(earlier[r.cell.name], r) for r in new.results if r.cell.name in earlier and not r.typical.screening]
    if not pairs:
        raise UsageError(
            f"the runs cannot be compared: they have no cell in common ({listed(earlier, 3)} against "
            f"{listed((r.cell.name for r in new.results), 3)})."
        )
    changes, timed = [], []
    for before, after in pairs:
        change = Change(after.cell.name, "not timed", before.rate or None, after.rate or None)
        if obstacle := _obstacle(old, new, before, after):
            change.outcome, change.detail = "not comparable", obstacle
        elif "missing" in after.marks:
            change.outcome, change.detail = "cannot tell", f"the new run lacks it: {after.error}"
        elif after.error and not before.error:
            change.outcome, change.detail = "failed", after.error
        elif before.error:
            change.outcome, change.detail = "cannot tell", f"it failed in the old run{' too' if after.error else ''}"
        else:
            known = {(f.kind, severity) for f in before.findings for severity in (f.severity, "warn")}
            change.new_findings = [vars(f) for f in after.findings if (f.kind, f.severity) not in known]
            if "short" in before.marks + after.marks:
                change.outcome, change.detail = "cannot tell", "the window is too short: raise --max-batches"
            elif before.rates and after.rates:
                timed.append((change, (before.rates, after.rates)))
        changes.append(change)
    if all(change.outcome == "not comparable" for change in changes):
        raise UsageError(f"the runs cannot be compared: {changes[0].detail}. Run the same job on the same hardware.")
    for (change, _), (outcome, detail) in zip(
        timed, judge([rates for _, rates in timed], max_loss_pct / 100), strict=True
    ):
        change.outcome, change.detail = outcome, detail
    for change in changes:
        rates = change.old_samples_per_sec, change.new_samples_per_sec
        loss = 1 - rates[1] / rates[0] if rates[0] and rates[1] else 0
        if 100 * loss > max_loss_pct and change.outcome not in ("slower", "not comparable"):
            change.outcome, change.may_have_lost = "cannot tell", True
            remedy = "watch both for longer" if new.run.command == "watch" else "run both with more --repeats"
            change.detail = f"{-loss:+.0%}, with too few repeats to prove or dismiss it: {remedy}"

    compared = {change.name for change in changes}
    notes = [
        f"Only in the {which} run: {listed(names)}."
        for which, results in (("old", old), ("new", new))
        if (names := [r.cell.name for r in results.results if r.cell.name not in compared and not r.typical.screening])
    ]
    libraries = dict.fromkeys([*old.run.versions, *new.run.versions])
    versions = {name: (old.run.versions.get(name), new.run.versions.get(name)) for name in libraries}
    return Comparison(old.folder, new.folder, changes, {k: v for k, v in versions.items() if v[0] != v[1]}, notes)
