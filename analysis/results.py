"""A run's results: what `run`, `audit` and `report` return and print."""

from collections import defaultdict
from collections.abc import Collection
from typing import Any

from feedbench.actors.contracts import storage
from feedbench.actors.contracts.record import RunRecord, script_name
from feedbench.analysis.report.advice import Advice, recommendation, subject_of
from feedbench.analysis.report.export import frame
from feedbench.analysis.stats.cells import CellResult, cell_results, never_run
from feedbench.analysis.stats.ranking import RankingGroup, rank
from feedbench.analysis.stats.search import choose
from feedbench.analysis.stats.trials import TrialSummary
from feedbench.analysis.stats.unfinished import missing_trials
from feedbench.analysis.text import listed


class Results:
    def __init__(self, folder: str, run: RunRecord, trials: list[TrialSummary], files: Collection[str] = ()) -> None:
        """`files` are the names in the run's folder."""
        self.folder, self.run = folder, run
        self._values: dict[tuple[str, str], set[str]] = defaultdict(set)  # that each loader's options take
        for cell in run.cells:
            for key, value in cell.options.items():
                self._values[cell.loader, key].add(repr(value))
        self.results = cell_results(trials, run.cells, run.repeats)
        for result in self.results:
            if (name := script_name(result.cell)) in files:
                result.script = f"{folder}/{name}"
        self.ranking_groups = rank(self.results)
        if run.command == "tune":
            self.ranking_groups = self._finals()
        self.missing = missing_trials(run, trials)
        tried = {result.cell.name for result in self.results}
        self.never_run = [never_run(cell) for cell in run.cells if cell.name not in tried and run.command != "tune"]
        self.advice = [self._advice(group) for group in self.ranking_groups]

    @property
    def cells(self) -> list[dict[str, Any]]:
        return [result.as_json() for result in self.results]

    @property
    def notes(self) -> list[str]:
        notes = list(self.run.notes)
        cold = [r.figures["resident_fraction"] or 0 for r in self.results if self.run.job.get("cache") == "cold"]
        if max(cold, default=0) > 0.1:
            notes.append(f"The cache was not cold: up to {max(cold):.0%} of the data stayed in memory, as on tmpfs.")
        warm = [r.figures["resident_fraction"] for r in self.results if self.run.job.get("cache") == "warm"]
        if (least := min((share for share in warm if share is not None), default=1)) < 0.9:
            notes.append(f"The cache was not wholly warm: as little as {least:.0%} of the data was in memory.")
        return notes

    def as_json(self) -> dict[str, Any]:
        return {
            "run": self.folder,
            "cells": self.cells,
            "recommendations": [vars(advice) for advice in self.advice],
            "datasets": {name: info.model_dump() for name, info in self.run.datasets.items()},
            "notes": self.notes,
            "missing": [vars(missing) for missing in self.missing],
            "resume_command": self.run.resume_command if self.missing else None,
        }

    def frame(self) -> Any:
        """A pandas DataFrame with a row for each cell."""
        return frame(self.cells)

    def label(self, result: CellResult) -> str:
        """The loader, with those of its options that tell it from the run's other cells."""
        cell = result.cell
        varied = [f"{key}={value}" for key, value in cell.options.items() if len(self._values[cell.loader, key]) > 1]
        return " ".join([cell.loader + (" (ours)" if result.is_ours else ""), *varied])

    def _advice(self, group: RankingGroup) -> Advice:
        winner, tuned = group.winner, self.run.command == "tune"
        subject = subject_of(group, with_hardware=len({c.cells[0].typical.hardware for c in self.ranking_groups}) > 1)
        if rivals := self._unmeasured_rivals(group):
            for result in group.cells:
                result.recommended = False
            return Advice(subject, None, None, f"No recommendation yet: {listed(rivals, 3)} must be measured first.")
        text = recommendation(group, self.label, tuned)
        if not winner:
            return Advice(subject, None, None, text)
        source = storage.read(winner.script).decode() if tuned and winner.script else None
        return Advice(
            subject,
            winner.cell.loader,
            winner.cell.name,
            text,
            winner.diagnosis.message if winner.diagnosis else None,
            source,
        )

    def _unmeasured_rivals(self, group: RankingGroup) -> list[str]:
        """The cells that would compete here, and have no result through no fault of their own."""
        cell, any_batch_size = group.cells[0].cell, self.run.command == "tune"
        return [
            rival.cell.name
            for rival in (*self.results, *self.never_run)
            if "missing" in rival.marks
            and (rival.cell.dataset, rival.cell.ranks) == (cell.dataset, cell.ranks)
            and (any_batch_size or rival.cell.batch_size == cell.batch_size)
        ]

    def _finals(self) -> list[RankingGroup]:
        """A tuner searches over batch sizes too, so it has one group for each data set and number of ranks."""
        spaces: dict[tuple[str, int], list[CellResult]] = {}
        for result in sorted(self.results, key=lambda result: -result.rate):
            result.recommended = False
            spaces.setdefault((result.cell.dataset, result.cell.ranks), []).append(result)
        floor = self.run.job["min_shuffle_score"] * self.run.job["shuffle"]
        ranking_groups = []
        for results in spaces.values():
            finalists = [result for result in results if result.rates and "screened" not in result.marks]
            winner = choose(finalists, floor)
            if winner:
                winner.recommended = True
            others = [result for result in finalists if not result.is_ours]
            ranking_groups.append(
                RankingGroup(finalists or results, winner, choose(others, floor) if winner and winner.is_ours else None)
            )
        return ranking_groups
