"""Parquet files, and the Arrow files of a saved Hugging Face data set."""

from collections.abc import Iterable, Iterator
from functools import partial
from itertools import pairwise
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from feedbench.actors.contracts import storage
from feedbench.actors.prepare.pieces import FieldSpec, File, FileRange, Rows, parts_between, runs
from feedbench.actors.prepare.sources import streams, web, zips

_BATCH_BYTES = 4 << 20
ARROW_FILE = b"ARROW1"


def split_parquet(file: File, piece_bytes: int) -> list[FileRange]:
    """Runs of row groups, weighed as they are once unpacked."""
    if file.size <= piece_bytes or web.is_web(file.path) or zips.is_member(file.path):
        return [FileRange(read_parquet, file.path, file.size)]
    with streams.open_seekable(file.path) as source:
        facts = pq.read_metadata(source)
    sizes = [facts.row_group(index).total_byte_size for index in range(facts.num_row_groups)]
    return parts_between(read_parquet, file.path, *runs(sizes, piece_bytes))


def parquet_batches(part: FileRange, wanted: FieldSpec) -> Iterator[pa.RecordBatch]:
    with streams.open_seekable(part.location) as source:
        file = pq.ParquetFile(source, buffer_size=1 << 20, pre_buffer=False)
        columns = wanted.columns(file.schema_arrow.names)
        for index in range(part.start, file.num_row_groups if part.stop is None else part.stop):
            group = file.metadata.row_group(index)
            rows = _rows_at_once(group.num_rows, group.total_byte_size)
            yield from file.iter_batches(rows, [index], columns, use_threads=False)


def read_parquet(part: FileRange, wanted: FieldSpec) -> Rows:
    return _rows(part, parquet_batches(part, wanted))


def _messages(stream: Any) -> Any:
    """Leaves the stream at its first message: the file format is the stream format after 8 bytes."""
    if stream.peek(6).startswith(ARROW_FILE):
        stream.read(8)
    return stream


def split_arrow(file: File, piece_bytes: int) -> list[FileRange]:
    """Runs of record batches, by their bytes. Only a mapped file can be leafed through without reading it."""
    whole = [FileRange(read_arrow, file.path, file.size)]
    if file.size <= piece_bytes or storage.is_remote(file.path) or not streams.can_enter(file.path):
        return whole
    with pa.memory_map(file.path) as source, streams.open_stream(file.path) as stream:
        source.seek(_messages(stream).tell())
        found = [(message.type, source.tell()) for message in pa.ipc.MessageReader.open_stream(source)]
    kinds, ends = zip(*found, strict=True)
    if set(kinds[1:]) != {"record batch"}:  # a dictionary would be needed by the batches after it
        return whole
    firsts, sizes = runs([stop - start for start, stop in pairwise(ends)], piece_bytes)
    return parts_between(read_arrow, file.path, [ends[first] for first in firsts], sizes)


def read_arrow(part: FileRange, wanted: FieldSpec) -> Rows:
    with streams.open_stream(part.location) as stream:
        batches = pa.ipc.open_stream(_messages(stream))
        columns = wanted.columns(batches.schema.names)
        if part.start:
            with streams.open_stream(part.location, part.start) as rest:
                messages = pa.ipc.MessageReader.open_stream(pa.py_buffer(rest.read(part.size)))
            batches = map(partial(pa.ipc.read_record_batch, schema=batches.schema), messages)
        yield from _rows(part, (batch.select(columns) for batch in batches))


def _rows_at_once(rows: int, size: int) -> int:
    return min(max(1, _BATCH_BYTES * rows // max(size, 1)), 1024)


def _rows(part: FileRange, batches: Iterable[pa.RecordBatch]) -> Rows:
    for batch in batches:
        step = _rows_at_once(len(batch), batch.nbytes)
        for start in range(0, len(batch), step):
            for row in batch.slice(start, step).to_pylist():
                part.lines += 1
                yield part.lines, row
