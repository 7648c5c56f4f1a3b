"""Hugging Face datasets, memory-mapped: it copies the Parquet files into an Arrow cache, then reads at random."""

from typing import Any

import datasets
from torch.utils.data import Dataset
from torchdata.stateful_dataloader import StatefulDataLoader
from torchdata.stateful_dataloader.sampler import StatefulDistributedSampler

from feedbench import LoaderContext, declare
from feedbench.helpers import columns_of, for_datasets, unchanged, worker_settings


class WholeBatches(Dataset[Any]):
    """One look-up for a batch, in Arrow, where the data set's own way makes a dictionary of each row."""

    def __init__(self, ctx: LoaderContext) -> None:
        arguments = for_datasets.parquet_arguments(ctx.shards("parquet"))
        self._rows = datasets.Dataset.from_parquet(**arguments, cache_dir=ctx.scratch).with_format("arrow")
        self._pipeline = ctx.pipeline

    def __len__(self) -> int:
        return len(self._rows)

    def __getitems__(self, indices: list[int]) -> Any:
        return self._pipeline.tensors(self._pipeline.arrays(columns_of(self._rows[indices])))


def make(ctx: LoaderContext) -> Any:
    dataset = WholeBatches(ctx)
    sampler = StatefulDistributedSampler(dataset, ctx.world_size, ctx.rank, ctx.shuffle, ctx.seed, ctx.drop_last)
    loader = StatefulDataLoader(
        dataset, ctx.batch_size, sampler=sampler, drop_last=ctx.drop_last, collate_fn=unchanged, **worker_settings(ctx)
    )
    delivered = ctx.world_size * (len(sampler) - len(sampler) % ctx.batch_size if ctx.drop_last else len(sampler))
    surplus = delivered - len(dataset)
    return declare(loader, shuffles=ctx.shuffle, max_missing=max(-surplus, 0), max_duplicates=max(surplus, 0))
