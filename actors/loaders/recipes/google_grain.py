"""Grain over ArrayRecord: a true permutation, with whole batches made in its threads or in its processes."""

import atexit
import gc
import weakref
from collections.abc import Iterator
from functools import partial
from itertools import islice
from typing import Any

import grain

from feedbench import LoaderContext, declare
from feedbench.helpers import arrays_of_records, pinned, rank_share

_MOST_EPOCHS = 100_000


class Loader:
    """One iterator goes through all epochs, since Grain spawns its processes anew for each that it makes."""

    def __init__(self, ctx: LoaderContext) -> None:
        self._ctx, self._epoch, self._done, self._restored = ctx, 0, 0, 0
        self._coming: int | None = None  # the iterator's next batch, counted over all epochs
        self._iterator: Any = None
        atexit.register(_close, weakref.ref(self))
        source = grain.sources.ArrayRecordDataSource(ctx.shards("array_record"), {"index_storage_option": "in_memory"})
        records = grain.MapDataset.source(source)
        mine, self.left_out = rank_share(ctx)
        records = (records.shuffle(ctx.seed) if ctx.shuffle else records)[mine]
        self._batches = records.batch(
            ctx.batch_size, batch_fn=partial(arrays_of_records, ctx.data.manifest, ctx.pipeline)
        )

    def _from(self, first: int) -> Any:
        batches, options = self._batches.repeat(self._epoch + _MOST_EPOCHS)[first:], self._ctx.options
        workers, ahead = self._ctx.num_workers, options["prefetch_factor"]
        if workers and options["backend"] == "process":
            in_turn = batches.to_iter_dataset(grain.ReadOptions(num_threads=0, prefetch_buffer_size=0))
            return in_turn.mp_prefetch(grain.MultiprocessingOptions(workers, per_worker_buffer_size=ahead))
        return batches.to_iter_dataset(grain.ReadOptions(num_threads=workers, prefetch_buffer_size=ahead * workers))

    def __len__(self) -> int:
        return len(self._batches)

    def set_epoch(self, epoch: int) -> None:
        if epoch != self._epoch:
            self._epoch, self._done, self._restored = epoch, 0, 0

    def __iter__(self) -> Iterator[Any]:
        self._done, self._restored = self._restored, 0
        if self._coming != (first := self._epoch * len(self) + self._done):
            self._iterator, self._coming = iter(self._from(first)), first
        for arrays in islice(self._iterator, len(self) - self._done):
            self._done, self._coming = self._done + 1, self._coming + 1
            yield pinned(self._ctx, self._ctx.pipeline.tensors(arrays))

    def state_dict(self) -> dict[str, int]:
        return {"epoch": self._epoch, "batches": self._done, "ranks": self._ctx.world_size}

    def load_state_dict(self, state: dict[str, int]) -> None:
        if state["ranks"] != self._ctx.world_size:
            raise ValueError(f"this state is for {state['ranks']} ranks, and there are {self._ctx.world_size}")
        self._epoch, self._done, self._restored = state["epoch"], state["batches"], state["batches"]


def _close(loader: Any) -> None:
    """Left until the interpreter ends, Grain's processes leak their shared memory."""
    if (alive := loader()) is not None and alive._iterator:
        alive._iterator.close()
        alive._iterator = alive._coming = None
        gc.collect()


def make(ctx: LoaderContext) -> Any:
    loader = Loader(ctx)
    return declare(loader, shuffles=ctx.shuffle, max_missing=loader.left_out)
