"""MosaicML's MDS shards. They are read here because the library would decode images, and we keep their bytes."""

import json
import posixpath
from bisect import bisect_left
from contextlib import ExitStack
from typing import Any

import numpy as np
from PIL import Image

from feedbench.actors.contracts import storage
from feedbench.actors.contracts.errors import UsageError
from feedbench.actors.loaders import BUILT_IN
from feedbench.actors.modalities.values import as_png
from feedbench.actors.prepare.pieces import MAX_SAMPLE_BYTES, TOO_LARGE, BadSample, FieldSpec, File, FileRange, Rows
from feedbench.actors.prepare.sources import streams


def split(file: File, piece_bytes: int) -> list[FileRange]:
    """A sample belongs to the range in which it begins."""
    return streams.byte_ranges(read, file, piece_bytes)


def shard_paths(index_path: str) -> list[str]:
    """The shards that an index lists, in its order. A compressed shard's unpacked twin is not counted twice."""
    folder = posixpath.dirname(index_path)
    paths = []
    for shard in json.loads(streams.read(index_path))["shards"]:
        raw = f"{folder}/{shard['raw_data']['basename']}"
        paths.append(
            f"{folder}/{shard['zip_data']['basename']}" if shard["zip_data"] and not storage.exists(raw) else raw
        )
    return paths


def read(part: FileRange, wanted: FieldSpec) -> Rows:
    with ExitStack() as stack:
        stream = stack.enter_context(streams.open_stream(part.location))

        def take(size: int) -> bytes:
            data = stream.read(size)
            if len(data) < size:
                raise EOFError("the shard ends early")
            return data

        count = int.from_bytes(take(4), "little")
        offsets = np.frombuffer(take(4 * (count + 1)), "<u4").tolist()
        layout = json.loads(take(offsets[0] - 4 * (count + 2)))
        columns = list(zip(layout["column_names"], layout["column_encodings"], layout["column_sizes"], strict=True))
        needed = set(wanted.columns(layout["column_names"]))
        first = bisect_left(offsets, part.start, hi=count)
        if part.start:
            stream = stack.enter_context(streams.open_stream(part.location, offsets[first]))
        for index in range(first, count if part.stop is None else bisect_left(offsets, part.stop, hi=count)):
            size = offsets[index + 1] - offsets[index]
            if size > MAX_SAMPLE_BYTES:
                yield f"sample {index}", BadSample(TOO_LARGE)
                take(size)
            else:
                yield f"sample {index}", _row(take(size), columns, needed)


def _row(data: bytes, columns: list[tuple[str, str, int | None]], needed: set[str]) -> dict[str, Any]:
    varying = sum(size is None for _, _, size in columns)
    sizes = iter(np.frombuffer(data, "<u4", varying).tolist())
    row, at = {}, 4 * varying
    for name, encoding, fixed in columns:
        size = next(sizes) if fixed is None else fixed
        if name in needed:
            row[name] = _value(encoding, data[at : at + size])
        at += size
    return row


def _value(encoding: str, data: bytes) -> Any:
    if encoding in ("bytes", "str", "jpeg", "png", "str_int"):
        return data
    if encoding.startswith(("int", "uint")):
        return int.from_bytes(data, "little", signed=encoding.startswith("int"))
    if encoding == "json":
        return json.loads(data)
    if encoding == "pil":  # raw pixels, after their width, height and mode
        width, height, letters = np.frombuffer(data, "<u4", 3).tolist()
        return as_png(Image.frombytes(data[12 : 12 + letters].decode(), (width, height), data[12 + letters :]))
    if encoding.startswith("ndarray"):
        if missing := BUILT_IN["streaming"].how_to_install():
            raise UsageError(missing)
        from streaming.base.format.mds.encodings import mds_decode

        return mds_decode(encoding, data)
    return BadSample(f"has the MDS encoding {encoding!r}, which holds no file's bytes and is not read")
