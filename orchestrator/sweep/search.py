"""The schedule of `tune`: one search for each data set and number of ranks."""

from contextlib import suppress
from itertools import groupby
from typing import TYPE_CHECKING

from feedbench.actors.contracts.trial import Cell, TrialSpec
from feedbench.analysis.stats.search import Request, search
from feedbench.orchestrator.plan.plan import Plan

if TYPE_CHECKING:
    from feedbench.orchestrator.sweep.tune import Schedule


def tuning_schedule(plan: Plan, on_gpu: bool, at_once: int) -> "Schedule":
    def spec(request: Request) -> TrialSpec:
        full = plan.spec(request.cell, request.repeat or 0, on_gpu)
        look = {"screening": True, "epochs": 1, "max_seconds": request.max_seconds, "profile": False, "diagnose": False}
        return full.model_copy(update=look) if request.repeat is None else full

    def space(cell: Cell) -> tuple[str, int]:
        return cell.dataset, cell.ranks

    floor = plan.job.min_shuffle_score if plan.job.shuffle else 0
    for _, cells in groupby(sorted(plan.cells, key=space), space):
        rounds = search(list(cells), plan.job.repeats, floor, at_once, plan.job.seed)
        with suppress(StopIteration):
            requests = next(rounds)
            while True:
                requests = rounds.send((yield list(map(spec, requests))))
