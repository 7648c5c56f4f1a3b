"""Which of the ranks' records are of one loader, and which nodes' runs are of one job."""

from collections import Counter, defaultdict
from typing import Any

from feedbench.actors.contracts.watched import WatchedRank

_CLOCKS_DIFFER_BY = 120  # seconds


def loaders_in(ranks: list[WatchedRank]) -> list[list[WatchedRank]]:
    """Each by rank, training first. A script that is started twice, as after a failure, has its loaders twice."""
    groups: dict[Any, list[WatchedRank]] = defaultdict(list)
    seen = Counter[Any]()
    for each in sorted(ranks, key=lambda each: each.began):
        kind = each.script, each.ranks, each.role, each.settings.dataset, each.place
        groups[kind, seen[kind, each.rank]].append(each)
        seen[kind, each.rank] += 1
    found = [sorted(group, key=lambda each: each.rank) for group in groups.values()]
    return sorted(found, key=lambda group: (group[0].role != "training", -group[0].timeline.samples))


def ranks_lacking(ranks: list[WatchedRank]) -> int:
    return max((each.ranks for each in ranks), default=0) - len({each.rank for each in ranks})


def is_the_rest_of(ranks: list[WatchedRank], others: list[WatchedRank]) -> bool:
    """Other ranks of the same job, at the same time."""
    if not others or {each.rank for each in ranks} & {each.rank for each in others}:
        return False
    if not {(each.job, each.ranks) for each in ranks} & {(each.job, each.ranks) for each in others}:
        return False
    began = max(min(each.began for each in side) for side in (ranks, others))
    return began <= min(max(each.last_batch for each in side) for side in (ranks, others)) + _CLOCKS_DIFFER_BY
