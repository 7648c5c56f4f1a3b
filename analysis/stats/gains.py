"""Where a gain over the user's own loader comes from: the settings, the format or the transform."""

from dataclasses import dataclass
from statistics import median

from feedbench.actors.contracts.names import PLAIN_LOADER
from feedbench.analysis.stats.cells import CellResult
from feedbench.analysis.stats.choice import Contest


@dataclass(frozen=True)
class Gains:
    """Each is a ratio of rates. The first two multiply to the winner's over `users`, and are None if unknown."""

    users: CellResult
    same_format: CellResult | None  # the fastest that reads what the user's loader does, that one included
    settings: float | None
    format: float | None
    transform: float | None  # the shared one against the user's


def _formats(result: CellResult) -> list[str]:
    """A loader that reads none of the prepared formats is set beside the plain DataLoader over files."""
    return (result.typical.work and result.typical.work.formats) or ["files"]


def to_try_on_shared_transform(contest: Contest) -> CellResult | None:
    built_in = [each for each in contest.eligible if each.cell.is_built_in]
    if not built_in or all(each.cell.is_built_in for each in contest.cells):
        return None
    return min(built_in, key=lambda each: (each is not contest.winner, each.cell.loader != PLAIN_LOADER))


def gains(contest: Contest) -> Gains | None:
    if not (winner := contest.winner):
        return None
    peers = [each for each in contest.cells if each.cell.batch_size == winner.cell.batch_size]
    users = max((each for each in peers if not each.cell.is_built_in), key=lambda each: each.rate, default=None)
    if not users or not any(each.cell.is_built_in for each in peers):
        return None
    users = users if winner.cell.is_built_in else winner
    alike = [each for each in peers if each.cell.is_built_in and _formats(each) == _formats(users)]
    same_format = max([users, *alike], key=lambda each: each.rate) if alike else None
    if _formats(winner) == _formats(users):
        same_format = winner
    tried = to_try_on_shared_transform(contest)
    rates = [probe.rate for probe in tried.probes if probe.probe == "shared" and probe.rate] if tried else []
    return Gains(
        users,
        same_format,
        settings=same_format.rate / users.rate if same_format else None,
        format=winner.rate / same_format.rate if same_format else None,
        transform=median(rates) / tried.rate if tried and rates else None,
    )
