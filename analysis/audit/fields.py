"""Which fields of the samples' fingerprints tell one sample from another."""

from collections.abc import Iterable, Sequence

import numpy as np

from feedbench.actors.contracts.fingerprint import PASSAGE
from feedbench.actors.contracts.observed import Delivered, Fingerprints

EPOCHS_COMPARED = 3
_RECURRING = 0.98


def fingerprints_of(passes: Sequence[Delivered]) -> list[Fingerprints]:
    """The fields that all have: from before collating if possible, since padding and mixing depend on the batch."""
    busy = [each for each in passes if each.samples]
    use_fetched = all(each.fetched for each in busy)
    tables = [each.fetched if use_fetched else each.contents for each in passes]
    filled = [table for table, each in zip(tables, passes, strict=True) if each.samples]
    names = [name for name in (filled[0] if filled else ()) if all(name in table for table in filled)]
    return [{name: table.get(name, np.empty(0, np.uint64)) for name in names} for table in tables]


def are_whole(passes: Sequence[Delivered], tables: list[Fingerprints]) -> bool:
    pairs = zip(passes, tables, strict=True)
    return all(table and all(len(column) == each.samples for column in table.values()) for each, table in pairs)


def plain_names(table: Fingerprints) -> list[str]:
    return [name for name in table if not name.endswith(PASSAGE)]


def combined(table: Fingerprints, names: Iterable[str]) -> np.ndarray:
    mixed: np.ndarray = np.zeros((), np.uint64)
    for name in names:
        mixed = (mixed ^ table[name]) * np.uint64(0x9E3779B97F4A7C15)
        mixed ^= mixed >> np.uint64(29)
    return np.asarray(mixed)


def distinct(*arrays: np.ndarray) -> int:
    return len(np.unique(np.concatenate(arrays))) if arrays else 0


def variety(column: np.ndarray) -> float:
    return distinct(column) / len(column) if len(column) else 1


def stable_names(epochs: list[list[Fingerprints]], samples: int | None) -> list[str]:
    """Those whose values come again in later epochs. `samples` bounds their number, where an epoch was whole."""

    def is_stable(name: str) -> bool:
        first, *later = (np.concatenate([table[name] for table in epoch]) for epoch in epochs[:EPOCHS_COMPARED])
        recurring = np.isin(np.concatenate(later), first)
        enough = _RECURRING if samples else 0.9
        return bool(len(recurring) and (recurring.mean() >= enough or distinct(first, *later) <= (samples or 0)))

    return list(filter(is_stable, plain_names(epochs[0][0]))) if len(epochs) > 1 else []


def identifying_names(stable: list[str], readers: list[Fingerprints]) -> list[str]:
    """A label, or the number of the worker, would only blur it. `readers` has each worker's samples of one epoch."""
    has_all = len(stable) == len(plain_names(readers[0]))
    least = 0.2 if has_all else 0.9  # what is left beside a random field may be a label of many classes

    def tells_apart(names: list[str]) -> bool:
        columns = [combined(table, names) for table in readers]
        seen = sum(map(distinct, columns))
        return seen >= least * sum(map(len, columns)) and distinct(*columns) > 1

    telling = [name for name in stable if tells_apart([name])]
    return telling or (stable if stable and tells_apart(stable) else [])
