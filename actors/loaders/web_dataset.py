"""WebDataset: tar shards in shuffled order, then a shuffle buffer before decoding."""

from collections.abc import Iterator
from functools import partial
from itertools import islice
from typing import Any

import numpy as np
import webdataset as wds
from torch.utils.data import DataLoader
from webdataset.tariterators import group_by_keys, tar_file_expander

from feedbench.actors.contracts import s3, storage
from feedbench.actors.contracts.context import LoaderContext, declare
from feedbench.actors.contracts.manifest import Manifest
from feedbench.actors.contracts.modality import FIELDS
from feedbench.actors.loaders.common import ByShard, worker_settings
from feedbench.actors.loaders.partition import ShardRange


def _fields(members: dict[str, Any], decoders: dict[str, Any]) -> dict[str, Any]:
    fields = {
        name: decoders[kind](members[kind]) for name, field in FIELDS.items() if (kind := field.tar_member) in members
    }
    return {"id": int(members["__key__"]), **fields}


def _decoders(manifest: Manifest) -> dict[str, Any]:
    decoders: dict[str, Any] = {"txt": bytes.decode, "jpg": bytes, "cls": int}
    if manifest.tokenizer and manifest.seq_len:  # np.load would spend half the epoch on parsing the same header
        kind, size = np.dtype(manifest.tokenizer.token_type), manifest.seq_len
        decoders["npy"] = lambda data: np.frombuffer(data, kind, size, len(data) - size * kind.itemsize).copy()
    return decoders


def make(ctx: LoaderContext) -> Any:
    shards, fields = ctx.shards("webdataset"), partial(_fields, decoders=_decoders(ctx.data.manifest))
    if s3.is_s3(shards[0]):
        s3.access(shards[0])  # once, and not in each worker on the clock

    def samples(mine: list[ShardRange]) -> Iterator[dict[str, Any]]:
        for shard, start, stop in mine:
            with storage.open_stream(shards[shard]) as stream:
                yield from islice(
                    group_by_keys(tar_file_expander([{"url": shards[shard], "stream": stream}])), start, stop
                )

    def read(mine: list[ShardRange], seed: int) -> Iterator[Any]:
        stages: list[Any] = [lambda: samples(mine)]
        if ctx.shuffle:
            stages.append(wds.shuffle(ctx.options["shuffle_buffer"], seed=seed))
        stages += lambda stream: map(fields, stream), wds.batched(ctx.batch_size, None)
        return iter(wds.DataPipeline(*stages))

    dataset = ByShard(ctx, read)
    loader = DataLoader(dataset, batch_size=None, collate_fn=ctx.pipeline.transform_and_collate, **worker_settings(ctx))
    return declare(loader, shuffles=ctx.shuffle, max_missing=dataset.left_out)
