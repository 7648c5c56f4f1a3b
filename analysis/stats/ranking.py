"""Which loader to use. Cells compete only at equal data, batch size, ranks and hardware; a run has one step."""

import math
from collections import defaultdict
from dataclasses import dataclass

from feedbench.analysis.stats.cells import CellResult
from feedbench.analysis.stats.statistics import Estimate, estimates, margin

LEAST_GAP = math.log(1.02)  # a smaller gap is not worth acting on, however steady the repeats
_EQUAL_COST = 1.10


@dataclass(frozen=True)
class RankingGroup:
    cells: list[CellResult]  # fastest first
    winner: CellResult | None
    best_other: CellResult | None  # where the winner is our own loader


def can_recommend(result: CellResult) -> bool:
    never_shuffles = any(finding.kind == "same_order" for finding in result.findings)
    return result.verdict != "fail" and not never_shuffles


def cheapest(results: list[CellResult]) -> CellResult:
    """The least CPU time for a sample; among those within a tenth of that, the least memory."""

    def cpu(result: CellResult) -> float:
        return result.figures["cpu_seconds_per_sample"] or math.inf

    least = min(map(cpu, results))
    frugal = [result for result in results if cpu(result) <= least * _EQUAL_COST]
    return min(frugal, key=lambda result: (result.figures["memory_gb"] or math.inf, -result.rate))


def rank(results: list[CellResult]) -> list[RankingGroup]:
    """Fills in each result's place, tie and recommendation."""
    groups: dict[tuple[object, ...], list[CellResult]] = defaultdict(list)
    for result in results:
        if result.rates and min(result.rates) > 0 and not {"short", "screened"} & set(result.marks):
            cell = result.cell
            groups[cell.dataset, cell.batch_size, cell.ranks, result.typical.hardware].append(result)
    repeated = [result for group in groups.values() for result in group if len(result.rates) > 1]
    known: dict[int, Estimate] = dict(zip(map(id, repeated), estimates([r.rates for r in repeated]), strict=True))
    comparisons = sum(math.comb(len(group), 2) for group in groups.values()) or 1

    def is_tied(a: CellResult, b: CellResult) -> bool | None:
        if id(a) not in known or id(b) not in known:
            return None
        first, second = known[id(a)], known[id(b)]
        return first.mean - second.mean <= max(margin(first, second, comparisons), LEAST_GAP)

    def choose(candidates: list[CellResult]) -> CellResult | None:
        return (
            cheapest([c for c in candidates if c is candidates[0] or is_tied(candidates[0], c)]) if candidates else None
        )

    ranking_groups = []
    for group in groups.values():
        group.sort(key=lambda result: -result.rate)
        sound = [result for result in group if can_recommend(result)]
        leader = sound[0] if sound else None
        for index, result in enumerate(sound):  # each shares the place of the fastest that it cannot be told from
            result.place = next((f.place for f in sound[:index] if is_tied(f, result) and _leads(f, sound)), index + 1)
            result.tied = (
                is_tied(sound[0], result) if result is not leader else any(is_tied(result, o) for o in sound[1:])
            )
        winner = choose(sound)
        if winner:
            winner.recommended = True
        others = [result for result in sound if not result.is_ours]
        ranking_groups.append(RankingGroup(group, winner, choose(others) if winner and winner.is_ours else None))
    _add_scaling([result for group in groups.values() for result in group])
    return ranking_groups


def _leads(result: CellResult, sound: list[CellResult]) -> bool:
    """Whether it is the fastest in its place. Ties are with that one, so that they cannot chain downwards."""
    return result.place is not None and sound[result.place - 1] is result


def _add_scaling(results: list[CellResult]) -> None:
    """Throughput for each rank, against the same settings at the fewest ranks."""
    series: dict[str, list[CellResult]] = defaultdict(list)
    for result in results:
        series[repr((result.cell.model_dump(exclude={"name", "ranks"}), result.typical.hardware))].append(result)
    for members in series.values():
        base = min(members, key=lambda result: result.cell.ranks)
        for result in members if len(members) > 1 else []:
            result.scaling_efficiency = (result.rate / result.cell.ranks) / (base.rate / base.cell.ranks)
