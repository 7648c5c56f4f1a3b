"""LitData, with every batch crossing in its pool of shared memory, and its TokensLoader for packed tokens."""

import os
from collections.abc import Iterator
from typing import Any

from litdata import StreamingDataLoader, StreamingDataset

from feedbench import LoaderContext, declare
from feedbench.helpers import for_litdata, worker_settings


class Loader(StreamingDataLoader):
    """The pool would transpose channels-last images, so they cross as they lie, and are finished here."""

    finish: Any

    def __iter__(self) -> Iterator[Any]:
        return (self.finish(batch) for batch in super().__iter__())

    def load_state_dict(self, obj: dict[str, Any]) -> None:
        super().load_state_dict(obj)
        self.dataset.current_epoch = obj["current_epoch"]  # or the next state is saved with the first epoch's order


def make(ctx: LoaderContext) -> Any:
    path, samples = ctx.path("litdata"), ctx.data.manifest.samples
    drop_last = ctx.drop_last or ctx.world_size > 1  # or the last rank gets all that is left over, and DDP hangs
    os.environ["LITDATA_POSIX_MAX_WORKERS"] = "0"  # or it may start fewer workers than it is asked for
    kind, source = StreamingDataset, for_litdata.source_of(path, ctx)
    collate: Any = ctx.pipeline.contiguous
    if ctx.data.is_in_place:
        kind = for_litdata.with_ids(StreamingDataset)
    elif ctx.options["token_loader"] and ctx.data.manifest.seq_len:
        source["item_loader"], collate = for_litdata.as_blocks(ctx)
    dataset = kind(
        **source,
        shuffle=ctx.shuffle,
        drop_last=drop_last,
        seed=ctx.seed,
        item_shuffle_window=ctx.options["item_shuffle_window"],
        max_pre_download=ctx.options["max_pre_download"],
        max_cache_size=ctx.options["max_cache_size"],
    )
    batch_size = min(ctx.batch_size, samples // ctx.world_size)  # or too little data would all be dropped
    loader = Loader(
        dataset,
        batch_size=batch_size,
        collate_fn=collate,
        backend=ctx.options["backend"],
        shm_coalesce_threshold_bytes=ctx.options["shm_coalesce_threshold_bytes"],
        **worker_settings(ctx),
    )
    loader.finish = ctx.pipeline.tensors
    dropped = samples % (ctx.world_size * batch_size) if drop_last else 0
    return declare(loader, shuffles=ctx.shuffle, max_missing=dropped)
