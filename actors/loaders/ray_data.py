"""Ray Data: Parquet files in shuffled order, shuffled and transformed in Ray tasks, then split among the ranks."""

import gc
import logging
import pickle
from collections.abc import Iterator
from typing import Any

import cloudpickle
import numpy as np
import ray
import ray.data
from pyarrow.fs import S3FileSystem
from ray.data import DataContext, ExecutionResources, FileShuffleConfig
from ray.data._internal.stats import get_or_create_stats_actor
from ray.data.collate_fn import NumpyBatchCollateFn

from feedbench.actors.contracts import s3
from feedbench.actors.contracts.context import LoaderContext, declare
from feedbench.actors.modalities.pipeline import Pipeline, columns_of

_BLOCK_BYTES = 16 << 20
_TASK_BYTES = 64 << 20  # a core idles between two tasks, so they are few, and as many for each core


def _transform(table: Any, pipeline: Pipeline, seed: int | None) -> Iterator[Any]:
    """Rows are shuffled while they are still small. The rank's own buffer would copy each decoded sample twice."""
    if seed is not None and len(table):
        epoch = DataContext.get_current()._execution_idx  # which is also what reseeds its shuffle of the files
        table = table.take(np.random.default_rng([seed, epoch, table["id"][0].as_py()]).permutation(len(table)))
    start, rows = 0, 32
    while start < len(table):  # a block goes out once it is full, and a small image grows seventyfold
        yield (arrays := pipeline.arrays(columns_of(table.slice(start, rows))))
        size = sum(getattr(values, "nbytes", 0) for values in arrays.values())
        start, rows = start + rows, min(max(rows * (_BLOCK_BYTES // 2) // max(size, 1), 1), 4096)


def _filesystem(shard: str) -> Any:
    """Left to itself, Arrow asks Amazon for the bucket's region even where the store is another."""
    if not s3.is_s3(shard):
        return None
    access = s3.access(shard)
    return S3FileSystem(anonymous=access.anonymous, region=access.region, endpoint_override=access.endpoint)


def _configure(ctx: LoaderContext, cpus: int) -> None:
    settings = DataContext.get_current()
    settings.enable_progress_bars = False
    settings.target_max_block_size = _BLOCK_BYTES  # the first batch waits for a whole block
    settings.use_datasource_v2 = ctx.options["use_datasource_v2"]
    settings.execution_options.resource_limits = ExecutionResources.for_limits(cpu=cpus)
    if ctx.node_ids:
        settings.execution_options.label_selector = {"ray.io/node-id": f"in({','.join(ctx.node_ids)})"}


def _start_workers(pipeline: Pipeline, cpus: int) -> None:
    """A job's first tasks start Python and import our code. Forked workers never pay that, so it is off the clock."""

    def load(pickled: bytes) -> None:  # it takes long enough for the next task to need a worker of its own
        gc.disable()  # as in the fork server, so that these workers' collectors have no more to walk than the others'
        pickle.loads(pickled)
        gc.freeze()
        gc.enable()

    task = ray.remote(load).options(label_selector=DataContext.get_current().execution_options.label_selector)
    code = cloudpickle.dumps((_transform, pipeline))
    started = [task.remote(code) for _ in range(cpus)]
    started.append(get_or_create_stats_actor().__ray_ready__.remote())
    ray.data.range(1).materialize()  # which imports its planner here
    ray.get(started)


class _Pinning(NumpyBatchCollateFn):
    """Runs in Ray's prefetching threads, as a DataLoader pins in a thread of its own.

    Ray's `pin_memory` passes over a batch that holds any text, and would pin through GPU 0 on every rank.
    """

    def __init__(self, ctx: LoaderContext) -> None:
        self._ctx = ctx

    def __call__(self, batch: dict[str, np.ndarray]) -> Any:
        import torch

        torch.cuda.set_device(self._ctx.device)
        tensors = self._ctx.pipeline.tensors(batch)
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
        return map(ctx.pipeline.tensors, self._rows.iter_batches(**settings))


def make(ctx: LoaderContext) -> Any:
    ray.init(ignore_reinit_error=True, log_to_driver=False, logging_level=logging.ERROR)
    shards = ctx.shards("parquet")
    cpus = ctx.world_size * max(ctx.num_workers, 1)
    _configure(ctx, cpus)

    # No more blocks than files, and whole blocks to the transform: Ray then fuses it with the read into one task.
    size = sum(size for name, size in ctx.data.manifest.files.items() if name.startswith("parquet/"))
    blocks = ctx.options["override_num_blocks"] or min(cpus * max(size // (_TASK_BYTES * cpus), 2), len(shards))

    def split() -> list[Any]:
        _start_workers(ctx.pipeline, cpus)
        shuffle = FileShuffleConfig(seed=ctx.seed) if ctx.shuffle else None
        rows = ray.data.read_parquet(
            shards,
            filesystem=_filesystem(shards[0]),
            file_extensions=None,  # or it would drop every file whose path holds a ?
            shuffle=shuffle,
            override_num_blocks=blocks,
        )
        seed = ctx.seed if ctx.shuffle else None
        rows = rows.map_batches(_transform, batch_size=None, batch_format="pyarrow", fn_args=(ctx.pipeline, seed))
        if ctx.world_size == 1:
            return [rows.iterator()]
        homes = [node for node in ctx.node_ids for _ in range(ctx.world_size // len(ctx.node_ids))]
        return rows.streaming_split(ctx.world_size, equal=True, locality_hints=homes or None)

    each = ctx.data.manifest.samples // ctx.world_size
    delivered = ctx.world_size * (each - each % ctx.batch_size * ctx.drop_last)
    loader = _Batches(ctx, ctx.share(split)[ctx.rank])
    return declare(loader, shuffles=ctx.shuffle, max_missing=ctx.data.manifest.samples - delivered)
