"""Ray Data: Parquet files in shuffled order, transformed in Ray tasks, split among the ranks, shuffled locally."""

import logging
from collections.abc import Iterator
from typing import Any

import ray
import ray.data
from ray.data import DataContext, ExecutionResources, FileShuffleConfig

from actors.contracts.context import LoaderContext, declare
from actors.workloads.pipeline import Pipeline, columns_of


class _Transform:
    """A function, as far as Ray can tell, that pickles as just its pipeline."""

    __name__ = "transform"

    def __init__(self, pipeline: Pipeline) -> None:
        self._pipeline = pipeline

    def __call__(self, table: Any) -> Any:
        return self._pipeline.arrays(columns_of(table))


def _configure(ctx: LoaderContext, cpus: int) -> None:
    settings = DataContext.get_current()
    settings.enable_progress_bars = False
    settings.execution_options.resource_limits = ExecutionResources.for_limits(cpu=cpus)
    if ctx.node_ids:
        settings.execution_options.label_selector = {"ray.io/node-id": f"in({','.join(ctx.node_ids)})"}


def _start_workers(pipeline: Pipeline, cpus: int) -> None:
    """A job's first tasks start Python and import our code. Forked workers never pay that, so it is off the clock."""
    transform = _Transform(pipeline)

    def touch(batch: Any) -> Any:
        import time

        assert transform
        time.sleep(0.05)
        return batch

    ray.data.range(cpus, override_num_blocks=cpus).map_batches(touch, batch_size=None).materialize()


class _Batches:
    def __init__(self, ctx: LoaderContext, rows: Any) -> None:
        self._ctx, self._rows, self._epoch = ctx, rows, 0

    def set_epoch(self, epoch: int) -> None:
        self._epoch = epoch

    def __iter__(self) -> Iterator[Any]:
        ctx = self._ctx
        batches = self._rows.iter_batches(
            batch_size=ctx.batch_size,
            drop_last=ctx.drop_last,
            prefetch_batches=ctx.options["prefetch_batches"],
            local_shuffle_buffer_size=max(ctx.options["shuffle_buffer"], ctx.batch_size) if ctx.shuffle else None,
            local_shuffle_seed=hash((ctx.seed, self._epoch, ctx.rank)) % (1 << 32),
        )
        return map(ctx.pipeline.tensors, batches)


def make(ctx: LoaderContext) -> Any:
    ray.init(ignore_reinit_error=True, log_to_driver=False, logging_level=logging.ERROR)
    shards = ctx.shards("parquet")
    cpus = ctx.world_size * max(ctx.num_workers, 1)
    _configure(ctx, cpus)

    def split() -> list[Any]:
        _start_workers(ctx.pipeline, cpus)
        rows = ray.data.read_parquet(shards, shuffle=FileShuffleConfig(seed=ctx.seed) if ctx.shuffle else None)
        rows = rows.map_batches(_Transform(ctx.pipeline), batch_size=ctx.batch_size, batch_format="pyarrow")
        return rows.streaming_split(ctx.world_size, equal=True) if ctx.world_size > 1 else [rows.iterator()]

    each = ctx.data.manifest.samples // ctx.world_size
    delivered = ctx.world_size * (each - each % ctx.batch_size * ctx.drop_last)
    loader = _Batches(ctx, ctx.share(split)[ctx.rank])
    return declare(loader, shuffles=ctx.shuffle, max_missing=ctx.data.manifest.samples - delivered)
