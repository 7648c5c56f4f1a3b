"""A number for each field of each sample, which is the same where the contents are."""

import dataclasses
import pickle
import time
from array import array
from collections.abc import Iterable, Iterator, Mapping
from itertools import islice, repeat
from numbers import Integral
from typing import Any

import numpy as np
import torch

from feedbench.actors.contracts.fingerprint import PASSAGE, Columns, digest, fingerprint_of
from feedbench.actors.probe.batches import is_list_of_samples

_MOST_FIELDS, _MOST_IN_A_TUPLE = 12, 8
_PASSAGE_TOKENS, _LEAST_TOKENS = 8, 16
_SPARING_BYTES, _SPARING_RUNS = 64 << 10, 5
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


def _fingerprint(value: Any, sparing: bool) -> int:
    if isinstance(value, np.ndarray | np.generic) and value.dtype.kind != "O":
        if value.ndim or value.dtype.kind not in "iuU":
            in_stored_order = value.ravel("K")
            if sparing and value.nbytes > _SPARING_BYTES:
                step = value.size // _SPARING_RUNS
                rest = in_stored_order[step // 2 + step // 97 :]
                return digest(b"".join([rest[at : at + 128].tobytes() for at in range(0, len(rest), step)]))
            return digest(in_stored_order.view(np.uint8).data)
        value = value.item()
    if isinstance(value, str | Integral):
        return fingerprint_of(value if isinstance(value, str) else int(value))
    if isinstance(value, bytes | bytearray | memoryview):
        return digest(value)
    if isinstance(value, torch.Tensor):
        return _fingerprint(_as_array(value), sparing)
    if isinstance(value, list) and value and type(value[0]) in (int, float) and type(value[-1]) in (int, float):
        return digest(repr(value).encode())
    if isinstance(value, Mapping | list | tuple | np.ndarray):
        items = value.values() if isinstance(value, Mapping) else value
        return digest(array("Q", (_fingerprint(item, sparing) for item in items)))
    if value is None or isinstance(value, float):
        return fingerprint_of(repr(value))
    if sparing:  # to read an object of any other kind is to run its code
        return 0
    try:
        return digest(value.tobytes() if hasattr(value, "tobytes") else pickle.dumps(value))
    except Exception:  # what cannot be read tells no samples apart
        return 0


def _passage(tokens: np.ndarray) -> int:
    """The least hash of any run of tokens. Two rows that are cut differently from one text often share it."""
    return int(np.correlate(tokens.astype(np.int64), _WEIGHTS).min()) % (1 << 64)


def _is_tokens(value: Any) -> bool:
    is_row = isinstance(value, np.ndarray) and value.ndim == 1 and len(value) >= _LEAST_TOKENS
    return is_row and value.dtype.kind in "iu" and value.itemsize > 1


def _of_rows(name: str, rows: list[Any], with_passages: bool, sparing: bool) -> Iterator[tuple[str, np.ndarray]]:
    yield name, np.fromiter(map(_fingerprint, rows, repeat(sparing)), np.uint64, len(rows))
    if with_passages:
        rows = [np.array(row) if type(row) is list and row and type(row[0]) is int else row for row in rows]
        if rows and all(map(_is_tokens, rows)):
            yield name + PASSAGE, np.fromiter(map(_passage, rows), np.uint64, len(rows))


def of_samples(samples: list[Any], with_passages: bool = False, sparing: bool = False) -> Columns:
    """`sparing` takes only a few runs of the numbers of a large array."""
    columns: dict[str, list[Any]] = {}
    for number, sample in enumerate(samples):
        for name, value in islice(_fields(sample), _MOST_FIELDS):
            if name not in columns:
                columns[name] = [None] * len(samples)
            columns[name][number] = _as_array(value)
    return dict(each for name, rows in columns.items() for each in _of_rows(name, rows, with_passages, sparing))


def of_batch(
    batch: Any, size: int, with_passages: bool = False, sparing: bool = False, only_numbers: bool = False
) -> Columns:
    """Of the fields that have a row for each sample, or only of those that have a whole number, as labels do."""
    if is_list_of_samples(batch) and len(batch) == size and not only_numbers:
        return of_samples(list(batch), with_passages, sparing)
    found: Columns = {}
    for name, value in islice(_fields(batch, rows=size), _MOST_FIELDS):
        rows = _as_array(value)
        if isinstance(rows, np.ndarray) and rows.shape == (size,) and rows.dtype.kind in "iu":
            found[name] = rows.astype(np.uint64)
        elif only_numbers:
            continue
        elif isinstance(rows, list | tuple | np.ndarray) and getattr(rows, "shape", None) != () and len(rows) == size:
            found.update(_of_rows(name, list(map(_as_array, rows)), with_passages, sparing))
    return found or (of_samples([batch], with_passages, sparing) if size == 1 and not only_numbers else {})


class Budget:
    """A share of the time, and a little in advance."""

    def __init__(self, share: float, advance_seconds: float) -> None:
        self.share, self._advance, self._began, self._spent = share, advance_seconds, time.perf_counter(), 0.0

    def lasts_after(self, began: float) -> bool:
        """Spends the time since then."""
        self._spent += (now := time.perf_counter()) - began
        return self._spent <= self._advance + self.share * (now - self._began)


class FingerprintLog:
    """A field that some batches lack is 0 in those."""

    def __init__(self) -> None:
        self._columns: dict[str, array[int]] = {}
        self._samples = 0

    def add(self, fingerprints: Columns, size: int) -> None:
        for name in fingerprints:
            if name not in self._columns and len(self._columns) < 2 * _MOST_FIELDS:
                self._columns[name] = array("Q", bytes(8 * self._samples))
        for name, column in self._columns.items():
            column.frombytes(fingerprints[name].tobytes() if name in fingerprints else bytes(8 * size))
        self._samples += size

    def columns(self) -> Columns:
        return {name: np.array(column, np.uint64) for name, column in self._columns.items()}
