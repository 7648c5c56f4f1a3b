"""Rows of Arrow record batches in memory, read by their addresses, so that one NumPy call gathers a whole batch."""

from collections.abc import Callable
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.lib.stride_tricks import as_strided

from feedbench.actors.contracts.errors import UsageError
from feedbench.actors.loaders.arrow_loader.files import REMEDY

_MOST_PADDING_BYTES = 63  # that Arrow writes after a column's last value

# For each column and row: the number itself, the address of a list of numbers, or where text or bytes begin and end.
Located = dict[str, np.ndarray]


class Memory:
    """The address range that holds all these buffers, as one array.

    The gaps between them are not readable: index it with valid addresses only, and never copy or print it.
    """

    def __init__(self, buffers: list[pa.Buffer]) -> None:
        lowest = min(buffers, key=lambda buffer: buffer.address)
        self.base: int = lowest.address
        self._size = max(buffer.address + buffer.size for buffer in buffers) - self.base
        self._buffers, self._first = buffers, np.frombuffer(lowest, np.uint8)
        self.bytes = as_strided(self._first, (self._size,), (1,), writeable=False).data

    def items(self, width: int) -> np.ndarray:
        """Item n is the `width` bytes that begin n bytes from the base."""
        first = np.ndarray(1, f"V{width}", self._first) if width <= len(self._first) else np.empty(0)
        return as_strided(first, (self._size - width + 1,), (1,))


class Column:
    def __init__(self, field: pa.Field, memory: Memory, folder: str, lends_bytes: bool) -> None:
        """With `lends_bytes`, binary values are views that hold only until the next batch is asked for."""
        kind, self._memory, self._folder = field.type, memory, folder
        self.varies = pa.types.is_string(kind) or pa.types.is_binary(kind)
        self._is_list = pa.types.is_fixed_size_list(kind)
        number = kind.value_type if self._is_list else kind
        if not (self.varies or pa.types.is_integer(number) or pa.types.is_floating(number)):
            raise UsageError(f"the column {field.name!r} is of type {kind}, which ArrowLoader does not read.")
        self._type = np.dtype(np.int32 if self.varies else _numpy_type(number))
        self._stride = self._type.itemsize * (kind.list_size if self._is_list else 1)
        self._items = memory.items(2 * self._stride if self.varies else self._stride)
        self.read: Callable[[np.ndarray], Any] = np.ndarray.copy
        if self._is_list:
            self._type, self.read = np.dtype((self._type, (kind.list_size,))), self._lists
        elif self.varies:
            self.read = self._texts if pa.types.is_string(kind) else self._views if lends_bytes else self._bytes

    def addresses(self, column: pa.Array) -> tuple[int, int]:
        """In one record batch: of the values or their offsets, and of the values."""
        *_, before, values = column.buffers()
        address = values.address - self._memory.base if values else 0
        return (before.address - self._memory.base if self.varies else address), address

    def locate(self, addresses: np.ndarray, batches: np.ndarray, within: np.ndarray) -> np.ndarray:
        places = addresses[:, 0].take(batches) + within * self._stride
        if self._is_list:
            return places
        found = self._items[places].view(self._type)
        return found.reshape(-1, 2) + addresses[:, 1].take(batches)[:, None] if self.varies else found

    def _lists(self, places: np.ndarray) -> np.ndarray:
        return self._items[places].view(self._type)

    def _views(self, spans: np.ndarray) -> list[memoryview]:
        content = self._memory.bytes
        return [content[start:stop] for start, stop in spans.tolist()]

    def _bytes(self, spans: np.ndarray) -> list[bytes]:
        return list(map(bytes, self._views(spans)))

    def _texts(self, spans: np.ndarray) -> list[str]:
        try:
            return [str(view, "utf-8") for view in self._views(spans)]
        except UnicodeDecodeError as error:
            raise UsageError(f"a shard in {self._folder} holds text that is not UTF-8. {REMEDY}") from error


def _numpy_type(number: pa.DataType) -> str:
    """Arrow's own answer imports pandas."""
    kind = "f" if pa.types.is_floating(number) else "i" if pa.types.is_signed_integer(number) else "u"
    return f"{kind}{number.byte_width}"


def has_sound_offsets(column: pa.Array) -> bool:
    """All of a record batch's: one pair alone looks sound in a stretch of zeros."""
    _, ends, values = column.buffers()
    offsets = np.frombuffer(ends, np.int32, len(column) + 1)
    unused = (values.size if values else 0) - int(offsets[-1])
    return not offsets[0] and 0 <= unused <= _MOST_PADDING_BYTES and not (offsets[1:] < offsets[:-1]).any()
