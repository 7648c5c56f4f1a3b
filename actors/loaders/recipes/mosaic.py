"""MosaicML Streaming, iterated as the IterableDataset that it is: behind a map-style wrapper it never shuffles."""

from typing import Any

from streaming import StreamingDataLoader, StreamingDataset

from feedbench import LoaderContext, declare
from feedbench.helpers import for_streaming, is_remote, worker_settings


def make(ctx: LoaderContext) -> Any:
    path, kind = ctx.path("mds"), StreamingDataset
    place = {"local": path}
    # It unpacks shards in `local`, and a cache limit evicts files from there, so for those that is a private copy.
    if is_remote(path) or ctx.data.is_compressed:
        place = {"remote": path, "local": f"{ctx.scratch}/mds", "cache_limit": ctx.options["cache_limit"]}
    elif ctx.options["skip_local_lock"]:
        kind = for_streaming.without_local_lock(StreamingDataset)
    if ctx.data.is_in_place:
        kind = for_streaming.with_ids(kind)
    for_streaming.set_up(path, ctx.scratch)
    dataset = kind(
        **place,
        batch_size=ctx.batch_size,
        shuffle=ctx.shuffle,
        shuffle_seed=ctx.seed,
        shuffle_algo=ctx.options["shuffle_algo"],
        shuffle_block_size=ctx.options["shuffle_block_size"],
        num_canonical_nodes=ctx.options["num_canonical_nodes"],
        predownload=ctx.options["predownload"],
    )
    for_streaming.close_connections(dataset)
    loader = StreamingDataLoader(
        dataset,
        batch_size=ctx.batch_size,
        drop_last=ctx.drop_last,
        collate_fn=ctx.pipeline.transform_and_collate,
        **worker_settings(ctx),
    )
    padding = -ctx.data.manifest.samples % ctx.world_size
    dropped = len(dataset) % ctx.batch_size * ctx.world_size if ctx.drop_last else 0
    return declare(loader, shuffles=ctx.shuffle, max_missing=dropped, max_duplicates=padding)
