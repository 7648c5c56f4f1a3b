"""WebDataset: tar shards in shuffled order, then a shuffle buffer before decoding."""

from collections.abc import Iterator
from itertools import islice
from typing import Any

import webdataset as wds
from torch.utils.data import DataLoader
from webdataset.tariterators import group_by_keys, tar_file_expander

from feedbench import LoaderContext, declare
from feedbench.helpers import ByShard, ShardRange, numbering, open_stream, tar_decoder, worker_settings


def make(ctx: LoaderContext) -> Any:
    shards = ctx.shards("webdataset")
    decode = numbering.tar_fields if ctx.data.is_in_place else tar_decoder(ctx.data.manifest)

    def samples(mine: list[ShardRange]) -> Iterator[dict[str, Any]]:
        for shard, start, stop in mine:
            with open_stream(shards[shard]) as stream:
                members = tar_file_expander([{"url": shards[shard], "stream": stream}])
                yield from islice(group_by_keys(members), start, stop)

    def read(mine: list[ShardRange], seed: int) -> Iterator[Any]:
        stages: list[Any] = [lambda: samples(mine)]
        if ctx.data.is_in_place:
            stages.append(lambda stream: map(numbering.with_id, stream, numbering.places(ctx, mine)))
        if ctx.shuffle:
            stages.append(wds.shuffle(ctx.options["shuffle_buffer"], seed=seed))
        stages += lambda stream: map(decode, stream), wds.batched(ctx.batch_size, None)
        return iter(wds.DataPipeline(*stages))

    dataset = ByShard(ctx, read)  # the library's own split, by whole shards, would leave the ranks unequal
    loader = DataLoader(dataset, batch_size=None, collate_fn=ctx.pipeline.transform_and_collate, **worker_settings(ctx))
    return declare(loader, shuffles=ctx.shuffle, max_missing=dataset.left_out)
