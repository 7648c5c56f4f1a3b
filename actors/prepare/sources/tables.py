"""Parquet files, and the Arrow files of a saved Hugging Face data set."""

from collections.abc import Iterable

import pyarrow as pa
import pyarrow.parquet as pq

from actors.prepare.pieces import File, Part, Rows, Wanted
from actors.prepare.sources import streams

_BATCH_BYTES = 4 << 20


def split_parquet(file: File, piece_bytes: int) -> list[Part]:
    """One part for each row group."""
    if file.size <= piece_bytes or streams.is_web(file.path):
        return [Part(read_parquet, file.path, file.size)]
    with streams.open_seekable(file.path) as source:
        groups = pq.ParquetFile(source).num_row_groups
    return [Part(read_parquet, file.path, file.size // groups, group, group + 1) for group in range(groups)]


def read_parquet(part: Part, wanted: Wanted) -> Rows:
    with streams.open_seekable(part.path) as source:
        file = pq.ParquetFile(source, buffer_size=1 << 20, pre_buffer=False)
        columns = wanted.columns(file.schema_arrow.names)
        for index in range(part.start, file.num_row_groups if part.stop is None else part.stop):
            group = file.metadata.row_group(index)
            rows = min(max(1, _BATCH_BYTES * group.num_rows // max(group.total_byte_size, 1)), 1024)
            yield from _rows(part, file.iter_batches(rows, [index], columns, use_threads=False))


def split_arrow(file: File, piece_bytes: int) -> list[Part]:
    return [Part(read_arrow, file.path, file.size)]


def read_arrow(part: Part, wanted: Wanted) -> Rows:
    with streams.open_stream(part.path) as stream:
        if stream.peek(6).startswith(b"ARROW1"):  # the file format is the stream format after 8 bytes
            stream.read(8)
        reader = pa.ipc.open_stream(stream)
        columns = wanted.columns(reader.schema.names)
        yield from _rows(part, (batch.select(columns) for batch in reader))


def _rows(part: Part, batches: Iterable[pa.RecordBatch]) -> Rows:
    for batch in batches:
        for row in batch.to_pylist():
            part.lines += 1
            yield part.lines, row
