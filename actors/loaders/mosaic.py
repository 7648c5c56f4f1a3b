"""MosaicML Streaming, iterated as the IterableDataset that it is: behind a map-style wrapper it never shuffles."""

import zlib
from functools import partialmethod
from itertools import count
from typing import Any

from streaming import StreamingDataLoader, StreamingDataset
from streaming.base.dataset import _ShardState
from streaming.base.shared import prefix
from streaming.base.storage.download import S3Downloader

from feedbench.actors.contracts import s3, storage
from feedbench.actors.contracts.context import LoaderContext, declare
from feedbench.actors.loaders.common import worker_settings

_OWN_OPTIONS = ("shuffle_algo", "shuffle_block_size", "num_canonical_nodes", "predownload")


class _LocalDataset(StreamingDataset):
    """Its prefetch thread takes a file lock for each sample, only to learn that the shard is there."""

    def prepare_shard(self, shard_id: int, blocking: bool = True) -> None:
        if self._shard_states[shard_id] != _ShardState.LOCAL:
            super().prepare_shard(shard_id, blocking)


def make(ctx: LoaderContext) -> Any:
    path = ctx.path("mds")
    # A cache limit evicts files from `local`, so it is given only where that is a private copy.
    place = {"local": path}
    if storage.is_remote(path):
        place = {"remote": path, "local": f"{ctx.scratch}/mds", "cache_limit": ctx.options["cache_limit"]}
    if s3.is_s3(path) and s3.access(path).anonymous:  # it means to fall back to this, but asks too early to notice
        S3Downloader._create_s3_client = partialmethod(S3Downloader._create_s3_client, unsigned=True)
    # Its shared memory is numbered from 0, and nodes that share a machine would race for the same number.
    prefix._each_prefix_int = lambda: count(zlib.crc32(ctx.scratch.encode()))
    options = {name: ctx.options[name] for name in _OWN_OPTIONS}
    kind = _LocalDataset if ctx.options["skip_local_lock"] and not storage.is_remote(path) else StreamingDataset
    dataset = kind(**place, **options, batch_size=ctx.batch_size, shuffle=ctx.shuffle, shuffle_seed=ctx.seed)
    for stream in dataset.streams:  # or forked workers share the index's connection, and cache each other's bytes
        stream._downloader.clean_up()
    loader = StreamingDataLoader(
        dataset,
        batch_size=ctx.batch_size,
        drop_last=ctx.drop_last,
        collate_fn=ctx.pipeline.transform_and_collate,
        **worker_settings(ctx),
    )
    padding = -ctx.data.manifest.samples % ctx.world_size
    dropped = len(dataset) % ctx.batch_size * ctx.world_size * ctx.drop_last
    return declare(loader, shuffles=ctx.shuffle, max_missing=dropped, max_duplicates=padding)
