"""Arrow files on a disk, mapped into memory."""

import mmap
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from feedbench.actors.contracts.errors import UsageError
from feedbench.actors.contracts.names import SHARD_COUNT
from feedbench.actors.loaders.arrow_loader.files import REMEDY, ReadAhead, advise, are_prepared, find_shards, map_files
from feedbench.actors.loaders.arrow_loader.order import blocks_on_a_disk, ranges
from feedbench.actors.loaders.arrow_loader.rows import Column, Located, Memory, has_sound_offsets
from feedbench.actors.loaders.arrow_loader.share import read_rows


class MappedStore:
    is_remote = False

    def __init__(self, folder: str, lends_bytes: bool = False, expected: tuple[int, int] | None = None) -> None:
        self._folder, self._lends_bytes = folder, lends_bytes
        files = find_shards(Path(folder))
        buffers = map_files(files)
        self._batches: list[pa.RecordBatch] = []
        self._files: list[Path] = []  # of each record batch
        self._numbered = are_prepared(files)  # then each row's id is its number
        firsts, heaviest = [0], []
        for file, buffer in zip(files, buffers, strict=True):
            advise(buffer.address, buffer.size, mmap.MADV_RANDOM)  # or each header would pull in its neighbours
            batches, parts = _record_batches(file, buffer, self._batches[0].schema if self._batches else None)
            for batch in batches[:1]:
                self._numbered &= "id" in batch.schema.names and batch["id"].type == pa.int64()
                if self._numbered and (found := batch["id"][0].as_py()) != firsts[-1]:
                    raise UsageError(
                        f"{file} has the id {found} where {firsts[-1]} is due: "
                        f"a shard is missing, doubled or damaged. {REMEDY}"
                    )
            for batch in batches:
                firsts.append(firsts[-1] + len(batch))
            self._batches += batches
            self._files += [file] * len(batches)
            heaviest += parts
            advise(buffer.address, buffer.size, mmap.MADV_NORMAL)
        if not self._batches:
            raise UsageError(f"{folder} holds no rows.")
        schema = self._batches[0].schema
        if self._numbered and len(files) < (written := int((schema.metadata or {}).get(SHARD_COUNT, 0))):
            raise UsageError(f"{folder} has {len(files)} of its {written} shards: some are missing. {REMEDY}")
        self._firsts, self._heaviest = np.array(firsts), np.array(heaviest)
        self.rows, self._bytes = firsts[-1], sum(buffer.size for buffer in buffers)
        if expected and expected != (self.rows, self._bytes):
            raise UsageError(f"{folder} has changed since the loader was made. Make a new loader.")
        self.blocks, memory = blocks_on_a_disk(self.rows, self._bytes), Memory(buffers)
        self.columns = {field.name: Column(field, memory, folder, lends_bytes) for field in schema}
        self._addresses = {
            name: np.array([column.addresses(batch.column(index)) for batch in self._batches], order="F")
            for index, (name, column) in enumerate(self.columns.items())
        }
        self._varying = [name for name, column in self.columns.items() if column.varies]
        self._unchecked, self._read_ahead = np.ones(len(self._batches), bool), ReadAhead()

    def __reduce__(self) -> tuple[Any, ...]:
        """For workers that are spawned, not forked."""
        return MappedStore, (self._folder, self._lends_bytes, (self.rows, self._bytes))

    def request(self, blocks: np.ndarray) -> "_Window":
        """Asks the system to fetch them. Where rows vary in size their place is estimated, which is enough."""
        starts, stops = self.blocks.firsts[blocks], self.blocks.firsts[blocks + 1]
        lowest = self._firsts.searchsorted(starts, "right") - 1
        spanned = self._firsts.searchsorted(stops) - lowest
        batches = ranges(lowest, spanned)
        first, rows = self._firsts[batches], self._firsts[batches + 1] - self._firsts[batches]
        starts, stops = (np.clip(each.repeat(spanned) - first, 0, rows) for each in (starts, stops))
        if self._read_ahead.is_needed():
            address, size = self._heaviest[batches].T
            begin, end = (address + size * each // rows for each in (starts, stops))
            begin -= begin % mmap.PAGESIZE
            for place, length in zip(begin.tolist(), (end - begin).tolist(), strict=True):
                advise(place, length, mmap.MADV_WILLNEED)
        return _Window(self, batches.repeat(stops - starts))

    def locate(self, rows: np.ndarray, batches: np.ndarray | None = None) -> Located:
        if batches is None:
            batches = self._firsts.searchsorted(rows, "right") - 1
        for batch in set(batches[self._unchecked[batches]].tolist()) if self._varying else ():
            for name in self._varying:
                if not has_sound_offsets(self._batches[batch][name]):
                    raise self._damaged(batch, f"offsets in the column {name!r}")
            self._unchecked[batch] = False
        within = rows - self._firsts.take(batches)
        located = {name: each.locate(self._addresses[name], batches, within) for name, each in self.columns.items()}
        if self._numbered and (wrong := located["id"] != rows).any():
            raise self._damaged(batches[wrong.argmax()], "ids")
        return located

    def _damaged(self, batch: int, what: str) -> UsageError:
        return UsageError(f"{self._files[batch]} has damaged {what}. {REMEDY}")


class _Window(NamedTuple):
    store: MappedStore
    batches: np.ndarray  # the record batch of each of its rows, as they are stored

    def locate(self, rows: np.ndarray) -> Located:
        return self.store.locate(rows, self.batches)


def arrow_reader(folder: str, lends_bytes: bool = False) -> Callable[[np.ndarray], dict[str, Any]]:
    """From the numbers of any rows to their columns."""
    store = MappedStore(folder, lends_bytes)
    return lambda rows: read_rows(store, store.locate(rows))


def _record_batches(
    file: Path, buffer: pa.Buffer, schema: pa.Schema | None
) -> tuple[list[pa.RecordBatch], list[tuple[int, int]]]:
    """And the address and size of each one's largest part, which is trusted only if it lies within the file."""
    try:
        reader = pa.ipc.open_file(buffer)
        batches = [batch for index in range(reader.num_record_batches) if len(batch := reader.get_batch(index))]
        for batch in batches:
            batch.validate()
    except (pa.ArrowException, OSError) as error:
        raise UsageError(f"{file} is not a whole Arrow file: {error}") from error
    heaviest, within = [], range(buffer.address, buffer.address + buffer.size)
    for columns in (batch.columns for batch in batches):
        parts = [(part.address, part.size) for column in columns for part in column.buffers() if part]
        if any(address not in within for address, _ in parts) or any(column.null_count for column in columns):
            raise UsageError(f"{file} is compressed or has nulls. Write it with feedbench prepare --formats arrow.")
        heaviest.append(max(parts, key=lambda part: part[1]))
    if schema and reader.schema != schema:
        raise UsageError(f"{file} has other columns than the files before it.")
    return batches, heaviest
