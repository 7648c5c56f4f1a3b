"""WebDataset's tar shards. The headers of a whole batch are made at once, where tarfile takes 50 µs for each."""

import io
import tarfile
from typing import Any

import numpy as np
import pyarrow as pa

from feedbench.actors.contracts.modality import FIELDS
from feedbench.actors.prepare.arrays import from_bytes, to_numbers
from feedbench.actors.prepare.formats.base import Writer, raw_values, rows_of, write_interleaved

KEY_DIGITS = 10
_BLOCK = tarfile.BLOCKSIZE
_SIZE, _CHECKSUM = slice(124, 135), slice(148, 154)  # octal fields of a ustar header
_PADDING = [bytes(size) for size in range(_BLOCK)]


def _digits(numbers: np.ndarray, base: int, width: int) -> np.ndarray:
    return (numbers[:, None] // base ** np.arange(width - 1, -1, -1) % base).astype(np.uint8)


def _headers(ids: np.ndarray, ending: str, sizes: np.ndarray) -> list[bytes]:
    """A header for sample 0 with size 0 is all "0" in those fields: digits are added to it, and to its checksum."""
    blank = tarfile.TarInfo(f"{'0' * KEY_DIGITS}.{ending}").tobuf(tarfile.USTAR_FORMAT)
    headers = np.tile(np.frombuffer(blank, np.uint8), (len(ids), 1))
    key, size = _digits(ids, 10, KEY_DIGITS), _digits(sizes, 8, 11)
    headers[:, :KEY_DIGITS] += key
    headers[:, _SIZE] += size
    checksum = int(blank[_CHECKSUM], 8) + key.sum(axis=1, dtype=np.int64) + size.sum(axis=1, dtype=np.int64)
    headers[:, _CHECKSUM] = _digits(checksum, 8, 6) + ord("0")
    return rows_of(headers)


def _npy_header(column: pa.Array) -> bytes:
    first = to_numbers(column.slice(0, 1))
    file = io.BytesIO()
    np.save(file, first)
    return file.getvalue()[: -first.nbytes]


def _as_text(numbers: pa.Array) -> pa.Array:
    return from_bytes([b"%d" % number for number in numbers.to_pylist()], pa.string())


class TarWriter(Writer):
    def begin(self) -> None:
        self._file = self.new_file(f"shard-{self.shard:06d}.tar").open("wb", buffering=0)

    def write(self, batch: pa.RecordBatch) -> None:
        ids = to_numbers(batch["id"])
        columns: list[list[Any]] = []
        for name in batch.schema.names[1:]:
            values, sizes = raw_values(_as_text(batch[name]) if name == "label" else batch[name])
            prefix = _npy_header(batch[name]) if name == "tokens" else b""
            sizes += len(prefix)
            padding = [_PADDING[size] for size in (-sizes % _BLOCK).tolist()]
            columns += _headers(ids, FIELDS[name].tar_member, sizes), [prefix] * len(ids), values, padding
        write_interleaved(self._file, columns)

    def close(self) -> None:
        with self._file:
            write_interleaved(self._file, [[bytes(2 * _BLOCK)]])
        if self.compresses:
            self.compress_last_file(f"shard-{self.shard:06d}.tar.zst")
