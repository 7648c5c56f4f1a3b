"""Which cells get another repeat."""

from feedbench.analysis.stats.cells import CellResult
from feedbench.analysis.stats.choice import CLOSE_ENOUGH, Contest

LEAST_REPEATS = 3  # of a winner
_SMALL_GRID = 12  # in which all get a second repeat, so that each has an interval
_HOPELESS = 0.5  # of the fastest's rate, after one repeat
_WORTH_A_REPEAT = 0.35  # of the risk from the most dangerous rival
_MOST_RIVALS = 8


def _second_chances(contest: Contest) -> list[CellResult]:
    """A user's files may have been uncached in the first trial."""
    return [
        each
        for each in contest.cells
        if len(each.rates) < 2
        and (
            len(contest.cells) <= _SMALL_GRID
            or not each.cell.is_built_in
            or contest.ratio(each, (contest.eligible or contest.cells)[0]) > _HOPELESS
        )
    ]


def _in_doubt(contest: Contest, at_once: int) -> list[CellResult]:
    if not contest.winner or (contest.sure and len(contest.winner.rates) >= LEAST_REPEATS):
        return []
    if contest.sure:
        return [contest.winner]
    rivals, beats = contest.risks(CLOSE_ENOUGH)
    risks = sorted(zip(beats.mean(axis=0), rivals, strict=True), key=lambda pair: -pair[0])
    worth = sum(risk > _WORTH_A_REPEAT * risks[0][0] for risk, _ in risks)
    return [contest.winner, *(rival for _, rival in risks[: max(min(worth, _MOST_RIVALS), at_once - 1, 1)])]


def next_round(contests: list[Contest], at_once: int, is_search: bool) -> list[CellResult]:
    """The most needed first, and none once the answer is clear. The overall answers are settled before the details."""
    overall = [contest for contest in contests if contest.batch_size is None]
    chosen = [each for contest in overall for each in _in_doubt(contest, at_once)]
    chosen = chosen or [each for contest in contests for each in _in_doubt(contest, at_once)]
    if not is_search:
        chosen += [each for contest in contests for each in _second_chances(contest)]
        chosen += [each for contest in contests for each in contest.other_work if len(each.rates) < 2]
    return list({each.cell.name: each for each in chosen}.values())
