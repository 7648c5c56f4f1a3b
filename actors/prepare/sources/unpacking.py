"""A part that only one task can read, copied to a file that many can: gzip, zstd, a download, a huge row group.

A sample past the limit may be endless, and would fill the disk. So the copy is given up there and left empty, and the
part is streamed by its reader, which refuses or skips that sample as it does in any file.
"""

import tarfile
from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import IO

import pyarrow.parquet as pq

from feedbench.actors.contracts import storage
from feedbench.actors.prepare.pieces import MAX_SAMPLE_BYTES, FieldSpec, FileRange
from feedbench.actors.prepare.sources import delimited, jsonl, listing, plain_text, streams, tables, tars

_SPLITTERS = {
    jsonl.read: jsonl.split,
    delimited.read: delimited.split,
    plain_text.read_lines: plain_text.split_lines,
    tars.read: tars.split,
    tables.read_parquet: tables.split_parquet,
}
_AS_FAST_AS_A_COPY = {jsonl.read, plain_text.read_lines, tables.read_parquet}  # of text that is not to be tokenised
_CHUNK_BYTES = 1 << 20
_FEW = 8  # among more parts of its size, a task for each keeps a node busy with no copy


def worth_unpacking(parts: list[FileRange], wanted: FieldSpec, piece_bytes: int) -> list[int]:
    readers = _SPLITTERS.keys() - (_AS_FAST_AS_A_COPY if wanted.kind.fields == ("text",) else set())
    least = max(2 * piece_bytes, sum(part.size for part in parts) // _FEW)
    return [index for index, part in enumerate(parts) if part.size > least and part.reader in readers]


def unpack(part: FileRange, wanted: FieldSpec, location: str) -> None:
    folder, _, name = location.rpartition("/")
    with storage.writable(folder) as local:
        is_whole = False
        try:
            is_whole = _copy(part, wanted, local / name)
        finally:
            if not is_whole:
                (local / name).write_bytes(b"")


def _copy(part: FileRange, wanted: FieldSpec, path: Path) -> bool:
    if part.reader is tables.read_parquet:
        return _regroup(part, wanted, path)
    with streams.open_stream(part.path) as source, path.open("wb", _CHUNK_BYTES) as target:
        if part.reader is tars.read:
            return _copy_members(source, target)
        return _copy_lines(source, target, b"\n\r" if part.reader is delimited.read else b"\n")


def _copy_lines(source: IO[bytes], target: IO[bytes], line_ends: bytes) -> bool:
    line_bytes = 0
    while chunk := source.read(_CHUNK_BYTES):
        end = next((at for at in map(chunk.rfind, line_ends) if at >= 0), None)
        line_bytes = line_bytes + len(chunk) if end is None else len(chunk) - end
        if line_bytes > MAX_SAMPLE_BYTES:
            return False
        target.write(chunk)
    return True


def _copy_members(source: IO[bytes], target: IO[bytes]) -> bool:
    """Only the sizes are read: tarfile's parsing is the slow work that the copy lets tasks share."""
    while (header := source.read(tarfile.BLOCKSIZE)).strip(b"\0"):
        digits, kind = header[124:136].strip(b" \0") or b"0", header[156:157]
        if digits.strip(b"01234567") or (size := int(digits, 8)) > MAX_SAMPLE_BYTES:
            return False
        content = source.read(size + -size % tarfile.BLOCKSIZE)
        if size and not (kind in b"0\0LK" or (kind in b"xg" and b" size=" not in content)):
            return False  # the next header may lie elsewhere than this size says
        target.write(header)
        target.write(content)
    target.write(header)
    source.read(_CHUNK_BYTES)  # past the padding, to where a gzip's checksum is verified
    return True


def _regroup(part: FileRange, wanted: FieldSpec, path: Path) -> bool:
    batches = tables.parquet_batches(part, wanted)
    first = next(batches)
    with pq.ParquetWriter(path, first.schema, compression="none", use_dictionary=False, write_statistics=False) as file:
        for batch in chain([first], batches):
            rows = (batch.slice(index, 1) for index in range(len(batch)))
            if batch.nbytes > MAX_SAMPLE_BYTES and any(row.nbytes > MAX_SAMPLE_BYTES for row in rows):
                return False
            file.write_batch(batch)
    return True


def split_copy(part: FileRange, location: str, piece_bytes: int) -> list[FileRange]:
    """The parts of the copy, which still go by the source's name."""
    if not (copy := listing.describe(location)).size:
        return [part]
    return [
        replace(each, path=part.path, copy=location, continues=each.continues or part.continues)
        for each in _SPLITTERS[part.reader](copy, piece_bytes)
    ]
