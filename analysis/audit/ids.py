"""What delivered ids mean: each becomes a code, and the data set's samples are the codes 0 to N - 1."""

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

CHUNK = 1 << 22
_NUMBERED = re.compile(rb"(.*?)(\d{1,18})(\D*)", re.DOTALL)


def chunks(array: np.ndarray) -> Iterator[tuple[int, np.ndarray]]:
    """Indexing with a whole array would first widen it to 64 bits."""
    return ((start, array[start : start + CHUNK]) for start in range(0, len(array), CHUNK))


@dataclass(frozen=True)
class Ids:
    codes: Callable[[np.ndarray], np.ndarray]
    name: Callable[[int], Any]  # from a code back to the id
    in_stored_order: bool  # whether codes are places in the data set, as the shuffle score needs
    known: bool  # whether we know which ids the data set has, and not just how many
    span: int  # codes from 0 up to this are taken for samples


def as_labels(arrays: list[np.ndarray]) -> Ids:
    """Where the data set's size is not known, or its samples' contents stand for ids."""
    has_strings = any(array.dtype.kind == "S" for array in arrays)
    distinct = np.unique(np.concatenate([np.unique(a.astype(np.bytes_) if has_strings else a) for a in arrays]))
    is_dense = distinct.dtype.kind == "i" and len(distinct) and int(distinct[-1]) - int(distinct[0]) < 2 * len(distinct)
    return _labels(distinct, bool(is_dense))


def interpret(arrays: list[np.ndarray], samples: int, own_data: bool) -> Ids:
    """Prepared data is numbered from 0. A user's own ids may be anything, so they are taken as labels unless they are
    plainly row numbers: a loader that delivers N distinct ids for N samples is never blamed for what they are."""
    arrays = [array for array in arrays if len(array)]
    if any(array.dtype.kind == "S" for array in arrays):
        return _interpret_strings(arrays, samples, own_data)

    def numbered_from(first: int) -> Ids:
        codes = (lambda ids: ids - first) if first else (lambda ids: ids)
        return Ids(codes, lambda code: code + first, in_stored_order=True, known=not first, span=samples)

    if not own_data or not arrays:
        return numbered_from(0)
    lowest, highest = min(int(array.min()) for array in arrays), max(int(array.max()) for array in arrays)
    if lowest >= 0 and highest < samples:
        return numbered_from(0)
    if highest - lowest < samples:
        return numbered_from(lowest)
    distinct = np.unique(np.concatenate([np.unique(array) for array in arrays]))
    first = int(0 not in distinct and samples in distinct)
    inside = np.count_nonzero((distinct >= first) & (distinct < first + samples))
    near = np.count_nonzero((distinct >= first + samples) & (distinct < 1.25 * samples + 2))
    # Row numbers and a few strays. Rows that were filtered out would let the others reach a little past the end.
    if inside == samples or (inside >= 0.9 * samples and not near):
        return numbered_from(first)
    return _labels(distinct, in_stored_order=highest - lowest < 2 * samples)


def _labels(distinct: np.ndarray, in_stored_order: bool) -> Ids:
    def name(code: int) -> Any:
        value = distinct[code].item()
        return repr(value.decode(errors="replace")) if isinstance(value, bytes) else value

    def codes(ids: np.ndarray) -> np.ndarray:
        return distinct.searchsorted(ids.astype(distinct.dtype, copy=False))

    return Ids(codes, name, in_stored_order, known=False, span=len(distinct))


def _interpret_strings(arrays: list[np.ndarray], samples: int, own_data: bool) -> Ids:
    """Keys such as 0000042 or img_42.jpg are row numbers in disguise."""
    labels = _labels(distinct := np.unique(np.concatenate([a.astype(np.bytes_) for a in arrays])), False)
    first = _NUMBERED.fullmatch(distinct[0])
    if not first:
        return labels
    prefix, suffix = first[1], first[3]
    stop = -len(suffix) or None
    digits = np.array([key[len(prefix) : stop] for key in distinct.tolist()])
    framed = np.char.startswith(distinct, prefix) & np.char.endswith(distinct, suffix)
    if not (framed & np.char.isdigit(digits)).all() or digits.itemsize > 18:
        return labels
    numbers = digits.astype(np.int64)
    if len(np.unique(numbers)) < len(numbers):  # 7 and 007
        return labels
    inner = interpret([numbers], samples, own_data)
    keys = dict(zip(inner.codes(numbers).tolist(), range(len(numbers)), strict=True))
    width = int(np.char.str_len(digits).min())

    def name(code: int) -> Any:
        if code in keys:
            return labels.name(keys[code])
        return repr((prefix + str(inner.name(code)).zfill(width).encode() + suffix).decode(errors="replace"))

    return Ids(
        lambda ids: inner.codes(numbers[labels.codes(ids)]),
        name,
        inner.in_stored_order,
        inner.known,
        inner.span,
    )


class Tally:
    """How often each sample came in one epoch. Memory is four bytes a sample, or less where few were delivered."""

    def __init__(self, by_rank: list[np.ndarray], span: int) -> None:
        self.delivered = sum(map(len, by_rank))
        strangers = [c[(c < 0) | (c >= span)] for codes in by_rank for _, c in chunks(codes)]
        self.strangers = np.concatenate([np.empty(0, np.int64), *strangers])
        self._span, self._present = span, None
        if 16 * self.delivered < span:
            inside = np.concatenate([codes[(codes >= 0) & (codes < span)] for codes in by_rank])
            self._present, self._counts = np.unique(inside, return_counts=True)
        else:
            self._counts = np.zeros(span, np.uint32)
            for codes in by_rank:
                for _, chunk in chunks(codes):
                    inside = chunk[(chunk >= 0) & (chunk < span)] if len(self.strangers) else chunk
                    np.add.at(self._counts, inside, np.uint32(1))
        self.unique = int(np.count_nonzero(self._counts))
        self.duplicates = self.delivered - len(self.strangers) - self.unique
        self.most_copies = int(self._counts.max(initial=0))

    def copies(self, codes: np.ndarray) -> np.ndarray:
        """How often each of these delivered codes came; 0 for strangers."""
        inside = (codes >= 0) & (codes < self._span)
        at = codes[inside] if self._present is None else self._present.searchsorted(codes[inside])
        copies = np.zeros(len(codes), np.uint32)
        copies[inside] = self._counts[at]
        return copies

    def repeated(self, most: int) -> list[int]:
        found = _first(self._counts, lambda counts: counts > 1, most)
        return found if self._present is None else self._present[found].tolist()

    def stretch(self, test: Callable[[np.ndarray], np.ndarray]) -> tuple[int, int] | None:
        """The first and the last code whose count passes the test."""
        if self._present is not None or not (first := _first(self._counts, test, 1)):
            return None
        return first[0], self._span - 1 - _first(self._counts[::-1], test, 1)[0]

    def absent(self, most: int) -> list[int]:
        if self._present is None:
            return _first(self._counts, lambda counts: counts == 0, most)
        return np.setdiff1d(np.arange(min(len(self._present) + most, self._span)), self._present)[:most].tolist()


def _first(counts: np.ndarray, test: Callable[[np.ndarray], np.ndarray], most: int) -> list[int]:
    found: list[int] = []
    for start, chunk in chunks(counts):
        found += (start + np.flatnonzero(test(chunk))[: most - len(found)]).tolist()
        if len(found) == most:
            break
    return found
