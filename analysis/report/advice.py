"""The answer, in words."""

from collections.abc import Callable
from dataclasses import dataclass

from feedbench.analysis.stats.cells import CellResult
from feedbench.analysis.stats.diagnosis import FED_STALL_PCT
from feedbench.analysis.stats.ranking import RankingGroup
from feedbench.analysis.text import count


@dataclass(frozen=True)
class Advice:
    subject: str
    loader: str | None
    cell: str | None
    text: str
    diagnosis: str | None = None
    script: str | None = None  # from `tune`


def subject_of(group: RankingGroup, with_hardware: bool) -> str:
    result = group.winner or group.cells[0]
    cell = result.cell
    subject = (
        f"{'own data' if cell.dataset == 'own' else cell.dataset}, batch {cell.batch_size}, {count(cell.ranks, 'rank')}"
    )
    return subject + (f", on {result.typical.hardware}" if with_hardware else "")


def recommendation(group: RankingGroup, label: Callable[[CellResult], str], tuned: bool) -> str:
    def named(result: CellResult) -> str:
        return f"{label(result)} with {count(result.cell.num_workers, 'worker')}"

    winner = group.winner
    if not winner:
        floor = " and the floor on the shuffle score (--min-shuffle-score)" if tuned else ""
        return f"Nothing can be recommended: no loader passed the audit{floor} with a new order in each epoch."
    text = f"Use {named(winner)}: {winner.rate:,.0f} samples/s"
    if (busy := winner.figures["accelerator_util_pct"]) is not None:
        enough = "meets" if busy >= 100 - FED_STALL_PCT else "is below"
        text += f", with the device busy {int(busy)}% of the time, which {enough} MLPerf Storage's 90%"
    rivals = [result for result in group.cells if result.place and result is not winner]
    tied = [result for result in rivals if result.place == winner.place]
    if tuned:
        text += f". Of {count(len(group.cells), 'finalist')}, it is the cheapest within 3% of the fastest"
        text += f" over {count(len(winner.rates), 'fresh repeat')}"
    elif tied:
        names = ", ".join(map(named, tied[:3])) + (f" and {len(tied) - 3} more" if len(tied) > 3 else "")
        text += f". The repeats cannot tell it from {names}, and it is the cheapest of them in CPU and memory"
    elif rivals:
        text += f". That is {winner.rate / rivals[0].rate:.2f}x the next, {named(rivals[0])}"
        text += ", from a single repeat, which cannot show how sure that is" if len(winner.rates) < 2 else ""
    if group.best_other:
        text += f". The best other loader is {named(group.best_other)}: {group.best_other.rate:,.0f} samples/s"
    if winner.verdict == "unchecked":
        text += ". Its batches have no ids, so its delivery is unchecked"
    return f"{text}."
