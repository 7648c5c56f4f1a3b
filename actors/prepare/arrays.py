"""Between Arrow's arrays and NumPy's. Arrow's own conversions import pandas, which takes a worker half a second."""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa


def from_numbers(values: np.ndarray) -> pa.Array:
    return pa.Array.from_buffers(pa.from_numpy_dtype(values.dtype), len(values), [None, pa.py_buffer(values)])


def from_bytes(values: Sequence[bytes], kind: pa.DataType) -> pa.Array:
    offsets = np.cumsum([0, *map(len, values)], dtype=np.int32)
    content = pa.allocate_buffer(offsets[-1])  # Arrow's pool keeps its pages, where join() would fault in new ones
    pa.FixedSizeBufferWriter(content).writelines(values)
    return pa.Array.from_buffers(kind, len(values), [None, pa.py_buffer(offsets), content])


def to_numbers(column: pa.Array) -> np.ndarray:
    """All the integers of a column of integers, or of lists of them, not copied."""
    if pa.types.is_fixed_size_list(column.type):
        size = column.type.list_size
        column = column.values.slice(column.offset * size, len(column) * size)
    kind = np.dtype(str(column.type))
    return np.frombuffer(column.buffers()[1], kind, len(column), column.offset * kind.itemsize)
