"""Ray Data: Parquet files in shuffled order, shuffled and transformed in Ray tasks, then split among the ranks.

Rank 0 owns the data set, so it must stay until the other ranks have read their shares.
"""

import logging
from collections.abc import Iterator
from typing import Any

import numpy as np
import ray
import ray.data
from pyarrow.fs import S3FileSystem
from ray.data import DataContext, ExecutionResources, FileShuffleConfig
from ray.data.collate_fn import NumpyBatchCollateFn

from feedbench import LoaderContext, declare
from feedbench.helpers import columns_of, for_ray, is_remote, keys_for_other_processes, numbering, s3_access

_BLOCK_BYTES = 16 << 20
_TASK_BYTES = 64 << 20  # a core idles between two tasks, so they are few, and as many for each core


def _transform(table: Any, pipeline: Any, seed: int | None, places: Any) -> Iterator[Any]:
    """Rows are shuffled while they are still small. The rank's own buffer would copy each decoded sample twice."""
    if places and len(table):
        table = numbering.with_ids(table.drop_columns("row_hash"), places(table["row_hash"].to_numpy()))
    if seed is not None and len(table):
        rng = np.random.default_rng([seed, for_ray.data_epoch(), table["id"][0].as_py()])
        table = table.take(rng.permutation(len(table)))
    start, rows = 0, 32
    while start < len(table):  # a block goes out once it is full, and a small image grows seventyfold
        yield (arrays := pipeline.block(columns_of(table.slice(start, rows))))
        size = sum(getattr(values, "nbytes", 0) for values in arrays.values())
        start, rows = start + rows, min(max(rows * (_BLOCK_BYTES // 2) // max(size, 1), 1), 4096)


def _filesystem(shard: str) -> Any:
    """Left to itself, Arrow asks Amazon for the bucket's region even where the store is another."""
    if not is_remote(shard):
        return None
    access, keys = s3_access(shard), keys_for_other_processes(shard)
    return S3FileSystem(anonymous=access.anonymous, region=access.region, endpoint_override=access.endpoint, **keys)


class _Pinning(NumpyBatchCollateFn):
    """Runs in Ray's prefetching threads, as a DataLoader pins in a thread of its own.

    Ray's `pin_memory` passes over a batch that holds any text, and would pin through GPU 0 on every rank.
    """

    def __init__(self, ctx: LoaderContext) -> None:
        self._ctx = ctx

    def __call__(self, batch: dict[str, np.ndarray]) -> Any:
        import torch

        torch.cuda.set_device(self._ctx.device)
        tensors = self._ctx.pipeline.from_block(batch)
        return {name: values.pin_memory() if torch.is_tensor(values) else values for name, values in tensors.items()}


class _Batches:
    def __init__(self, ctx: LoaderContext, rows: Any) -> None:
        self._ctx, self._rows, self._epoch = ctx, rows, 0

    def set_epoch(self, epoch: int) -> None:
        self._epoch = epoch

    def __iter__(self) -> Iterator[Any]:
        ctx = self._ctx
        settings = {
            "batch_size": ctx.batch_size,
            "drop_last": ctx.drop_last,
            "prefetch_batches": ctx.options["prefetch_batches"],
            "local_shuffle_buffer_size": ctx.options["local_shuffle_buffer_size"] if ctx.shuffle else None,
            "local_shuffle_seed": hash((ctx.seed, self._epoch, ctx.rank)) % (1 << 32),
        }
        if ctx.device.type == "cuda":
            return iter(self._rows.iter_torch_batches(collate_fn=_Pinning(ctx), device="cpu", **settings))
        return map(ctx.pipeline.from_block, self._rows.iter_batches(**settings))


def _split(ctx: LoaderContext, shards: list[str]) -> list[Any]:
    """An iterator for each rank."""
    ray.init(ignore_reinit_error=True, log_to_driver=False, logging_level=logging.ERROR)
    cpus = ctx.world_size * max(ctx.num_workers, 1)
    settings = DataContext.get_current()
    settings.enable_progress_bars = False
    settings.target_max_block_size = _BLOCK_BYTES  # the first batch waits for a whole block
    settings.use_datasource_v2 = ctx.options["use_datasource_v2"]
    settings.execution_options.resource_limits = ExecutionResources.for_limits(cpu=cpus)
    settings.execution_options.preserve_order = not ctx.shuffle
    if ctx.node_ids:
        settings.execution_options.label_selector = {"ray.io/node-id": f"in({','.join(ctx.node_ids)})"}
    for_ray.start_data_workers((_transform, ctx.pipeline), cpus)

    # No more blocks than files, and whole blocks to the transform: Ray then fuses it with the read into one task.
    size = ctx.data.bytes_of("parquet")
    blocks = ctx.options["override_num_blocks"] or min(cpus * max(size // (_TASK_BYTES * cpus), 2), len(shards))
    rows = ray.data.read_parquet(
        shards,
        filesystem=_filesystem(shards[0]),
        file_extensions=None,  # or it would drop every file whose path holds a ?
        shuffle=FileShuffleConfig(seed=ctx.seed) if ctx.shuffle else None,
        override_num_blocks=blocks,
        include_row_hash=ctx.data.is_in_place,
        **({"partitioning": None, "columns": ctx.data.columns} if ctx.data.is_in_place else {}),
    )
    places = for_ray.RowPlaces(shards, numbering.first_places(ctx)) if ctx.data.is_in_place else None
    seed = ctx.seed if ctx.shuffle else None
    rows = rows.map_batches(_transform, batch_size=None, batch_format="pyarrow", fn_args=(ctx.pipeline, seed, places))
    if ctx.world_size == 1:
        return [rows.iterator()]
    homes = [node for node in ctx.node_ids for _ in range(ctx.world_size // len(ctx.node_ids))]
    return rows.streaming_split(ctx.world_size, equal=True, locality_hints=homes or None)


def make(ctx: LoaderContext) -> Any:
    shards, samples = ctx.shards("parquet"), ctx.data.manifest.samples
    loader = _Batches(ctx, ctx.share(lambda: _split(ctx, shards))[ctx.rank])
    each = samples // ctx.world_size
    delivered = ctx.world_size * (each - each % ctx.batch_size if ctx.drop_last else each)
    return declare(loader, shuffles=ctx.shuffle, max_missing=samples - delivered)
