"""Hugging Face datasets, streaming Parquet files through a shuffle buffer."""

import glob
from collections.abc import Iterator
from itertools import islice
from typing import Any

import datasets
from torchdata.stateful_dataloader import StatefulDataLoader

from feedbench.actors.contracts import s3
from feedbench.actors.contracts.context import LoaderContext, declare
from feedbench.actors.loaders.common import ByShard, worker_settings
from feedbench.actors.loaders.partition import ShardRange
from feedbench.actors.modalities.pipeline import columns_of


def from_parquet(files: list[str], cache: str, **settings: Any) -> Any:
    """Unlike load_dataset("parquet"), this tells no server that it was called."""
    datasets.disable_progress_bars()
    datasets.config.HF_HUB_OFFLINE = False  # no hub is asked, and being offline would forbid S3 too
    if s3.is_s3(files[0]):
        settings["storage_options"] = s3.access(files[0]).for_s3fs()
    return datasets.Dataset.from_parquet([glob.escape(file) for file in files], cache_dir=cache, **settings)


class _Replaying(ByShard):
    """The library's own state leaves out the shuffle buffer, and so loses samples. This reads up to the place again."""

    _done = _restored = 0

    def state_dict(self) -> dict[str, int]:
        return {"epoch": self._epoch.value, "batches": self._done}

    def load_state_dict(self, state: dict[str, int]) -> None:
        self.set_epoch(state["epoch"])
        self._done = self._restored = state["batches"]

    def __iter__(self) -> Iterator[Any]:
        self._done, self._restored = self._restored, 0
        return map(self._count, islice(super().__iter__(), self._done, None))

    def _count(self, batch: Any) -> Any:
        self._done += 1
        return batch


def make(ctx: LoaderContext) -> Any:
    shards = ctx.shards("parquet")
    features = from_parquet(shards[:1], ctx.scratch, streaming=True).features

    def read(mine: list[ShardRange], seed: int) -> Iterator[Any]:
        stream = from_parquet([shards[shard] for shard, _, _ in mine], ctx.scratch, streaming=True, features=features)
        stream = stream.skip(mine[0].start).take(sum(stop - start for _, start, stop in mine))
        if ctx.shuffle:  # with more than one input shard to a buffer, it sleeps for 5 s at each epoch's end
            stream = stream.shuffle(seed, buffer_size=ctx.options["shuffle_buffer"], max_buffer_input_shards=1)
        return stream.with_format("arrow").iter(ctx.batch_size)

    def finish(table: Any) -> Any:
        return ctx.pipeline.tensors(ctx.pipeline.arrays(columns_of(table)))

    dataset = _Replaying(ctx, read)
    loader = StatefulDataLoader(dataset, batch_size=None, collate_fn=finish, **worker_settings(ctx))
    return declare(loader, shuffles=ctx.shuffle, max_missing=dataset.left_out)
