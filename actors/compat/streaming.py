"""MosaicML Streaming."""

import zlib
from functools import partialmethod
from itertools import count
from typing import Any

from feedbench.actors import compat
from feedbench.actors.contracts import s3

_NAME = "mosaicml-streaming"


def set_up(path: str, scratch: str) -> None:
    """Call it before making a StreamingDataset."""
    # Its shared memory is numbered from 0, and nodes that share a machine would race for the same number.
    prefixes = compat.private(_NAME, "streaming.base.shared.prefix")
    compat.replace(_NAME, prefixes, "_each_prefix_int", lambda: count(zlib.crc32(scratch.encode())))
    if s3.is_s3(path) and s3.access(path).anonymous:  # it means to fall back to this, but asks too early to notice
        downloader = compat.private(_NAME, "streaming.base.storage.download:S3Downloader")
        downloader._create_s3_client = partialmethod(
            compat.part_of(_NAME, downloader, "_create_s3_client"), unsigned=True
        )


def without_local_lock(base: Any) -> Any:
    """Its prefetch thread takes a file lock for each sample, only to learn that the shard is there."""
    local = compat.private(_NAME, "streaming.base.dataset:_ShardState.LOCAL")

    class LocalDataset(base):
        def prepare_shard(self, shard_id: int, blocking: bool = True) -> None:
            if self._shard_states[shard_id] != local:
                super().prepare_shard(shard_id, blocking)

    return LocalDataset


def with_ids(base: Any) -> Any:
    class Numbered(base):
        def get_item(self, sample_id: int, retry: int = 7) -> Any:
            return super().get_item(sample_id, retry) | {"id": int(sample_id)}

    return Numbered


def close_connections(dataset: Any) -> None:
    """Or forked workers share the connection that fetched the index, and cache each other's bytes."""
    for stream in dataset.streams:
        compat.part_of(_NAME, stream, "_downloader").clean_up()
