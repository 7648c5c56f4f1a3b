"""Rows of memory-mapped Arrow files, fetched by their addresses."""

import mmap
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.lib.stride_tricks import as_strided

from feedbench.actors.contracts.errors import UsageError
from feedbench.actors.contracts.names import SHARD_COUNT
from feedbench.actors.loaders.arrow_loader.files import REMEDY, advise, are_prepared, map_files

_MOST_PADDING_BYTES = 63  # that Arrow writes after a column's last value


class _Memory:
    """The address range that holds all the mapped files, as one array, so that one NumPy call gathers across them.

    The gaps between the files are not readable: index it with valid addresses only, and never copy or print it.
    """

    def __init__(self, buffers: list[pa.Buffer]) -> None:
        lowest = min(buffers, key=lambda buffer: buffer.address)
        self.base: int = lowest.address
        self._size = max(buffer.address + buffer.size for buffer in buffers) - self.base
        self._first = np.frombuffer(lowest, np.uint8)
        self.bytes = as_strided(self._first, (self._size,), (1,)).data

    def items(self, width: int) -> np.ndarray:
        """Item n is the `width` bytes that begin n bytes from the base."""
        first = np.ndarray(1, f"V{width}", self._first) if width <= len(self._first) else np.empty(0)
        return as_strided(first, (self._size - width + 1,), (1,))


class _Column:
    """For each record batch, where the column's values lie, and for text and bytes their offsets."""

    def __init__(self, field: pa.Field, chunks: list[pa.Array], memory: _Memory) -> None:
        kind = field.type
        self._memory, self._is_text = memory, pa.types.is_string(kind)
        self.varies = self._is_text or pa.types.is_binary(kind)
        self._shape = (-1, kind.list_size) if pa.types.is_fixed_size_list(kind) else (-1,)
        number = kind.value_type if pa.types.is_fixed_size_list(kind) else kind
        if not (self.varies or pa.types.is_integer(number) or pa.types.is_floating(number)):
            raise UsageError(f"the column {field.name!r} is of type {kind}, which ArrowLoader does not read.")
        self._type = np.dtype(np.int32 if self.varies else number.to_pandas_dtype())
        self._stride = self._type.itemsize * abs(self._shape[-1])
        self._items = memory.items(8 if self.varies else self._stride)

        def addresses(index: int) -> np.ndarray:
            buffers = [chunk.buffers()[index] for chunk in chunks]
            return np.array([buffer.address - memory.base if buffer else 0 for buffer in buffers])

        self._values = addresses(-1)
        self._starts = addresses(1) if self.varies else self._values

    def gather(self, batches: np.ndarray, rows: np.ndarray) -> Any:
        found = self._items[self._starts[batches] + rows * self._stride].view(self._type)
        if not self.varies:
            return found.reshape(self._shape)
        content = self._memory.bytes
        spans = (found.reshape(-1, 2) + self._values[batches, None]).tolist()
        return [str(content[a:b], "utf-8") if self._is_text else bytes(content[a:b]) for a, b in spans]


