"""What the writers share."""

import os
from abc import ABC, abstractmethod
from itertools import pairwise
from pathlib import Path
from typing import IO, Any

import numpy as np
import pyarrow as pa
import zstandard

from feedbench.actors.contracts.names import INDEX_FILE
from feedbench.actors.prepare.arrays import to_numbers

_MOST_BUFFERS = 1024  # that one writev() takes


class Writer(ABC):
    """Writes one shard."""

    index_name = INDEX_FILE
    joined_as: str | None = None  # the one file that the shards' files become, end to end

    def __init__(self, folder: Path, shard: int, samples: int, shards: int = 1, compresses: bool = False) -> None:
        self.folder, self.shard, self.samples, self.shards = folder, shard, samples, shards
        self.compresses = compresses
        self.files: list[Path] = []
        self.begin()

    def begin(self) -> None:  # noqa: B027 - most have nothing to do before their first batch
        pass

    def new_file(self, name: str) -> Path:
        """Where to write one of the shard's files."""
        self.files.append(self.folder / name)
        return self.files[-1]

    def compress_last_file(self, name: str) -> Path:
        """Replaces it with one zstd frame that states its size, as the formats' readers need."""
        plain = self.files.pop()
        with plain.open("rb") as source, self.new_file(name).open("wb") as target:
            zstandard.ZstdCompressor().copy_stream(source, target, size=plain.stat().st_size)
        plain.unlink()
        return self.files[-1]

    @abstractmethod
    def write(self, batch: pa.RecordBatch) -> None: ...

    @abstractmethod
    def close(self) -> Any:
        """Finish the shard, and return what `index` needs to know of it."""

    @staticmethod
    def index(shards: list[Any]) -> dict[str, Any] | None:
        """The content of the format's index.json, if it has one."""
        return None


def raw_values(column: pa.Array) -> tuple[list[memoryview], np.ndarray]:
    """Each value's stored bytes, not copied, and their sizes."""
    if pa.types.is_string(column.type) or pa.types.is_binary(column.type):
        _, offsets, data = column.buffers()
        bounds = np.frombuffer(offsets, np.int32, len(column) + 1, 4 * column.offset).astype(np.int64)
        content = memoryview(data or b"")
    else:
        values = to_numbers(column)
        bounds = np.arange(len(column) + 1) * (values.nbytes // len(column))
        content = values.data.cast("B")
    return [content[start:stop] for start, stop in pairwise(bounds.tolist())], np.diff(bounds)


def rows_of(matrix: np.ndarray) -> list[bytes]:
    """Each row of a matrix as bytes."""
    matrix = np.ascontiguousarray(matrix)
    return matrix.view(f"V{matrix[0].nbytes}").ravel().tolist()


def write_interleaved(file: IO[bytes], columns: list[list[Any]]) -> None:
    """Write the first item of every column, then the second of every column, and so on, without joining them first."""
    items: list[Any] = [None] * sum(map(len, columns))
    for position, column in enumerate(columns):
        items[position :: len(columns)] = column
    for start in range(0, len(items), _MOST_BUFFERS):
        some = items[start : start + _MOST_BUFFERS]
        written, size = os.writev(file.fileno(), some), sum(map(len, some))
        while written < size:  # a disk that is filling up; the next write says so
            written += file.write(b"".join(some)[written:])
