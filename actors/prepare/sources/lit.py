"""LitData's chunks, read by the library. JPEGs stay the bytes that they were stored as."""

import json
from typing import Any

import numpy as np

from feedbench.actors.contracts import storage
from feedbench.actors.modalities.values import as_png
from feedbench.actors.prepare.pieces import FieldSpec, FileRange, Rows


def index_in(folder: str) -> dict[str, Any] | None:
    try:
        index = json.loads(storage.read(f"{folder}/index.json"))
    except (FileNotFoundError, ValueError):
        return None
    return index if isinstance(index, dict) and "chunks" in index and "config" in index else None


def has_blocks(index: dict[str, Any]) -> bool:
    return index["config"].get("item_loader") == "TokensLoader"


def samples_in(index: dict[str, Any], block_size: int) -> list[int]:
    return [chunk["dim"] // block_size if has_blocks(index) else chunk["chunk_size"] for chunk in index["chunks"]]


def parts_of(folder: str, index: dict[str, Any]) -> list[FileRange]:
    """A chunk of bare tokens is read as one block, so that none is left over. Its place depends on that size."""
    chunks, parts, start = index["chunks"], [], 0
    lengths = np.array([chunk["dim"] or 0 for chunk in chunks])
    for number, chunk in enumerate(chunks):
        block_size = max(chunk["dim"], 1) if has_blocks(index) else None
        start = int((lengths[:number] // block_size).sum()) if block_size else start
        stop = start + (chunk["dim"] // block_size if block_size else chunk["chunk_size"])
        how = folder, bool(index["config"].get("compression")), block_size
        parts.append(FileRange(read, f"{folder}/{chunk['filename']}", chunk["chunk_bytes"], start, stop, how))
        start = stop
    return parts


def _plain(value: Any) -> Any:
    if hasattr(value, "convert") and hasattr(value, "save"):  # stored as raw pixels
        return as_png(value)
    return (value.numpy().copy() if value.ndim else value.item()) if hasattr(value, "numpy") else value


def read(part: FileRange, wanted: FieldSpec) -> Rows:
    from litdata import StreamingDataset
    from litdata.streaming.serializers import BytesSerializer

    from feedbench.actors.compat import litdata as litdata_compat
    from feedbench.actors.loaders.numbering import with_id

    folder, is_compressed, block_size = part.extra
    with storage.scratch_folder() as scratch:
        source = litdata_compat.source(folder, str(scratch), is_compressed, block_size)
        dataset = StreamingDataset(**source, serializers={"jpeg": BytesSerializer()})
        dataset[:0]  # after a slice it fetches whole chunks. Single samples fail where those are compressed
        for index in range(part.start, part.stop or 0):
            part.lines += 1
            sample = dataset[index]
            row = {"tokens": sample} if block_size else sample if isinstance(sample, dict) else with_id(sample, index)
            yield part.lines, {name: _plain(value) for name, value in row.items()}