class Store:
    def __init__(self, files: list[Path], expected: tuple[int, int] | None = None) -> None:
        self._files = files
        self._buffers = buffers = map_files(files)
        self._batches: list[pa.RecordBatch] = []
        self._places = []  # of each record batch: its file, and its bytes in that
        self._numbered = are_prepared(files)  # then each row's id is its number
        firsts = [0]
        for index, (file, buffer) in enumerate(zip(files, buffers, strict=True)):
            advise(buffer, mmap.MADV_RANDOM)  # or each header would pull in its neighbours
            for batch in _record_batches(file, buffer, self._batches[0].schema if self._batches else None):
                self._numbered &= "id" in batch.schema.names and batch["id"].type == pa.int64()
                if self._numbered and (found := batch["id"][0].as_py()) != firsts[-1]:
                    raise UsageError(
                        f"{file} has the id {found} where {firsts[-1]} is due: "
                        f"a shard is missing, doubled or damaged. {REMEDY}"
                    )
                self._batches.append(batch)
                firsts.append(firsts[-1] + len(batch))
                heaviest = max((b for column in batch.columns for b in column.buffers() if b), key=len)
                self._places.append((index, heaviest.address - buffer.address, heaviest.size))
            advise(buffer, mmap.MADV_NORMAL)
        if not self._batches:
            raise UsageError(f"{files[0].parent} holds no rows.")
        written = int((self._batches[0].schema.metadata or {}).get(SHARD_COUNT, 0))
        if self._numbered and len(files) < written:
            raise UsageError(f"{files[0].parent} has {len(files)} of its {written} shards: some are missing. {REMEDY}")
        self._firsts = np.array(firsts)
        self.rows, self.bytes = firsts[-1], sum(buffer.size for buffer in buffers)
        if expected and expected != (self.rows, self.bytes):
            raise UsageError(f"{files[0].parent} has changed since the loader was made. Make a new loader.")
        memory = _Memory(buffers)
        self._columns = {
            field.name: _Column(field, [batch.column(index) for batch in self._batches], memory)
            for index, field in enumerate(self._batches[0].schema)
        }
        self._varying = [name for name, column in self._columns.items() if column.varies]
        self._unchecked = np.ones(len(self._batches), bool)

    def __reduce__(self) -> tuple[Any, ...]:
        return Store, (self._files, (self.rows, self.bytes))  # for workers that are spawned, not forked

    def gather(self, rows: np.ndarray) -> dict[str, Any]:
        batches = self._firsts.searchsorted(rows, "right") - 1
        within = rows - self._firsts[batches]
        if self._varying and (unchecked := self._unchecked[batches]).any():
            for batch in set(batches[unchecked].tolist()):
                self._check_offsets(batch)
        try:
            columns = {name: column.gather(batches, within) for name, column in self._columns.items()}
        except UnicodeDecodeError as error:
            raise UsageError(f"a shard in {self._files[0].parent} holds text that is not UTF-8. {REMEDY}") from error
        if self._numbered and columns["id"].tobytes() != rows.tobytes():
            raise self._damaged(batches[(columns["id"] != rows).argmax()], "ids")
        return columns

    def _check_offsets(self, batch: int) -> None:
        """All of a record batch's, when it is first used: one pair alone looks sound in a stretch of zeros."""
        for name in self._varying:
            column = self._batches[batch][name]
            _, ends, values = column.buffers()
            offsets = np.frombuffer(ends, np.int32, len(column) + 1)
            unused = (values.size if values else 0) - int(offsets[-1])
            if offsets[0] or not 0 <= unused <= _MOST_PADDING_BYTES or (offsets[1:] < offsets[:-1]).any():
                raise self._damaged(batch, f"offsets in the column {name!r}")
        self._unchecked[batch] = False

    def _damaged(self, batch: int, what: str) -> UsageError:
        return UsageError(f"{self._files[self._places[batch][0]]} has damaged {what}. {REMEDY}")

    def read_ahead(self, start: int, stop: int) -> None:
        """Ask the system to fetch these rows. Where rows vary in size their place is estimated, which is enough."""
        for batch in range(self._firsts.searchsorted(start, "right") - 1, self._firsts.searchsorted(stop)):
            file, offset, size = self._places[batch]
            first, rows = int(self._firsts[batch]), len(self._batches[batch])
            begin = offset + size * max(start - first, 0) // rows
            end = offset + size * min(stop - first, rows) // rows
            begin -= begin % mmap.PAGESIZE
            advise(self._buffers[file], mmap.MADV_WILLNEED, begin, end)


def _record_batches(file: Path, buffer: pa.Buffer, schema: pa.Schema | None) -> list[pa.RecordBatch]:
    """Addresses are only trusted once the batch is known to lie, plain and whole, within its file."""
    try:
        reader = pa.ipc.open_file(buffer)
        batches = [batch for index in range(reader.num_record_batches) if len(batch := reader.get_batch(index))]
        for batch in batches:
            batch.validate()
    except (pa.ArrowException, OSError) as error:
        raise UsageError(f"{file} is not a whole Arrow file: {error}") from error
    parts = [part for batch in batches for column in batch.columns for part in column.buffers() if part]
    mapped = all(buffer.address <= part.address < buffer.address + buffer.size for part in parts)
    if not mapped or any(column.null_count for batch in batches for column in batch.columns):
        raise UsageError(f"{file} is compressed or has nulls. Write it with feedbench prepare --formats arrow.")
    if schema and reader.schema != schema:
        raise UsageError(f"{file} has other columns than the files before it.")
    return batches
