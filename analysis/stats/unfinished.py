"""What a run lacks, and when it is of no use to go on with it."""

import re
from collections import Counter
from dataclasses import dataclass

from feedbench.actors.contracts.record import RunRecord
from feedbench.actors.contracts.trial import Cell
from feedbench.analysis.stats.trials import TrialSummary

NEVER_RAN = "never ran"
_LEAST_FAILURES = 3


@dataclass(frozen=True)
class Missing:
    cell: str
    trials: int
    cause: str


def missing_trials(run: RunRecord, trials: list[TrialSummary]) -> list[Missing]:
    """Those that --resume would run. A search has no fixed list of trials, so it lacks only those that it lost."""
    trials = [trial for trial in trials if not trial.probe]
    causes = Counter((trial.cell.name, trial.error or NEVER_RAN) for trial in trials if trial.unfinished)
    if run.command != "tune":
        recorded = Counter(trial.cell.name for trial in trials)
        causes += Counter({(cell.name, NEVER_RAN): run.repeats - recorded[cell.name] for cell in run.cells})
    return [Missing(cell, number, cause) for (cell, cause), number in causes.items()]


class CommonCause:
    """Watches for failures in a row that have one cause, whatever the loader, the data and the settings."""

    def __init__(self, cells: list[Cell]) -> None:
        self._all_settings = set().union(*map(_settings, cells))
        self._cause: str | None = None
        self._tried: set[object] = set()
        self.failures: list[TrialSummary] = []

    def add(self, trial: TrialSummary) -> str | None:
        """The cause, once no setting of the grid is left that might escape it."""
        cause = trial.error and re.sub(r"\b[Rr]ank \d+:? | \(\S+, line \d+\)|(?<=[ (=])\d{4,}\b", "", trial.error)
        if cause != self._cause or not cause:
            self._cause, self._tried, self.failures = cause, set(), []
        if not cause:
            return None
        self.failures.append(trial)
        self._tried |= _settings(trial.cell)
        return trial.error if len(self.failures) >= _LEAST_FAILURES and self._tried >= self._all_settings else None


def _settings(cell: Cell) -> set[object]:
    options = {(cell.loader, key, repr(value)) for key, value in cell.options.items()}
    return {*cell.model_dump(exclude={"name", "options"}).items(), *options}
