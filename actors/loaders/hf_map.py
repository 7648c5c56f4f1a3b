"""Hugging Face datasets, memory-mapped: it copies the Parquet files into an Arrow cache, then reads at random."""

from typing import Any

from torch.utils.data import Dataset
from torchdata.stateful_dataloader import StatefulDataLoader
from torchdata.stateful_dataloader.sampler import StatefulDistributedSampler

from feedbench.actors.contracts.context import LoaderContext, declare
from feedbench.actors.loaders.common import unchanged, worker_settings
from feedbench.actors.loaders.hf_streaming import from_parquet
from feedbench.actors.modalities.pipeline import columns_of


class _WholeBatches(Dataset[Any]):
    """One look-up for a batch, in Arrow, where the data set's own way makes a dictionary of each row."""

    def __init__(self, ctx: LoaderContext) -> None:
        self._rows = from_parquet(ctx.shards("parquet"), ctx.scratch).with_format("arrow")
        self._pipeline = ctx.pipeline

    def __len__(self) -> int:
        return len(self._rows)

    def __getitems__(self, indices: list[int]) -> Any:
        return self._pipeline.tensors(self._pipeline.arrays(columns_of(self._rows[indices])))


def make(ctx: LoaderContext) -> Any:
    dataset = _WholeBatches(ctx)
    sampler = StatefulDistributedSampler(dataset, ctx.world_size, ctx.rank, ctx.shuffle, ctx.seed, ctx.drop_last)
    loader = StatefulDataLoader(
        dataset, ctx.batch_size, sampler=sampler, drop_last=ctx.drop_last, collate_fn=unchanged, **worker_settings(ctx)
    )
    delivered = ctx.world_size * (len(sampler) - len(sampler) % ctx.batch_size * ctx.drop_last)
    surplus = delivered - len(dataset)
    return declare(loader, shuffles=ctx.shuffle, max_missing=max(-surplus, 0), max_duplicates=max(surplus, 0))
