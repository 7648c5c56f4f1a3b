"""Where a gain over the user's own loader comes from: the settings, the format or the transform."""

from dataclasses import dataclass
from datetime import datetime
from statistics import median

from feedbench.actors.contracts.names import PLAIN_LOADER
from feedbench.analysis.stats.cells import CellResult
from feedbench.analysis.stats.choice import Contest


@dataclass(frozen=True)
class Gains:
    """Ratios of rates, round for round, or None if unknown. The first two multiply to the winner's over `users`."""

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


def _against_nearest_repeats(result: CellResult) -> list[float]:
    """The trials on the shared transform are in no round, so each is held against the two repeats nearest in time."""
    ratios = []
    for probe in result.probes:
        if probe.probe == "shared" and probe.rate:
            then = datetime.fromisoformat(probe.timestamp)
            nearest = sorted(result.trials, key=lambda trial: abs(datetime.fromisoformat(trial.timestamp) - then))
            ratios += [probe.rate / trial.rate for trial in nearest[:2] if trial.rate]
    return ratios


def gains(contest: Contest) -> Gains | None:
    if not (winner := contest.winner):
        return None

    def speed(result: CellResult) -> float:
        return contest.speeds[id(result)]

    peers = [each for each in contest.cells if each.cell.batch_size == winner.cell.batch_size]
    users = max((each for each in peers if not each.cell.is_built_in), key=speed, default=None)
    if not users or not any(each.cell.is_built_in for each in peers):
        return None
    users = users if winner.cell.is_built_in else winner
    alike = [each for each in peers if each.cell.is_built_in and _formats(each) == _formats(users)]
    same_format = max([users, *alike], key=speed) if alike else None
    if _formats(winner) == _formats(users):
        same_format = winner
    tried = to_try_on_shared_transform(contest)
    ratios = _against_nearest_repeats(tried) if tried else []
    return Gains(
        users,
        same_format,
        settings=contest.ratio(same_format, users) if same_format else None,
        format=contest.ratio(winner, same_format) if same_format else None,
        transform=median(ratios) if ratios else None,
    )
