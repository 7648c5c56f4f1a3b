"""Each cell's place. Places are at equal data, batch size, ranks and hardware; a run has one step."""

import math
from collections import defaultdict

from feedbench.analysis.audit.findings import Finding
from feedbench.analysis.stats.cells import CellResult
from feedbench.analysis.stats.statistics import Estimate, estimates, margin
from feedbench.analysis.stats.tokens import tokens_in_a_sample

LEAST_GAP = math.log(1.02)  # a smaller gap is not worth acting on, however steady the repeats
_OTHER_PADDING_POINTS, _OTHER_PACKING = 3, 1.1


def is_ranked(result: CellResult) -> bool:
    is_a_look = result.typical.screening
    return bool(result.rates) and min(result.rates) > 0 and "short" not in result.marks and not is_a_look


def is_sound(findings: list[Finding]) -> bool:
    """It passed the audit, with a new order in each epoch."""
    return not any(finding.severity == "fail" or finding.kind == "same_order" for finding in findings)


def is_below(shuffle_score: float | None, floor: float) -> bool:
    return shuffle_score is not None and shuffle_score < floor


def weigh_by_tokens(results: list[CellResult]) -> None:
    """Where a data set's cells differ in padding or in how they pack, a sample is not the same work in each."""
    for dataset in {result.cell.dataset for result in results}:
        timed = [result for result in results if result.cell.dataset == dataset and result.rates]
        each = [tokens_in_a_sample(result.figures) or 0 for result in timed]
        padding = [result.figures["padding_pct"] or 0 for result in timed]
        packs = not all(result.cell.is_built_in for result in timed) and max(each) > _OTHER_PACKING * min(each)
        if timed and all(each) and (packs or max(padding) - min(padding) > _OTHER_PADDING_POINTS):
            for result, tokens in zip(timed, each, strict=True):
                result.tokens_each = tokens


def rank(results: list[CellResult]) -> None:
    """Fills in each result's place, tie and scaling."""
    groups: dict[tuple[object, ...], list[CellResult]] = defaultdict(list)
    for result in (each for each in results if is_ranked(each) and "other-work" not in each.marks):
        cell = result.cell
        groups[cell.data, cell.batch_size, cell.ranks, result.typical.hardware].append(result)
    repeated = [result for group in groups.values() for result in group if len(result.rates) > 1]
    known: dict[int, Estimate] = dict(
        zip(map(id, repeated), estimates([[rate * r.worth for rate in r.rates] for r in repeated]), strict=True)
    )
    comparisons = sum(math.comb(len(group), 2) for group in groups.values()) or 1

    def is_tied(a: CellResult, b: CellResult) -> bool | None:
        if id(a) not in known or id(b) not in known:
            return None
        first, second = known[id(a)], known[id(b)]
        return first.mean - second.mean <= max(margin(first, second, comparisons), LEAST_GAP)

    for group in groups.values():
        sound = sorted((each for each in group if is_sound(each.findings)), key=lambda result: -result.speed)
        for index, result in enumerate(sound):  # ties are with a place's fastest, so they cannot chain downwards
            before = sound[index - 1].place if index else None
            result.place = before if before and is_tied(sound[before - 1], result) else index + 1
            result.tied = is_tied(sound[0], result) if index else any(is_tied(result, other) for other in sound[1:])
    _add_scaling([result for group in groups.values() for result in group])


def _add_scaling(results: list[CellResult]) -> None:
    """Throughput for each rank, against the same settings at the fewest ranks."""
    series: dict[str, list[CellResult]] = defaultdict(list)
    for result in results:
        series[repr((result.cell.model_dump(exclude={"name", "ranks"}), result.typical.hardware))].append(result)
    for members in series.values():
        base = min(members, key=lambda result: result.cell.ranks)
        for result in members if len(members) > 1 else []:
            result.scaling_efficiency = (result.rate / result.cell.ranks) / (base.rate / base.cell.ranks)
