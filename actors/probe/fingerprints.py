"""A number for each field of each sample, which is the same where the contents are."""

import dataclasses
import pickle
from array import array
from collections.abc import Iterable, Iterator, Mapping
from itertools import islice
from numbers import Integral
from typing import Any

import numpy as np
import torch
from xxhash import xxh3_64_intdigest

from feedbench.actors.contracts.observed import PASSAGE, Fingerprints, fingerprint_of
from feedbench.actors.probe.batches import is_list_of_samples

_MOST_FIELDS, _MOST_IN_A_TUPLE = 12, 8
_PASSAGE_TOKENS, _LEAST_TOKENS = 8, 16
_WEIGHTS = np.random.default_rng(0).integers(1 << 62, size=_PASSAGE_TOKENS) | 1


def _fields(value: Any, path: str = "", depth: int = 2, rows: int | None = None) -> Iterator[tuple[str, Any]]:
    """In a batch of so many `rows`, an inner list of another length is one of fields."""
    parts: Iterable[tuple[Any, Any]]
    if depth and isinstance(value, Mapping):
        parts = value.items()
    elif depth and dataclasses.is_dataclass(value) and hasattr(value, "__dict__"):
        parts = vars(value).items()
    elif (
        depth
        and isinstance(value, tuple | list)
        and len(value) <= _MOST_IN_A_TUPLE
        and (not path or rows not in (None, len(value)))
    ):
        parts = zip(getattr(value, "_fields", range(len(value))), value, strict=True)
    else:
        yield path, value
        return
    for name, part in parts:
        yield from _fields(part, f"{path}.{name}" if path else str(name), depth - 1, rows)


def _as_array(value: Any) -> Any:
    if not isinstance(value, torch.Tensor):
        return value
    value = value.detach().cpu()
    if value.is_nested:
        return [_as_array(row) for row in value.unbind()]
    value = value if value.layout is torch.strided else value.to_dense()
    return (value.float() if value.dtype is torch.bfloat16 else value).numpy()


def _fingerprint(value: Any) -> int:
    if isinstance(value, np.ndarray | np.generic) and value.dtype.kind != "O":
        if value.ndim or value.dtype.kind not in "iuU":
            in_stored_order = value.ravel("K").view(np.uint8)
            return xxh3_64_intdigest(in_stored_order.data)
        value = value.item()
    if isinstance(value, str | Integral):
        return fingerprint_of(value if isinstance(value, str) else int(value))
    if isinstance(value, bytes | bytearray | memoryview):
        return xxh3_64_intdigest(value)
    if isinstance(value, torch.Tensor):
        return _fingerprint(_as_array(value))
    if isinstance(value, list) and value and type(value[0]) in (int, float) and type(value[-1]) in (int, float):
        return xxh3_64_intdigest(repr(value).encode())
    if isinstance(value, Mapping | list | tuple | np.ndarray):
        items = value.values() if isinstance(value, Mapping) else value
        return xxh3_64_intdigest(array("Q", map(_fingerprint, items)))
    if value is None or isinstance(value, float):
        return fingerprint_of(repr(value))
    try:
        return xxh3_64_intdigest(value.tobytes() if hasattr(value, "tobytes") else pickle.dumps(value))
    except Exception:  # what cannot be read tells no samples apart
        return 0


def _passage(tokens: np.ndarray) -> int:
    """The least hash of any run of tokens. Two rows that are cut differently from one text often share it."""
    return int(np.correlate(tokens.astype(np.int64), _WEIGHTS).min()) % (1 << 64)


def _is_tokens(value: Any) -> bool:
    is_row = isinstance(value, np.ndarray) and value.ndim == 1 and len(value) >= _LEAST_TOKENS
    return is_row and value.dtype.kind in "iu" and value.itemsize > 1


def _of_rows(name: str, rows: list[Any], with_passages: bool) -> Iterator[tuple[str, np.ndarray]]:
    yield name, np.fromiter(map(_fingerprint, rows), np.uint64, len(rows))
    if with_passages:
        rows = [np.array(row) if type(row) is list and row and type(row[0]) is int else row for row in rows]
        if rows and all(map(_is_tokens, rows)):
            yield name + PASSAGE, np.fromiter(map(_passage, rows), np.uint64, len(rows))


def of_samples(samples: list[Any], with_passages: bool = False) -> Fingerprints:
    columns: dict[str, list[Any]] = {}
    for number, sample in enumerate(samples):
        for name, value in islice(_fields(sample), _MOST_FIELDS):
            if name not in columns:
                columns[name] = [None] * len(samples)
            columns[name][number] = _as_array(value)
    return dict(each for name, rows in columns.items() for each in _of_rows(name, rows, with_passages))


def of_batch(batch: Any, size: int, with_passages: bool = False) -> Fingerprints:
    """Of the fields that have a row for each sample."""
    if is_list_of_samples(batch) and len(batch) == size:
        return of_samples(list(batch), with_passages)
    found: Fingerprints = {}
    for name, value in islice(_fields(batch, rows=size), _MOST_FIELDS):
        rows = _as_array(value)
        if isinstance(rows, np.ndarray) and rows.shape == (size,) and rows.dtype.kind in "iu":
            found[name] = rows.astype(np.uint64)
        elif isinstance(rows, list | tuple | np.ndarray) and getattr(rows, "shape", None) != () and len(rows) == size:
            found.update(_of_rows(name, list(map(_as_array, rows)), with_passages))
    return found or (of_samples([batch], with_passages) if size == 1 else {})


class FingerprintLog:
    """A field that some batches lack is 0 in those."""

    def __init__(self) -> None:
        self._columns: dict[str, array[int]] = {}
        self._samples = 0

    def add(self, fingerprints: Fingerprints, size: int) -> None:
        for name in fingerprints:
            if name not in self._columns and len(self._columns) < 2 * _MOST_FIELDS:
                self._columns[name] = array("Q", bytes(8 * self._samples))
        for name, column in self._columns.items():
            column.frombytes(fingerprints[name].tobytes() if name in fingerprints else bytes(8 * size))
        self._samples += size

    def columns(self) -> Fingerprints:
        return {name: np.array(column, np.uint64) for name, column in self._columns.items()}
