"""Readers that deliver the same samples, as far as that shows where nothing tells one sample from another."""

from collections.abc import Callable
from itertools import combinations

import numpy as np

from feedbench.actors.contracts.fingerprint import PASSAGE
from feedbench.actors.contracts.record import RankEpoch
from feedbench.analysis.audit.fields import distinct, fingerprints_of
from feedbench.analysis.audit.identity import by_worker, is_whole
from feedbench.analysis.audit.overlap import Alike

_LEAST_SAMPLES, _MOST_SAMPLES, _MOST_COMPARED = 16, 100_000, 16


def _in_step(a: np.ndarray, b: np.ndarray) -> bool:
    """The same values in the same order, unless they are so regular, as sorted labels are, that this says nothing."""
    length = min(len(a), len(b))
    if length < _LEAST_SAMPLES or not np.array_equal(a := a[:length], b[:length]):
        return False
    values, steps = distinct(a), distinct(a[:-1] * np.uint64(0x9E3779B97F4A7C15) + a[1:])
    is_counting = len(np.unique(np.diff(a))) <= 3
    return not is_counting and (values > 0.9 * length or (length >= 2 * _LEAST_SAMPLES and steps > 2 * values + 2))


def _share_passages(a: np.ndarray, b: np.ndarray) -> bool:
    """Far more often than the two halves of one reader do, which is what common phrases come to."""
    a, b = a[:_MOST_SAMPLES], b[:_MOST_SAMPLES]
    if min(len(a), len(b)) < 2 * _LEAST_SAMPLES:
        return False
    between, within = np.isin(a, b).mean(), np.isin(a[0::2], a[1::2]).mean()
    return bool(between >= 0.35 and between >= 6 * within)


def _first_pair(
    columns: dict[int, np.ndarray], are_alike: Callable[[np.ndarray, np.ndarray], bool]
) -> tuple[int, int] | None:
    pairs = combinations(list(columns)[:_MOST_COMPARED], 2)
    return next(((a, b) for a, b in pairs if are_alike(columns[a], columns[b])), None)


def alike_in_a_field(epoch: list[RankEpoch]) -> Alike:
    tables = fingerprints_of(epoch)
    for name in tables[0]:
        is_passage = name.endswith(PASSAGE)
        if is_passage and not is_whole(epoch):
            continue
        test = _share_passages if is_passage else _in_step
        ranks = _first_pair(dict(enumerate(table[name] for table in tables)), test)
        workers = _first_pair(by_worker(epoch[0], tables[0][name]), test)
        if ranks or workers:
            field = f" in the field {name.removesuffix(PASSAGE)!r}" if name.removesuffix(PASSAGE) else ""
            seen_in = f"passages of tokens{field}" if is_passage else f"values{field}, in the same order"
            return Alike(ranks, workers and (0, *workers), seen_in)
    return Alike()
