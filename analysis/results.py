"""A run's results: what `run`, `audit` and `report` return and print."""

from dataclasses import dataclass
from typing import Any

from actors.contracts.record import RunRecord
from analysis.cells import CellResult, cell_results
from analysis.diagnosis import FED_STALL_PCT
from analysis.export import frame
from analysis.ranking import Contest, rank
from analysis.text import count
from analysis.trials import Trial


@dataclass(frozen=True)
class Advice:
    subject: str
    loader: str | None
    cell: str | None
    text: str


class Results:
    def __init__(self, folder: str, run: RunRecord, trials: list[Trial]) -> None:
        self.folder, self.run = folder, run
        self.results = cell_results(trials, run.cells, run.repeats)
        self.contests = rank(self.results)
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
        others = [other.options for other in self.run.cells if other.loader == cell.loader]
        varied = [f"{key}={value}" for key, value in cell.options.items() if any(o.get(key) != value for o in others)]
        return " ".join([cell.loader + " (ours)" * result.is_ours, *varied])

    def _named(self, result: CellResult) -> str:
        return f"{self.label(result)} with {count(result.cell.num_workers, 'worker')}"

    def _advice(self, contest: Contest) -> Advice:
        cell, winner = contest.cells[0].cell, contest.winner
        subject = f"{'own data' if cell.dataset == 'own' else cell.dataset}, batch {cell.batch_size}, {count(cell.ranks, 'rank')}"
        if len({result.typical.hardware for result in self.results if not result.error}) > 1:
            subject += f", on {contest.cells[0].typical.hardware}"
        if not winner:
            return Advice(subject, None, None, "No loader can be recommended: see the audit's findings.")
        text = f"Use {self._named(winner)}: {winner.rate:,.0f} samples/s"
        if (busy := winner.figures["accelerator_util_pct"]) is not None:
            enough = "meets" if busy >= 100 - FED_STALL_PCT else "is below"
            text += f", with the device busy {busy:.0f}% of the time, which {enough} MLPerf Storage's 90%"
        rivals = [result for result in contest.cells if result.place and result is not winner]
        tied = [result for result in rivals if result.place == winner.place]
        if tied:
            names = ", ".join(map(self._named, tied[:3])) + f" and {len(tied) - 3} more" * (len(tied) > 3)
            text += f". The repeats cannot tell it from {names}, and it is the cheapest of them in CPU and memory"
        elif rivals:
            text += f". That is {winner.rate / rivals[0].rate:.2f}x the next, {self._named(rivals[0])}"
            text += ", from a single repeat, which cannot show how sure that is" * (len(winner.rates) < 2)
        if contest.best_other:
            text += f". The best other loader is {self._named(contest.best_other)}: {contest.best_other.rate:,.0f} samples/s"
        if winner.verdict == "unchecked":
            text += ". Its batches have no ids, so its delivery is unchecked"
        return Advice(subject, winner.cell.loader, winner.cell.name, f"{text}.")
