"""A run's results: what `run`, `audit` and `report` return and print."""

from collections import defaultdict
from typing import Any

from actors.contracts.record import RunRecord
from analysis.advice import Advice, recommendation, subject_of
from analysis.cells import CellResult, cell_results
from analysis.export import frame
from analysis.ranking import Contest, rank
from analysis.scripts import script
from analysis.search import choose
from analysis.text import count
from analysis.trials import Trial


class Results:
    def __init__(self, folder: str, run: RunRecord, trials: list[Trial]) -> None:
        self.folder, self.run = folder, run
        self._values: dict[tuple[str, str], set[str]] = defaultdict(set)  # that each loader's options take
        for cell in run.cells:
            for key, value in cell.options.items():
                self._values[cell.loader, key].add(repr(value))
        self.results = cell_results(trials, run.cells, run.repeats)
        self.contests = rank(self.results)
        if run.command == "tune":
            self.contests = self._finals()
        self.advice = [self._advice(contest) for contest in self.contests]

    @property
    def cells(self) -> list[dict[str, Any]]:
        return [result.as_json() for result in self.results]

    @property
    def notes(self) -> list[str]:
        notes = list(self.run.notes)
        if self.run.command != "tune" and (left := len(self.run.cells) - len({r.cell.name for r in self.results})):
            notes.append(f"{count(left, 'cell')} of {len(self.run.cells)} never ran. Finish the run with --resume.")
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
        }

    def frame(self) -> Any:
        """A pandas DataFrame with a row for each cell."""
        return frame(self.cells)

    def label(self, result: CellResult) -> str:
        """The loader, with those of its options that tell it from the run's other cells."""
        cell = result.cell
        varied = [f"{key}={value}" for key, value in cell.options.items() if len(self._values[cell.loader, key]) > 1]
        return " ".join([cell.loader + " (ours)" * result.is_ours, *varied])

    def _advice(self, contest: Contest) -> Advice:
        winner, job, tuned = contest.winner, self.run.job, self.run.command == "tune"
        subject = subject_of(contest, with_hardware=len({c.cells[0].typical.hardware for c in self.contests}) > 1)
        text = recommendation(contest, self.label, tuned)
        if not winner:
            return Advice(subject, None, None, text)
        data = self.run.datasets.get(winner.cell.dataset)
        source = script(winner.cell, data, job["shuffle"], job["drop_last"], job["seed"]) if tuned and data else None
        return Advice(
            subject,
            winner.cell.loader,
            winner.cell.name,
            text,
            winner.diagnosis.message if winner.diagnosis else None,
            source,
        )

    def _finals(self) -> list[Contest]:
        """A tuner searches over batch sizes too, so it has one contest for each data set and number of ranks."""
        spaces: dict[tuple[str, int], list[CellResult]] = {}
        for result in sorted(self.results, key=lambda result: -result.rate):
            result.recommended = False
            spaces.setdefault((result.cell.dataset, result.cell.ranks), []).append(result)
        floor = self.run.job["min_shuffle_score"] * self.run.job["shuffle"]
        contests = []
        for results in spaces.values():
            finalists = [result for result in results if result.rates and "screened" not in result.marks]
            winner = choose(finalists, floor)
            if winner:
                winner.recommended = True
            others = [result for result in finalists if not result.is_ours]
            contests.append(
                Contest(finalists or results, winner, choose(others, floor) if winner and winner.is_ours else None)
            )
        return contests
