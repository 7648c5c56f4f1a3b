"""A user's shards need hold no ids, so there the built-in loaders give each sample its place for one."""

from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from feedbench.actors.contracts.context import LoaderContext
from feedbench.actors.loaders.partition import ShardRange


def places(ctx: LoaderContext, ranges: list[ShardRange]) -> Iterator[int]:
    """Of the samples in these ranges."""
    firsts = first_places(ctx)
    for shard, start, stop in ranges:
        yield from range(firsts[shard] + start, firsts[shard] + stop)


def first_places(ctx: LoaderContext) -> list[int]:
    return np.cumsum([0, *ctx.data.manifest.shard_samples]).tolist()


def with_id(sample: Any, place: int) -> dict[str, Any]:
    """The parts of a sample that is no mapping go by their positions."""
    if not isinstance(sample, dict):
        sample = {str(at): part for at, part in enumerate(sample if isinstance(sample, tuple | list) else [sample])}
    return sample | {"id": int(place)}


def with_ids(table: Any, ids: Iterable[int]) -> Any:
    """Of an Arrow table."""
    import pyarrow as pa

    others = table.drop_columns([name for name in table.schema.names if name == "id"])
    return others.append_column("id", pa.array(np.fromiter(ids, np.int64, len(table))))


def tar_fields(members: dict[str, Any]) -> dict[str, Any]:
    """Text, labels, JSON and arrays are decoded, and images stay bytes."""
    from feedbench.actors.prepare.sources.tars import add_member

    row: dict[str, Any] = {}
    for kind, content in members.items():
        if isinstance(content, bytes):
            add_member(row, kind, content)
    return row | ({"txt": row["txt"].decode()} if isinstance(row.get("txt"), bytes) else {}) | {"id": members["id"]}
