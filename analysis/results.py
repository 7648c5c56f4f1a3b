"""A run's results: what `run`, `audit` and `report` return and print."""

from collections import defaultdict
from collections.abc import Collection
from dataclasses import replace
from typing import Any

from feedbench.actors.contracts import storage
from feedbench.actors.contracts.record import RunRecord, script_name
from feedbench.actors.contracts.script import is_script
from feedbench.analysis.report import layouts, script_lines
from feedbench.analysis.report.advice import Advice, Answer, subject_of
from feedbench.analysis.report.export import frame
from feedbench.analysis.stats.cells import CellResult, cell_results, never_run
from feedbench.analysis.stats.choice import Contest, contests, mark_other_work
from feedbench.analysis.stats.diagnosis import is_fed
from feedbench.analysis.stats.layouts import LayoutContest, layout_contests, not_compared
from feedbench.analysis.stats.parts import flags_for_a_fair_part, unlike_the_whole
from feedbench.analysis.stats.ranking import is_below, is_ranked, rank, weigh_by_tokens
from feedbench.analysis.stats.script_changes import script_changes
from feedbench.analysis.stats.trials import TrialSummary
from feedbench.analysis.stats.unfinished import missing_trials
from feedbench.analysis.text import listed

_BUSY_STORE_PCT = 10


def shuffle_floor(run: RunRecord, dataset: str) -> float:
    """Data in random order needs only a new order in each epoch. The built-in sample's are independent draws."""
    data = run.datasets.get(dataset)
    if data and data.sample_of:  # the whole will be stored as that one is
        return shuffle_floor(run, data.sample_of)
    is_random = run.job.get("stored_shuffled") or (data and (data.built_in_sample or data.shuffled))
    return 0 if is_random or not run.job["shuffle"] else run.job["min_shuffle_score"]


def standings(run: RunRecord, trials: list[TrialSummary]) -> tuple[list[CellResult], list[Contest]]:
    results = cell_results(trials, run.cells, run.repeats)
    weigh_by_tokens(results)
    mark_other_work(results, transform_is_given=bool(run.job.get("transform") or run.script))
    floors = {cell.dataset: shuffle_floor(run, cell.dataset) for cell in run.cells}
    found = contests(results, floors, by_batch_size=run.command != "tune")
    for contest in found if run.command == "tune" else ():
        if contest.winner and is_script(contest.winner.cell.loader):  # then the one with the fewest lines to change
            changes = script_changes(contest, run.script, run.cells)
            contest.winner = changes.tuned if changes else contest.winner
    return results, found


