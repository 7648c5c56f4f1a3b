"""The one rule by which `run` and `tune` choose, and how sure the choice is."""

import math
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass, field, replace

import numpy as np

from feedbench.actors.contracts.names import PLAIN_LOADER
from feedbench.analysis.stats.cells import CellResult
from feedbench.analysis.stats.posterior import posterior
from feedbench.analysis.stats.ranking import is_below, is_ranked, is_sound
from feedbench.analysis.stats.trials import TrialSummary

AS_FAST = -math.log(0.97)
CLOSE_ENOUGH = -math.log(0.95)
_SURE = 0.97  # above 19 in 20, since the question is asked again after every round
_LEAST_SAVING = math.log(1.10)
_MORE_PADDING_POINTS = 5
_COST_NOISE = 0.05  # of a figure that has no repeats to show its own

COSTS = ("cpu_seconds_per_sample", "memory_gb")


@dataclass
class Contest:
    """Cells that do the same work on the same data, ranks and hardware."""

    cells: list[CellResult]  # fastest first, round for round
    speeds: dict[int, float]  # their logarithms, by the cell's id()
    draws: dict[int, np.ndarray]
    floor: float
    batch_size: int | None = None  # where it is a part of a contest over several
    other_work: list[CellResult] = field(default_factory=list)  # which are not ranked with these
    winner: CellResult | None = None

    @property
    def eligible(self) -> list[CellResult]:
        return [each for each in self.cells if is_sound(each.findings) and not is_below(each.shuffle_score, self.floor)]

    @property
    def lacks_equal_rivals(self) -> bool:
        """Its cells are a user's, and the built-in loaders beside them did other work."""
        return any(each.cell.is_built_in for each in self.other_work)

    def ratio(self, result: CellResult, other: CellResult) -> float:
        return math.exp(self.speeds[id(result)] - self.speeds[id(other)])

    def risks(self, by: float, more_repeats: float = 1) -> tuple[list[CellResult], np.ndarray]:
        """The winner's rivals, and for each draw and rival whether that is faster by so much."""
        rivals = [each for each in self.eligible if each is not self.winner]
        winner, beats = id(self.winner), []
        for rival in map(id, rivals):
            lead, draws = self.speeds[rival] - self.speeds[winner], self.draws[rival] - self.draws[winner]
            beats.append(lead + (draws - lead) / math.sqrt(more_repeats) > by)
        return rivals, np.array(beats).T

    def would_be_sure(self, more_repeats: float) -> bool:
        """That no rival is more than 5% faster, if every cell had so many times its repeats and the same figures."""
        rivals, beats = self.risks(CLOSE_ENOUGH, more_repeats)
        return not rivals or bool(1 - beats.any(axis=1).mean() >= _SURE)

    @property
    def sure(self) -> bool:
        if not self.winner:
            return False
        return len(self.eligible) == 1 or (len(self.winner.rates) > 1 and self.would_be_sure(1))


def _gap(result: CellResult, other: CellResult, cost: str) -> tuple[float, float]:
    """How much less the one costs, as a logarithm, and the least such gap that is real."""
    variance = 0.0
    for each in (result, other):
        logs = np.log([value for trial in each.trials if (value := trial.figures.get(cost))])
        if not len(logs):
            return 0, _LEAST_SAVING
        variance += (_COST_NOISE**2 + ((logs - logs.mean()) ** 2).sum()) / len(logs) ** 2
    return math.log((other.figures[cost] or 1) / (result.figures[cost] or 1)), max(_LEAST_SAVING, 2 * variance**0.5)


def saving(result: CellResult, other: CellResult) -> str | None:
    """What the one really saves against the other: CPU time; at equal time, memory; at equal memory too, workers."""
    for cost in COSTS:
        gap, real = _gap(result, other, cost)
        if abs(gap) >= real:
            return cost if gap > 0 else None
    return "num_workers" if result.cell.num_workers < other.cell.num_workers else None


