"""A part that only one task can read, copied to a file that many can: gzip, zstd, a download, a huge row group."""

import shutil
from dataclasses import replace
from pathlib import Path

import pyarrow.parquet as pq

from actors.contracts import storage
from actors.prepare.pieces import Part, Wanted
from actors.prepare.sources import delimited, jsonl, listing, streams, tables, tars

_SPLITTERS = {
    jsonl.read: jsonl.split,
    delimited.read: delimited.split,
    tars.read: tars.split,
    tables.read_parquet: tables.split_parquet,
}
_FEW = 8  # among more parts of its size, a task for each keeps a node busy with no copy


def worth_unpacking(parts: list[Part], piece_bytes: int) -> list[int]:
    least = max(2 * piece_bytes, sum(part.size for part in parts) // _FEW)
    return [index for index, part in enumerate(parts) if part.size > least and part.reader in _SPLITTERS]


def unpack(part: Part, wanted: Wanted, location: str) -> None:
    folder, _, name = location.rpartition("/")
    with storage.writable(folder) as local:
        if part.reader is tables.read_parquet:
            _regroup(part, wanted, local / name)
            return
        with streams.open_stream(part.path) as source, (local / name).open("wb") as target:
            shutil.copyfileobj(source, target, 1 << 20)


def _regroup(part: Part, wanted: Wanted, path: Path) -> None:
    batches = tables.parquet_batches(part, wanted)
    first = next(batches)
    with pq.ParquetWriter(path, first.schema, compression="none", use_dictionary=False, write_statistics=False) as file:
        file.write_batch(first)
        for batch in batches:
            file.write_batch(batch)


def split_copy(part: Part, location: str, piece_bytes: int) -> list[Part]:
    """The parts of the copy, which still go by the source's name."""
    return [
        replace(each, path=part.path, copy=location, continues=each.continues or part.continues)
        for each in _SPLITTERS[part.reader](listing.describe(location), piece_bytes)
    ]
