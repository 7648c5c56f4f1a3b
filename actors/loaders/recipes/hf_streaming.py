"""Hugging Face datasets, streaming Parquet files through a shuffle buffer."""

from collections.abc import Iterator
from itertools import islice
from typing import Any

from datasets import Dataset
from torchdata.stateful_dataloader import StatefulDataLoader

from feedbench import LoaderContext, declare
from feedbench.helpers import ByShard, ShardRange, columns_of, for_datasets, numbering, worker_settings


class Replaying(ByShard):
    """The library's own state leaves out the shuffle buffer, and so loses samples. This reads up to the place again."""

    done = restored = 0

    def state_dict(self) -> dict[str, int]:
        return {"epoch": self.epoch, "batches": self.done, "ranks": self.ranks}

    def load_state_dict(self, state: dict[str, int]) -> None:
        if state["ranks"] != self.ranks:
            raise ValueError(f"this state is for {state['ranks']} ranks, and there are {self.ranks}")
        if state["epoch"] >= self.epoch:  # it is loaded as a pass begins, by when the loop may have moved on
            self.set_epoch(state["epoch"])
            self.done = self.restored = state["batches"]

    def __iter__(self) -> Iterator[Any]:
        self.done, self.restored = self.restored, 0
        return map(self.count, islice(super().__iter__(), self.done, None))

    def count(self, batch: Any) -> Any:
        self.done += 1
        return batch


def make(ctx: LoaderContext) -> Any:
    def stream_of(files: list[str], features: Any = None) -> Any:
        if format == "arrow":
            return for_datasets.stream_of_arrow(files, ctx.scratch)
        arguments = for_datasets.parquet_arguments(files) | {"columns": ctx.data.columns}
        return Dataset.from_parquet(**arguments, features=features, cache_dir=ctx.scratch, streaming=True)

    shards = ctx.shards(format := ctx.data.format_of("parquet", "arrow"))
    features = stream_of(shards[:1]).features

    def read(mine: list[ShardRange], seed: int) -> Iterator[Any]:
        stream = stream_of([shards[each.shard] for each in mine], features)
        stream = stream.skip(mine[0].start).take(sum(each.stop - each.start for each in mine))
        if ctx.data.is_in_place:
            ids, stream = numbering.places(ctx, mine), stream.with_format("arrow")
            stream = stream.map(lambda table: numbering.with_ids(table, ids), batched=True, batch_size=ctx.batch_size)
        if ctx.shuffle:
            stream = stream.shuffle(seed, buffer_size=ctx.options["shuffle_buffer"])
        return stream.with_format("arrow").iter(ctx.batch_size)

    def finish(table: Any) -> Any:
        return ctx.pipeline.tensors(ctx.pipeline.arrays(columns_of(table)))

    dataset = Replaying(ctx, read)
    loader = StatefulDataLoader(dataset, batch_size=None, collate_fn=finish, **worker_settings(ctx))
    return declare(loader, shuffles=ctx.shuffle, max_missing=dataset.left_out)
