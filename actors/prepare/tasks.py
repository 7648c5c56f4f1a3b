"""What Ray runs for prepare. A finished task leaves its result behind, so a rerun skips its work."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace

import pyarrow as pa
from pydantic import TypeAdapter, ValidationError

from feedbench.actors.contracts import storage
from feedbench.actors.contracts.checksums import is_intact
from feedbench.actors.prepare.pieces import FieldSpec, FileRange, ReadTask
from feedbench.actors.prepare.shards import Shard, Writing, Written, spooled_batches, write_shard
from feedbench.actors.prepare.sources.survey import unreadable
from feedbench.actors.prepare.sources.unpacking import split_copy, unpack
from feedbench.actors.prepare.spool import ReadConfig, SpoolStats, checked_batches, spool_piece

_SPOOLED = TypeAdapter(SpoolStats)
_NOTHING = TypeAdapter[None](None)
_WRITTEN = TypeAdapter(Written)


def spool_path(work: str, name: str) -> str:
    return f"{work}/spool/{name}.arrow"


def unpack_part(work: str, index: int, part: FileRange, wanted: FieldSpec, piece_bytes: int) -> list[FileRange]:
    location = f"{work}/unpacked/{index}"
    try:
        _once(f"{work}/done/unpacked-{index}.json", _NOTHING, lambda: unpack(part, wanted, location))
    except (storage.WriteError, storage.StoreError):  # these name their own place, which may be the output
        raise
    except Exception as error:  # whatever a decompressor or a server raises about this file
        raise unreadable(part.path, error) from None
    return split_copy(part, location, piece_bytes)


def read_piece(work: str, name: str, piece: ReadTask, reading: ReadConfig, most_units: int | None) -> SpoolStats:
    return _once(
        f"{work}/done/piece-{name}.json",
        _SPOOLED,
        lambda: spool_piece(piece, reading, spool_path(work, name), most_units),
        # A failure may be the network's, so it is never remembered.
        lambda spooled: not any(bad.whole_file or not (reading.skip_bad or bad.no_image) for bad in spooled.bad),
    )


def make_shard(work: str, shard: Shard, writing: Writing) -> Written:
    return _write_once(work, shard, spooled_batches(shard.cuts), writing)


def make_shard_of_files(work: str, shard: Shard, writing: Writing, files: ReadTask, reading: ReadConfig) -> Written:
    """Both passes at once, for files that are one sample each."""

    def batches() -> Iterator[pa.RecordBatch]:
        yield from checked_batches(files, reading, spooled := SpoolStats())
        for bad in spooled.bad:
            raise replace(bad, has_sound_neighbours=writing.shards > 1 or bad.has_sound_neighbours).error(
                files[bad.part]
            )

    return _write_once(work, shard, batches(), writing)


def _write_once(work: str, shard: Shard, batches: Iterator[pa.RecordBatch], writing: Writing) -> Written:
    return _once(
        f"{work}/done/shard-{shard.index}.json",
        _WRITTEN,
        lambda: write_shard(shard, batches, writing),
        # A machine that lost power may have kept the marker, and not the files.
        still_holds=lambda done: all(is_intact(f"{writing.folder}/{name}", file) for name, file in done.files.items()),
    )


def _once[T](
    marker: str,
    adapter: TypeAdapter[T],
    work: Callable[[], T],
    is_final: Callable[[T], bool] = lambda _: True,
    still_holds: Callable[[T], bool] = lambda _: True,
) -> T:
    if storage.exists(marker):
        with suppress(ValidationError):
            if still_holds(earlier := adapter.validate_json(storage.read(marker))):
                return earlier
    result = work()
    if is_final(result):
        storage.write(marker, adapter.dump_json(result))
    return result
