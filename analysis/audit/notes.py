"""What feedbench did for a loader, where the verdict depends on it, and what else a reader should know."""

from collections.abc import Iterator

import numpy as np

from feedbench.actors.contracts.fingerprint import GLOBAL_GENERATORS
from feedbench.analysis.audit import fields
from feedbench.analysis.audit.delivery import Delivery
from feedbench.analysis.audit.findings import UNKNOWN, Finding
from feedbench.analysis.audit.order import LEAST_TO_TELL_ORDER
from feedbench.analysis.audit.randomness import draws_that_count

_WORTH_A_NOTE = 0.05
_SEEDED = "feedbench seeded random, NumPy and torch on each rank with --seed + rank"


def _needs_set_epoch(delivery: Delivery) -> bool:
    """Whether a pass that was not told its epoch began as the last one had, which had differed from the one before."""
    rank = delivery.ranks[0]
    if not (rank.help and rank.help.unprompted and rank.help.unprompted.samples >= LEAST_TO_TELL_ORDER):
        return False
    passes = [rank.help.unprompted, *rank.epochs[-2:]]
    tables = fields.fingerprints_of(passes)
    orders: list[list[np.ndarray | None]] = [[each.ids for each in passes], [each.indices for each in passes]]
    orders += [[table[name] for table in tables] for name in tables[0]]
    for unprompted, earlier, last in orders:
        if unprompted is not None and earlier is not None and last is not None:
            size = min(len(unprompted), len(last))
            if np.array_equal(unprompted[:size], last[:size]) and not np.array_equal(earlier[:size], last[:size]):
                return True
    return False


def notes(delivery: Delivery, findings: list[Finding]) -> Iterator[str]:
    if delivery.repeats_are_the_datas and not delivery.hidden_because:
        yield (
            f"{delivery.repeated_share:.1%} of the samples have the contents of another. Nothing in the way that they "
            "come points to the loader, so they are taken for the data's own."
        )
    if delivery.identity.basis == "indices" and (table := delivery.epochs[0][0].fetched):
        # Of the field that varies most, so that labels do not count.
        _, here = np.unique(delivery.identity.keys[0][0], return_index=True)
        if (share := 1 - max(fields.variety(column[here]) for column in table.values())) > _WORTH_A_NOTE:
            yield (
                f"{share:.0%} of rank 0's indices gave the contents of another. That is taken for the data's own doing."
            )
    if not (given := delivery.ranks[0].help):
        return
    if _needs_set_epoch(delivery):
        call = "set_epoch(n)" if given.set_epoch_on == "loader" else f"{given.set_epoch_on}.set_epoch(n)"
        yield (
            f"The order changes only because feedbench called {call} before each epoch: without that call it stayed "
            "the same. Your training loop must call it too."
        )
    if given.needs_fork:
        yield (
            "The workers start only because feedbench forks them: the loader holds a lambda or a local function, which "
            'Python\'s default since 3.14 cannot pickle. Give the DataLoader multiprocessing_context="fork".'
        )
    if not given.seeded or len(delivery.ranks) == 1:
        return
    causes, used = {each.cause for each in findings if each.kind == "duplicates"}, " and ".join(given.used_in_building)
    if "seeds_differ" in causes or (used and UNKNOWN in causes):
        yield (
            f"{_SEEDED}{f', and the loader used the global generator of {used} while it was built' if used else ''}. "
            "If your script seeds all ranks alike before it builds the loader, do the same in the loader's function."
        )
    elif used and delivery.identity.data_differs_by_rank:
        yield (
            f"{_SEEDED}, and the data set that the loader built from {used} differs between the ranks. If it is meant "
            "to be one, seed all ranks alike before building it, in your script and in the loader's function."
        )
    drawn = {draw.generator for _, draw in draws_that_count(delivery)} & set(GLOBAL_GENERATORS)
    if drawn and not any(finding.kind == "same_randomness" for finding in findings):
        yield (
            f"{_SEEDED}, and the samples draw on the global generator of {' and '.join(sorted(drawn))}. Your script "
            "must also give each rank a seed of its own, or their augmentations will be alike."
        )


def needs_one_thread(failure: str) -> str:
    return (
        "The verdict holds only because feedbench limits each rank to one thread. Tried again after torch had used 4, "
        f"the loader {failure}. Your script must run with OMP_NUM_THREADS=1, or keep its workers to one thread."
    )