class Results:
    def __init__(self, folder: str, run: RunRecord, trials: list[TrialSummary], files: Collection[str] = ()) -> None:
        """`files` are the names in the run's folder."""
        self.folder, self.run = folder, run
        self.samples_of_tune = {name for name, info in run.datasets.items() if info.sample_of}
        self._values: dict[tuple[str, str], set[str]] = defaultdict(set)  # that each loader's options take
        for cell in run.cells:
            for key, value in cell.options.items():
                self._values[cell.loader, key].add(repr(value))
        self.results, found = standings(run, trials)
        rank(self.results)
        for result in self.results:
            if (name := script_name(result.cell)) in files:
                result.script = f"{folder}/{name}"
            if is_below(result.shuffle_score, shuffle_floor(run, result.cell.dataset)) and result.rates:
                result.marks.append("low-shuffle")
            if run.command == "tune" and len(result.rates) == 1 and not run.job.get("repeats"):
                result.marks.append("screened")
        self.missing = missing_trials(run, trials)
        tried = {result.cell.name for result in self.results}
        self.never_run = [never_run(cell) for cell in run.cells if cell.name not in tried and run.command != "tune"]
        with_hardware = len({contest.cells[0].typical.hardware for contest in found}) > 1
        found.sort(key=lambda contest: contest.batch_size is not None)
        self.layouts = layout_contests(run, found)
        found = [contest for contest in found if contest.cells[0].cell.dataset not in self.samples_of_tune]
        self.advice = [self._advice(contest, with_hardware) for contest in found]
        self.advice += map(self._advice_on_layouts, self.layouts)

    @property
    def cells(self) -> list[dict[str, Any]]:
        return [result.as_json() for result in self.results]

    @property
    def notes(self) -> list[str]:
        notes, of_cells = list(self.run.notes), defaultdict[str, dict[str, None]](dict)
        for result in self.results:
            for text in result.notes:
                of_cells[text][result.cell.loader] = None
        notes += [f"{', '.join(loaders)}: {text}" for text, loaders in of_cells.items()]
        timed = [result for result in self.results if result.rates]
        notes += [*not_compared(self.run), *self._untried_layouts(), *self._unfair_parts(timed)]
        if (busiest := max((result.figures["store_cpu_pct"] or 0 for result in timed), default=0)) > _BUSY_STORE_PCT:
            notes.append(
                f"The imitated store took up to {busiest:.0f}% of the cores. No loader is charged with that, but it "
                "may have slowed the fastest."
            )
        if by_tokens := dict.fromkeys(result.cell.dataset for result in timed if result.tokens_each):
            notes.append(
                f"The batches of {listed(by_tokens)} data differ in padding or length, so they are ranked by "
                "real tokens."
            )
            if self.run.job["step"].startswith("sleep"):
                notes.append("sleep:MS takes as long for any batch, where a real step is quicker on a narrower one.")
        with_tokens = {result.cell.dataset for result in timed if result.figures["tokens_per_sec"]}
        if blind := dict.fromkeys(
            r.cell.loader for r in timed if r.cell.dataset in with_tokens and not r.figures["tokens_per_sec"]
        ):
            notes.append(f"No tokens were found in the batches of {listed(blind)}, so all are ranked by samples.")
        if self.run.job.get("cache") == "cold":
            if stayed := [r for r in timed if (r.figures["resident_fraction"] or 0) > 0.1]:
                most = max(result.figures["resident_fraction"] or 0 for result in stayed)
                notes.append(f"The cache was not cold: up to {most:.0%} of the data stayed in memory, as on tmpfs.")
            if untouched := dict.fromkeys(r.cell.loader for r in timed if not r.typical.cache):
                notes.append(
                    f"--cache cold had no effect on {listed(untouched)}: it was not seen to read its files from a disk."
                )
        else:
            cold = [result.cell for result in timed if result.typical.cache == "cold"]
            parts = {name for name, info in self.run.datasets.items() if info.full_samples}
            if whole := dict.fromkeys(cell.loader for cell in cold if cell.dataset not in parts):
                notes.append(
                    f"The data of {listed(whole)} does not fit in memory, so no trial found it cached by another."
                )
            if names := dict.fromkeys(cell.dataset for cell in cold if cell.dataset in parts):
                notes.append(
                    f"At its full size, {listed(names)} would not fit in memory, so its sample was read from a cold "
                    "cache. See --cache."
                )
        warm = [r.figures["resident_fraction"] for r in timed if r.typical.cache == "warm"]
        if (least := min((s for s in warm if s is not None), default=1)) < 0.9 and self.run.job.get("cache") != "cold":
            notes.append(f"The cache was not wholly warm: as little as {least:.0%} of the data was in memory.")
        return notes

    def _unfair_parts(self, timed: list[CellResult]) -> list[str]:
        """One for each data set, with the reason of its fastest cell that has one."""
        notes = {}
        for result in sorted(timed, key=lambda each: each.rate):
            info = self.run.datasets.get(name := result.cell.dataset)
            if info and not info.sample_of and (reason := unlike_the_whole(info, result)):
                notes[name] = (
                    f"{name} is {info.samples:,} of about {info.full_samples:,} samples, and its rates need not hold "
                    f"for the whole: {reason}. For a fairer part, prepare it with {flags_for_a_fair_part(info)}."
                )
        return list(notes.values())

    def _untried_layouts(self) -> list[str]:
        tried = {entry.name for contest in self.layouts for entry in contest.entries}
        by_cause = defaultdict(list)
        for name in sorted(self.samples_of_tune - tried):
            of_base = [each for each in self.results if each.cell.dataset == self.run.datasets[name].sample_of]
            if any(each.cell.dataset == name for each in self.results):
                by_cause["no loader passed on it and on the data as it is"].append(name)
            elif any(is_fed(each.figures) for each in of_base):
                by_cause["the device is fed as it is"].append(name)
            else:
                by_cause["the run ended first. See --time-budget"].append(name)
        return [f"There is no figure for the layout {listed(names)}: {cause}." for cause, names in by_cause.items()]

    def as_json(self) -> dict[str, Any]:
        return {
            "run": self.folder,
            "cells": self.cells,
            "recommendations": [vars(advice) for advice in self.advice],
            "layouts": [entry for contest in self.layouts for entry in layouts.as_json(contest)],
            "datasets": {name: info.model_dump() for name, info in self.run.datasets.items()},
            "notes": self.notes,
            "missing": [vars(missing) for missing in self.missing],
            "resume_command": self.run.resume_command if self.missing else None,
        }

    def frame(self) -> Any:
        """A pandas DataFrame with a row for each cell."""
        return frame(self.cells)

    def varied_options(self, result: CellResult) -> list[str]:
        """Those that tell it from the run's other cells."""
        cell = result.cell
        if self.run.script and is_script(cell.loader):  # or from the script as it is
            own = self.run.script.options.model_dump()
            return [f"{key}={value}" for key, value in cell.options.items() if value != own[key]]
        return [f"{key}={value}" for key, value in cell.options.items() if len(self._values[cell.loader, key]) > 1]

    def label(self, result: CellResult) -> str:
        return " ".join([result.cell.loader + (" (ours)" if result.is_ours else ""), *self.varied_options(result)])

    def _advice_on_layouts(self, contest: LayoutContest) -> Advice:
        best = contest.chosen.best
        best.recommended = True
        script = storage.read(best.script).decode() if self.run.command == "tune" and best.script else None
        return replace(layouts.advice(contest, self.label), script=script)

    def _advice(self, contest: Contest, with_hardware: bool) -> Advice:
        cell = contest.cells[0].cell
        left_out = [
            other
            for other in (*self.results, *self.never_run)
            if not is_ranked(other)
            and (other.cell.data, other.cell.ranks) == (cell.data, cell.ranks)
            and contest.batch_size in (None, other.cell.batch_size)
        ]
        answer = Answer(contest, left_out, self.run, self.folder, self.label)
        advice = Advice(subject_of(contest, with_hardware), None, None, answer.text(), overall=not contest.batch_size)
        if not (winner := answer.winner):
            return advice
        winner.recommended = True
        if (
            self.run.command == "tune"
            and self.run.script
            and (changes := script_changes(contest, self.run.script, self.run.cells))
        ):
            advice = replace(
                advice, lines=script_lines.lines(changes, self.run.script), changes=script_lines.as_json(changes)
            )
        return replace(
            advice,
            loader=winner.cell.loader,
            cell=winner.cell.name,
            diagnosis=winner.diagnosis.message if winner.diagnosis else None,
            script=storage.read(winner.script).decode() if self.run.command == "tune" and winner.script else None,
            sure=answer.sure,
            audit_command=answer.audit_command,
            gains={name: getattr(answer.gains, name) for name in ("transform", "settings", "format")}
            if answer.gains
            else None,
        )
