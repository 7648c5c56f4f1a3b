"""feedbench's own loader, given the shared transform."""

from typing import Any

from feedbench import ArrowLoader, LoaderContext
from feedbench.helpers import worker_settings


def make(ctx: LoaderContext) -> Any:
    class Finished(ArrowLoader):
        def __iter__(self) -> Any:
            return map(ctx.pipeline.tensors, super().__iter__())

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