def _choose(contest: Contest, candidates: list[CellResult]) -> CellResult | None:
    """A switch is work too, so among equals the user's own loader stays, and after it their plain files."""
    near = [each for each in candidates if math.log(contest.ratio(candidates[0], each)) <= AS_FAST]
    has_users = any(not each.cell.is_built_in for each in contest.cells)
    if near and near[0].tokens_each:  # a real step takes longer for padding, even where this run's does not
        least = min(each.figures["padding_pct"] or 0 for each in near)
        near = [each for each in near if (each.figures["padding_pct"] or 0) < least + _MORE_PADDING_POINTS]
    near.sort(key=lambda each: (each.cell.is_built_in, has_users and each.cell.loader != PLAIN_LOADER))
    chosen = near[0] if near else None
    for cost in (*COSTS, "num_workers"):
        cheaper = [each for each in near if chosen and saving(each, chosen) == cost]
        chosen = min(cheaper, key=lambda each: each.figures.get(cost) or each.cell.num_workers, default=chosen)
    return chosen


def best_other_than_ours(contest: Contest) -> CellResult | None:
    return _choose(contest, [each for each in contest.eligible if not each.is_ours])


def best_on_the_shared_work(contest: Contest) -> CellResult | None:
    """The winner, unless that is a user's loader which did other work than the rest."""
    if contest.winner and "other-work" in contest.winner.marks:
        others = replace(contest, cells=contest.other_work)
        return _choose(others, others.eligible)
    return contest.winner


def _does_the_same_work(users: TrialSummary, built_in: TrialSummary, transform_is_given: bool) -> bool:
    """Records that say nothing of the work are ranked as they were."""
    if not users.work or not built_in.work:
        return True
    shapes = [(sorted(work.shape), "float" in (work.dtype or "")) for work in (users.work, built_in.work)]
    has_no_transform = users.modality == "tokens"
    only_pads_otherwise = users.modality == "text" and all(t.figures.get("tokens_per_sec") for t in (users, built_in))
    return (shapes[0] == shapes[1] or only_pads_otherwise) and (
        users.work.used_transform or transform_is_given or has_no_transform
    )


def _grouped(results: Iterable[CellResult], key: Callable[[CellResult], Hashable]) -> list[list[CellResult]]:
    groups = defaultdict(list)
    for result in results:
        groups[key(result)].append(result)
    return list(groups.values())


def mark_other_work(results: list[CellResult], transform_is_given: bool) -> None:
    """A user's loader that does not do the built-in loaders' work is not ranked with them."""
    built_in = {each.cell.dataset: each.typical for each in results if each.cell.is_built_in and each.rates}
    for result in results:
        other = built_in.get(result.cell.dataset) if result.rates and not result.cell.is_built_in else None
        if other and not _does_the_same_work(result.typical, other, transform_is_given):
            result.marks.append("other-work")


def contests(results: list[CellResult], floors: dict[str, float], by_batch_size: bool) -> list[Contest]:
    """For each data set, number of ranks and kind of node: the overall contest, then one for each batch size."""
    found = []
    for group in _grouped(filter(is_ranked, results), lambda r: (r.cell.data, r.cell.ranks, r.typical.hardware)):
        belief = posterior(
            [{trial.repeat: trial.rate * each.worth for trial in each.trials if trial.rate} for each in group]
        )
        speeds = dict(zip(map(id, group), belief.means.tolist(), strict=True))
        draws = dict(zip(map(id, group), belief.draws.T, strict=True))
        group.sort(key=lambda each: -speeds[id(each)])
        floor = floors.get(group[0].cell.dataset, 0)
        equal = [each for each in group if "other-work" not in each.marks]
        unequal = [each for each in group if "other-work" in each.marks]
        overall = Contest(unequal, speeds, draws, floor, other_work=equal)
        if equal and not (overall.eligible and all(each.cell.is_built_in for each in equal)):
            overall = Contest(equal, speeds, draws, floor, other_work=unequal)
        overall.winner = _choose(overall, overall.eligible)
        found.append(overall)
        parts = _grouped(
            sorted(overall.cells, key=lambda each: each.cell.batch_size), lambda each: each.cell.batch_size
        )
        for part in parts if by_batch_size and len(parts) > 1 else ():
            found.append(detail := Contest(part, speeds, draws, floor, part[0].cell.batch_size))
            has_overall_winner = any(each is overall.winner for each in part)
            detail.winner = overall.winner if has_overall_winner else _choose(detail, detail.eligible)
    return found
