"""The samples in each shard: from an index, by counting, or estimated from the shards' sizes."""

import math
import re
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import pyarrow as pa
import pyarrow.parquet as pq

from feedbench.actors.contracts import storage
from feedbench.actors.in_place.finding import Found
from feedbench.actors.prepare.pieces import File
from feedbench.actors.prepare.sources import lit, streams, survey, tables, tars

_KEY = re.compile(r"((?:.*/|)[^.]+)\.[^/]*")  # as WebDataset groups members
_META = re.compile(r"__[^/]*__($|/)")
_LOOKED_AT_SHARDS, _LOOKED_AT_SAMPLES, _LOOKED_AT_BYTES = 16, 500, 8 << 20
# What can be counted in a few seconds.
_QUICK_SHARDS, _QUICK_REMOTE_SHARDS, _QUICK_TAR_SAMPLES, _QUICK_BYTES = 2000, 256, 50_000, 256 << 20
_THREADS = 16


class _Count(NamedTuple):
    samples: int
    bytes: int  # in which they lie


def _in_tar(file: File, is_whole: bool) -> _Count:
    samples, last = 0, None
    with streams.open_raw(file.path) as raw, tars.open_leafing(raw) as tar:
        for member in iter(tar.next, None):
            tar.members.clear()  # type: ignore[attr-defined]
            key = _KEY.fullmatch(member.name)
            if key and member.isreg() and not _META.match(member.name) and key[1] != last:
                if not is_whole and samples and (samples >= _LOOKED_AT_SAMPLES or raw.tell() > _LOOKED_AT_BYTES):
                    is_packed = tar.fileobj is not raw
                    if not is_packed or raw.tell() > _LOOKED_AT_BYTES // 4:  # an unpacker reads ahead
                        return _Count(samples, raw.tell() if is_packed else member.offset)
                samples, last = samples + 1, key[1]
    return _Count(samples, file.size)


def _in_parquet(file: File, is_whole: bool) -> _Count:
    with storage.filesystem(file.path).open(file.path, "rb", cache_type="none") as source:
        return _Count(pq.read_metadata(source).num_rows, file.size)


def _in_arrow(file: File, is_whole: bool) -> _Count:
    is_remote, samples = storage.is_remote(file.path), 0
    with streams.open_raw(file.path) if is_remote else pa.memory_map(file.path) as source:
        source.seek(8 if source.read(6) == tables.ARROW_FILE else 0)
        for batch in pa.ipc.open_stream(source):
            samples += len(batch)
            if is_remote and not is_whole and source.tell() > _LOOKED_AT_BYTES:
                return _Count(samples, source.tell())
    return _Count(samples, file.size)


_COUNTERS: dict[str, Callable[[File, bool], _Count]] = {
    "webdataset": _in_tar,
    "parquet": _in_parquet,
    "arrow": _in_arrow,
}


def samples_by_shard(found: Found, block_size: int, must_count: bool) -> tuple[list[int], bool]:
    """And whether they are counted."""
    if found.index:
        shards = found.index.get("shards")
        return [shard["samples"] for shard in shards] if shards else lit.samples_in(found.index, block_size), True

    def counts(files: list[File], is_whole: bool) -> list[_Count]:
        def one(file: File) -> _Count:
            try:
                return _COUNTERS[found.format](file, is_whole)
            except Exception as error:
                raise survey.unreadable(file.path, error) from error

        with ThreadPoolExecutor(_THREADS if is_remote else 1) as pool:
            return list(pool.map(one, files))

    files, is_remote = found.files, storage.is_remote(found.folder)
    size = sum(file.size for file in files)
    is_quick = len(files) <= (_QUICK_REMOTE_SHARDS if is_remote else _QUICK_SHARDS)
    is_quick &= size <= _QUICK_BYTES or found.format == "parquet" or not is_remote
    if not must_count and (not is_quick or found.format == "webdataset"):
        looked = counts(files[:: math.ceil(len(files) / _LOOKED_AT_SHARDS)], is_whole=False)
        density = sum(each.samples for each in looked) / max(sum(each.bytes for each in looked), 1)
        is_packed = size > _QUICK_BYTES and not is_remote and not streams.can_enter(files[0].path)
        if not is_quick or is_packed or density * size > _QUICK_TAR_SAMPLES:
            return [max(round(density * file.size), 1) for file in files], False
    return [each.samples for each in counts(files, is_whole=True)], True
