"""The timed loop. It drains the iterator, adds no prefetching, and does not trust len()."""

import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from feedbench.actors.contracts.record import RankEpoch, Stopped
from feedbench.actors.measure.steps import NoStep
from feedbench.actors.probe.batches import IdLog, largest_array
from feedbench.actors.probe.dataloader import WorkerWatch
from feedbench.actors.runtime.messages import COUNTERS, MARKS, SAMPLES, WAITED_MICROSECONDS


def set_epoch(loader: Any, epoch: int) -> None:
    batch_sampler = getattr(loader, "batch_sampler", None)
    samplers = getattr(loader, "sampler", None), batch_sampler, getattr(batch_sampler, "sampler", None)
    for owner in (loader, *samplers, getattr(loader, "dataset", None)):
        if callable(method := getattr(owner, "set_epoch", None)):
            method(epoch)
            return


def declared_batches(loader: Any) -> int | None:
    try:
        return len(loader)
    except Exception:  # a len() that raises is one that is not offered
        return None


def _layout(batch: Any) -> tuple[str | None, list[int]]:
    with suppress(Exception):  # a ragged tensor has no one shape, and each kind has its own way to say so
        if (array := largest_array(batch)) is not None:
            return str(array.dtype).removeprefix("torch."), list(map(int, array.shape[1:]))
    return None, []


@dataclass
class Loop:
    id_key: str
    samples: int
    step: NoStep = field(default_factory=NoStep)
    watch: WorkerWatch = field(default_factory=WorkerWatch)
    counters: Any = field(default_factory=lambda: [0] * COUNTERS)  # which the fork server reads
    at_end: Callable[[], object] = bool  # of an epoch, before the rank waits for the others' last steps
    layout: tuple[str | None, list[int]] | None = None  # the type and shape of a sample, in the first batch

    def epoch(
        self,
        loader: Iterable[Any],
        number: int | None,
        max_batches: int | None = None,
        after_step: Callable[[], Any] | None = None,
        stopped_by: Stopped = "deadline",
    ) -> RankEpoch:
        """Run epoch `number`, or with None whichever the loader is at. `after_step` may return True to stop it."""
        step, watch, counters, mark = self.step, self.watch, self.counters, self.step.clock.mark
        log, workers = IdLog(self.id_key), list[int]()
        stopped: Stopped = "drained"
        # No rank of a loader that ends delivers the whole data set several times over.
        endless = float("inf") if max_batches else 4 * self.samples + 1000
        delivered = batches = 0
        watch.reset()
        with step.epoch(), watch.watching():
            started, marks = time.time(), [mark()]
            if number is not None:
                set_epoch(loader, number)
            # Kept, so that an epoch that is cut short does not close the loader before its state is saved.
            self.iterator = iter(loader)
            on_host, now = type(marks[0]) is float, time.perf_counter
            asked = marks[0] if on_host else now()
            take_step = None if type(step) is NoStep else step
            for batch in self.iterator:
                arrived = mark()
                counters[MARKS] += 1
                delivered += (size := log.add(batch))
                counters[SAMPLES] += size
                # For the live figures only. A GPU's marks cannot be read yet, so there it is the host's wait.
                counters[WAITED_MICROSECONDS] += int(1e6 * ((arrived if on_host else now()) - asked))
                if take_step:
                    take_step(batch, arrived)
                finished = mark()
                asked = finished if on_host else now()
                marks += arrived, finished
                workers.append(watch.last)
                counters[MARKS] += 1
                batches += 1
                if not self.layout:
                    self.layout = _layout(batch)
                if after_step and after_step():
                    stopped = stopped_by
                    break
                if batches == max_batches:
                    stopped = "max_batches"
                    break
                if delivered > endless or batches > endless:
                    stopped = "endless"
                    break
            self.at_end()
        seconds = step.clock.seconds(marks)
        return RankEpoch(
            started=started,
            arrived=seconds[0::2],
            finished=seconds[1::2],
            sizes=np.array(log.sizes, np.int32),
            workers=np.array(workers, np.int16),
            ids=log.ids(),
            worker_batches=watch.made or None,
            declared_batches=declared_batches(loader),
            stopped=stopped,
            fetching=watch.fetching(),
        )
