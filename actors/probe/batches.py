"""Finding a batch's size and ids, whatever its shape, at a cost of a few microseconds."""

import math
from array import array
from collections.abc import Mapping, Sequence
from itertools import islice
from numbers import Integral
from typing import Any

import numpy as np
import torch


def _is_sequence(value: Any) -> bool:
    return isinstance(value, Sequence) and not isinstance(value, str | bytes)


def _is_scalar(value: Any) -> bool:
    return isinstance(value, Integral | float | str | bytes) or getattr(value, "shape", None) == ()


def is_list_of_samples(batch: Any) -> bool:
    if not _is_sequence(batch):
        return False
    return all(map(_is_scalar, batch)) or all(isinstance(item, Mapping) for item in batch)


def bytes_in(value: Any, depth: int = 4) -> int:
    """Of the arrays in a batch, or in a list of samples."""
    if isinstance(value, np.ndarray | torch.Tensor):
        return math.prod([value.size if isinstance(value, np.ndarray) else value.numel(), value.itemsize])
    parts: Any = value.values() if isinstance(value, Mapping) else value if isinstance(value, list | tuple) else ()
    if not depth or (isinstance(next(iter(parts), None), Integral) and isinstance(value, list)):
        return 0
    return sum(bytes_in(part, depth - 1) for part in parts)


def is_on_a_device(value: Any, depth: int = 4) -> bool:
    """To read such a batch is to wait for the device."""
    if isinstance(value, torch.Tensor):
        return value.device.type != "cpu"
    parts: Any = value if isinstance(value, list | tuple) else getattr(value, "__dict__", {}).values()
    parts = value.values() if isinstance(value, Mapping) else parts
    return bool(depth) and any(is_on_a_device(part, depth - 1) for part in islice(parts, 32))


def size_of(batch: Any) -> int:
    """The samples in a batch that has no ids: the length of its first field that has one."""
    if type(batch) in (list, tuple, dict):  # the usual, without the slow tests below
        first = next(iter(batch.values() if type(batch) is dict else batch), None)
        if type(first) is torch.Tensor and first.ndim:
            return first.size(0)
    if hasattr(batch, "shape"):
        return batch.shape[0] if batch.shape else 1
    if isinstance(batch, Mapping):
        fields = list(batch.values())
    elif not _is_sequence(batch):
        return len(batch) if hasattr(batch, "__len__") and not _is_scalar(batch) else 1
    elif is_list_of_samples(batch):
        return len(batch)
    else:
        fields = list(batch)
    sized = [field for field in fields if field is not None and not _is_scalar(field)]
    arrays = [field for field in sized if hasattr(field, "shape")]
    return size_of((arrays or sized)[0]) if sized else 1


class IdLog:
    """The ids of an epoch. They are copied: keeping a worker's tensor would keep a file open."""

    def __init__(self, key: str) -> None:
        self._key = key
        self._position = int(key) if key.lstrip("-").isdigit() else None
        self._numbers, self._strings = array("q"), list[bytes]()
        self.complete = True
        self.sizes: list[int] = []

    def add(self, batch: Any) -> int:
        """Note a batch, and return its size."""
        if not self.complete:
            self.sizes.append(size := size_of(batch))
            return size
        ids = batch.get(self._key) if type(batch) is dict else self._find(batch)
        if type(ids) is torch.Tensor and (values := ids.tolist()) and type(values) is list and type(values[0]) is int:
            self._numbers.fromlist(values)
            size = len(values)
        elif ids is not None:
            size = self._add_any(ids)
        else:
            if self._key != "id":
                has = f"the keys {', '.join(map(repr, batch))}" if isinstance(batch, Mapping) else "no such field"
                raise LookupError(f"--id-key is {self._key!r}, and the batch has {has}. In a tuple, give a position")
            self.complete = False
            size = size_of(batch)
        self.sizes.append(size)
        return size

    def _find(self, batch: Any) -> Any:
        if isinstance(batch, Mapping):
            return batch.get(self._key)
        if isinstance(batch, torch.Tensor):
            return batch if batch.ndim == 1 and not (batch.is_floating_point() or batch.dtype is torch.bool) else None
        if isinstance(batch, np.ndarray):
            return batch if batch.ndim == 1 and batch.dtype.kind in "iu" else None
        if self._key in getattr(batch, "_fields", ()) or not _is_sequence(batch):
            return getattr(batch, self._key, None)
        if self._position is not None:
            return batch[self._position] if -len(batch) <= self._position < len(batch) else None
        if not len(batch) or type(batch[0]) is int or isinstance(batch[0], np.integer):
            return batch
        if all(isinstance(item, Mapping) and self._key in item for item in batch):
            return [item[self._key] for item in batch]
        return None

    def _add_any(self, ids: Any) -> int:
        values = ids.reshape(-1).tolist() if hasattr(ids, "reshape") else [ids] if _is_scalar(ids) else list(ids)
        if getattr(ids, "ndim", 0) > 1 and len(values) != len(ids):
            raise TypeError(f"the ids have the shape {tuple(ids.shape)}, where each sample needs one. Check --id-key")
        if values and isinstance(values[0], str | bytes):
            self._strings += [value if isinstance(value, bytes) else value.encode(errors="replace") for value in values]
            return len(values)
        try:
            self._numbers.fromlist(values)
        except OverflowError:  # hashes of 64 bits or more
            self._strings += [b"%d" % value for value in values]
        except TypeError:
            raise TypeError(f"ids must be integers or strings, and {values[0]!r} is neither. Check --id-key") from None
        return len(values)

    def ids(self) -> np.ndarray | None:
        """None unless every batch had ids."""
        if not self.complete:
            return None
        numbers = np.frombuffer(self._numbers, np.int64)
        if self._strings:
            return np.array([*numbers.astype(np.bytes_), *self._strings], np.bytes_)
        return narrowed(numbers)


def narrowed(numbers: np.ndarray) -> np.ndarray:
    fits = not len(numbers) or 0 <= numbers.min() <= numbers.max() < 1 << 31
    return numbers.astype(np.int32 if fits else np.int64)


def largest_array(batch: Any) -> Any:
    """None if the batch holds no array."""
    if hasattr(batch, "shape") and hasattr(batch, "dtype"):
        return batch
    parts = (
        list(batch.values()) if isinstance(batch, Mapping) else batch[:16] if isinstance(batch, list | tuple) else ()
    )
    arrays = [array for part in parts if (array := largest_array(part)) is not None]
    return max(arrays, key=lambda array: math.prod(array.shape), default=None)
