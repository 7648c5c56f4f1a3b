"""What a script's tuned loader has other than the script does, and what each of those changes is worth."""

import math
from dataclasses import dataclass
from typing import Any

from feedbench.actors.contracts.script import ScriptLoader, is_script
from feedbench.actors.contracts.trial import Cell
from feedbench.analysis.stats.cells import CellResult
from feedbench.analysis.stats.choice import AS_FAST, Contest

LEAST_REPEATS = 3  # of each cell that a gain is read from
_OF_WORKERS = ("prefetch_factor", "persistent_workers")


def _settings(cell: Cell) -> dict[str, Any]:
    return {"batch_size": cell.batch_size, "num_workers": cell.num_workers, **cell.options}


@dataclass(frozen=True)
class ScriptChanges:
    contest: Contest
    tuned: CellResult
    own: dict[str, Any]  # the script's settings
    grid: list[Cell]

    @property
    def changed(self) -> dict[str, Any]:
        return {name: value for name, value in _settings(self.tuned.cell).items() if value != self.own[name]}

    def without(self, *names: str) -> Cell | None:
        """The tuned loader with these as the script has them."""
        wanted, tuned = _settings(self.tuned.cell) | {name: self.own[name] for name in names}, self.tuned.cell
        wanted |= {} if wanted["num_workers"] else {name: self.own[name] for name in _OF_WORKERS}
        peers = (
            each
            for each in self.grid
            if (each.loader, each.dataset, each.ranks) == (tuned.loader, tuned.dataset, tuned.ranks)
        )
        return next((each for each in peers if _settings(each) == wanted), None)

    def result_of(self, cell: Cell | None) -> CellResult | None:
        return next((each for each in self.contest.cells if each.cell == cell), None)

    def gain(self, *names: str) -> float | None:
        """Round for round."""
        other = self.result_of(self.without(*names))
        return self.contest.ratio(self.tuned, other) if other else None

    def to_measure(self) -> list[Cell]:
        cells = [self.tuned.cell, self.without(*self.changed), *map(self.without, self.changed)]
        return list({cell.name: cell for cell in cells if cell}.values())


def script_changes(contest: Contest, loader: ScriptLoader | None, grid: list[Cell]) -> ScriptChanges | None:
    """From the fastest of the script's cells, less each change that was seen to gain under 3%."""
    eligible = [each for each in contest.eligible if is_script(each.cell.loader)]
    if not loader or not eligible or contest.batch_size is not None:
        return None
    own = {"batch_size": loader.batch_size, "num_workers": loader.settings.num_workers, **loader.options.model_dump()}
    near = [each for each in eligible if math.log(contest.ratio(eligible[0], each)) <= AS_FAST]
    choices = [ScriptChanges(contest, each, own, grid) for each in near]
    return min(choices, key=lambda each: len(each.changed))
