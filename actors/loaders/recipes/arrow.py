"""feedbench's own loader, given the shared transform."""

from typing import Any

from feedbench import ArrowLoader, LoaderContext
from feedbench.helpers import worker_settings


def make(ctx: LoaderContext) -> Any:
    class Finished(ArrowLoader):
        _lends_bytes = ctx.pipeline.takes_views

        def _finish(self, batch: Any) -> Any:
            return ctx.pipeline.tensors(batch)

    return Finished(
        ctx.path("arrow"),
        ctx.batch_size,
        shuffle=ctx.shuffle,
        seed=ctx.seed,
        drop_last=ctx.drop_last,
        transform=ctx.pipeline.arrays,
        rank=ctx.rank,
        world_size=ctx.world_size,
        **worker_settings(ctx),
    )
