"""The time in making batches, by function."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass

from feedbench.actors.contracts.observed import Stage


@dataclass(frozen=True)
class StageShare:
    name: str
    share: float
    kind: str
    where: str | None  # its slowest line, in the user's own code


def stage_shares(stages: Iterable[Stage], hand_over_share: float = 0) -> list[StageShare]:
    lines: dict[tuple[str, str, str], dict[str, float]] = defaultdict(lambda: defaultdict(float))
    for stage in stages:
        lines[stage.name, stage.kind, stage.where.rpartition(":")[0]][stage.where] += stage.seconds
    if not (total := sum(sum(each.values()) for each in lines.values())):
        return []
    shares = [
        StageShare(
            name, (1 - hand_over_share) * sum(each.values()) / total, kind, max(each, key=each.__getitem__) or None
        )
        for (name, kind, _), each in lines.items()
    ]
    shares += [StageShare("hand-over", hand_over_share, "hand-over", None)] if hand_over_share else []
    return sorted(shares, key=lambda each: -each.share)
