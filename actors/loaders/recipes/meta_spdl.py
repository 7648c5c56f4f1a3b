"""SPDL's pipeline, with a whole batch in each task. It has no format, so it is given feedbench's reader of Arrow."""

import multiprocessing
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from typing import Any

from spdl.pipeline import PipelineBuilder

from feedbench import LoaderContext, declare
from feedbench.helpers import RandomBatches, arrow_reader, pinned

_in_this_worker: list[Callable[[Any], Any]] = []


def _load_in_a_worker(ids: Any) -> Any:
    return _in_this_worker[0](ids)


class Loader:
    def __init__(self, ctx: LoaderContext) -> None:
        self._ctx, self.sampler, self._processes = ctx, RandomBatches(ctx), None
        self._read = arrow_reader(ctx.path("arrow"), ctx.pipeline.takes_views)
        if ctx.num_workers and ctx.options["backend"] == "process":
            forking = multiprocessing.get_context("fork")
            self._processes = ProcessPoolExecutor(ctx.num_workers, forking, _in_this_worker.append, (self._load,))
            self._processes.submit(int).result()  # which forks them all, before the pipeline has threads

    def _load(self, ids: Any) -> Any:
        return self._ctx.pipeline.arrays(self._read(ids))

    def __len__(self) -> int:
        return len(self.sampler)

    def __iter__(self) -> Iterator[Any]:
        ctx, workers = self._ctx, max(self._ctx.num_workers, 1)
        load = _load_in_a_worker if self._processes else self._load
        stages = (
            PipelineBuilder[Any, Any]()
            .add_source(self.sampler)
            .pipe(
                load,
                concurrency=workers,
                executor=self._processes,
                output_order="completion" if ctx.shuffle else "input",
            )
            .add_sink(ctx.options["prefetch_factor"] * workers)
            .build(num_threads=workers, max_failures=0, use_thread_output_queue=True)  # or it skips a batch that fails
        )
        with stages.auto_stop():
            for arrays in stages:
                yield pinned(ctx, ctx.pipeline.tensors(arrays))


def make(ctx: LoaderContext) -> Any:
    loader = Loader(ctx)
    return declare(loader, shuffles=ctx.shuffle, max_missing=loader.sampler.left_out)
