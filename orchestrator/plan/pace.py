"""How long a job's windows are, and how long it will take."""

import math
from dataclasses import dataclass

from feedbench.actors.contracts.job import Job
from feedbench.actors.contracts.trial import Cell
from feedbench.analysis.stats.race import LEAST_REPEATS
from feedbench.analysis.stats.search import most_looks
from feedbench.analysis.text import duration

_START_SECONDS = 15  # Ray, its workers, and the libraries' imports
_SHORTEST, _USUAL, _LONGEST = 1.5, 4, 60
_ROUNDS_IN_A_BUDGET, _WINDOWS_IN_A_BUDGET = 8, 150
_GUESSED_RATE = 1000  # samples a second on each rank


@dataclass(frozen=True)
class Pace:
    window_seconds: float | None
    first_round_seconds: float
    least_seconds: float
    most_seconds: float | None  # None where the job's epochs take as long as they take
    in_words: str


def pace(job: Job, cells: list[Cell], samples: dict[str, int], at_once: int, is_search: bool) -> Pace:
    """`samples` is by data set, where it is known."""
    tried = most_looks(len(cells)) if is_search else len(cells)
    turns, window = math.ceil(tried / at_once), None
    if job.epochs:
        trial_seconds = 1 + sum(_epoch_seconds(job, cell, samples) for cell in cells) * job.epochs / len(cells)
    else:
        longest = min(max(job.time_budget / _WINDOWS_IN_A_BUDGET, _USUAL), _LONGEST)
        window = round(min(max(job.time_budget / (_ROUNDS_IN_A_BUDGET * turns), _SHORTEST), longest), 1)
        trial_seconds = 1 + 1.3 * window
    needed = math.ceil(len({cell.loader for cell in cells}) / at_once) if is_search else turns
    first_round = _START_SECONDS + needed * trial_seconds
    if job.repeats:
        trials = turns + math.ceil(4 / at_once) * job.repeats if is_search else turns * job.repeats
        least = _START_SECONDS + trials * trial_seconds
        most, words = (least if window else None), f"It will take about {duration(least)}"
    else:
        most = max(job.time_budget, first_round)
        least = min(_START_SECONDS + (turns + 2 * (LEAST_REPEATS - 1)) * trial_seconds, most)
        words = f"It ends when the answer is clear: perhaps in {duration(least)}, and in {duration(most)} at most"
        if first_round > job.time_budget:
            words = (
                f"One round takes about {duration(first_round)}, more than the --time-budget of "
                f"{duration(job.time_budget)}. It will be run whole"
            )
    if job.epochs:
        words += (
            ", if the loaders keep up" if job.step.kind == "sleep" else f", at {_GUESSED_RATE:,} samples/s on each rank"
        )
    return Pace(window, first_round, least, most, f"{words}.")


def _epoch_seconds(job: Job, cell: Cell, samples: dict[str, int]) -> float:
    batches = min(samples.get(cell.dataset, 0) / (cell.ranks * cell.batch_size), job.max_batches or math.inf)
    return batches * (job.step.sleep_ms / 1000 if job.step.kind == "sleep" else cell.batch_size / _GUESSED_RATE)
