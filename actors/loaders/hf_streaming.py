"""Hugging Face datasets, streaming Parquet files through a shuffle buffer."""

import glob
from collections.abc import Iterator
from typing import Any

import datasets
from torchdata.stateful_dataloader import StatefulDataLoader

from actors.contracts.context import LoaderContext, declare
from actors.loaders.common import ByShard, unchanged, worker_settings
from actors.loaders.shares import Stretch
from actors.workloads.pipeline import columns_of


def from_parquet(files: list[str], cache: str, **settings: Any) -> Any:
    """Unlike load_dataset("parquet"), this tells no server that it was called."""
    datasets.disable_progress_bars()
    return datasets.Dataset.from_parquet([glob.escape(file) for file in files], cache_dir=cache, **settings)


def make(ctx: LoaderContext) -> Any:
    shards = ctx.shards("parquet")
    features = from_parquet(shards[:1], ctx.scratch, streaming=True).features

    def read(mine: list[Stretch], seed: int) -> Iterator[Any]:
        stream = from_parquet([shards[shard] for shard, _, _ in mine], ctx.scratch, streaming=True, features=features)
        stream = stream.skip(mine[0].start).take(sum(stop - start for _, start, stop in mine))
        if ctx.shuffle:  # with more than one input shard to a buffer, it sleeps for 5 s at each epoch's end
            stream = stream.shuffle(seed, buffer_size=ctx.options["shuffle_buffer"], max_buffer_input_shards=1)
        for table in stream.with_format("arrow").iter(ctx.batch_size):
            yield ctx.pipeline.tensors(ctx.pipeline.arrays(columns_of(table)))

    # The data set's own state leaves out the shuffle buffer. Given none, the loader replays the epoch, which is exact.
    dataset = ByShard(ctx, read)
    loader = StatefulDataLoader(dataset, batch_size=None, collate_fn=unchanged, **worker_settings(ctx))
    return declare(loader, shuffles=ctx.shuffle, max_missing=dataset.left_out)
