"""Hugging Face datasets, memory-mapped: it copies the Parquet files into an Arrow cache, then reads at random."""

from typing import Any

import datasets
from torch.utils.data import Dataset
from torchdata.stateful_dataloader import StatefulDataLoader
from torchdata.stateful_dataloader.sampler import StatefulDistributedSampler

from feedbench import LoaderContext, declare
from feedbench.helpers import columns_of, for_datasets, numbering, padded_or_dropped, unchanged, worker_settings


class WholeBatches(Dataset[Any]):
    """One look-up for a batch, in Arrow, where the data set's own way makes a dictionary of each row."""

    def __init__(self, ctx: LoaderContext) -> None:
        if ctx.data.format_of("parquet", "arrow") == "arrow":
            rows = for_datasets.mapped_arrow(ctx.shards("arrow"), ctx.data.columns)
        else:
            arguments = for_datasets.parquet_arguments(ctx.shards("parquet")) | {"columns": ctx.data.columns}
            rows = datasets.Dataset.from_parquet(**arguments, cache_dir=ctx.scratch)
        self._rows, self._pipeline, self._lacks_ids = rows.with_format("arrow"), ctx.pipeline, ctx.data.is_in_place

    def __len__(self) -> int:
        return len(self._rows)

    def __getitems__(self, indices: list[int]) -> Any:
        table = numbering.with_ids(self._rows[indices], indices) if self._lacks_ids else self._rows[indices]
        return self._pipeline.tensors(self._pipeline.arrays(columns_of(table)))


class Sampler(StatefulDistributedSampler):
    """The library's state is a rank's count alone, which in another epoch or on other ranks means other samples."""

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {"epoch": self.epoch, "ranks": self.num_replicas}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        if (ranks := state_dict["ranks"]) != self.num_replicas:
            raise ValueError(f"this state is for {ranks} ranks, and there are {self.num_replicas}")
        self.set_epoch(max(self.epoch, state_dict["epoch"]))  # it is loaded as a pass begins, after set_epoch()
        super().load_state_dict(state_dict)


def make(ctx: LoaderContext) -> Any:
    dataset = WholeBatches(ctx)
    sampler = Sampler(dataset, ctx.world_size, ctx.rank, ctx.shuffle, ctx.seed, ctx.drop_last)
    loader = StatefulDataLoader(
        dataset, ctx.batch_size, sampler=sampler, drop_last=ctx.drop_last, collate_fn=unchanged, **worker_settings(ctx)
    )
    return declare(loader, shuffles=ctx.shuffle, **padded_or_dropped(ctx, len(sampler)))
