"""The timed loop. It drains the iterator, adds no prefetching, and does not trust len()."""

import math
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from feedbench.actors.contracts.observed import UNBOUNDED_SECONDS, Stopped
from feedbench.actors.contracts.record import RankEpoch
from feedbench.actors.measure.steps import NoStep
from feedbench.actors.probe.batches import largest_array
from feedbench.actors.probe.probe import Probe
from feedbench.actors.probe.setup import length_of
from feedbench.actors.runtime.counters import COUNTERS, MARKS, SAMPLES, WAITED_MICROSECONDS


def epoch_owner(loader: Any) -> tuple[Any, Any]:
    """Which of a loader, its sampler and its data set is told the epoch, by name; or two Nones."""
    batch_sampler = getattr(loader, "batch_sampler", None)
    samplers = getattr(loader, "sampler", None), batch_sampler, getattr(batch_sampler, "sampler", None)
    owners = (
        ("loader", loader),
        *(("sampler", each) for each in samplers),
        ("dataset", getattr(loader, "dataset", None)),
    )
    return next((each for each in owners if callable(getattr(each[1], "set_epoch", None))), (None, None))


def set_epoch(loader: Any, epoch: int) -> None:
    name, owner = epoch_owner(loader)
    if name:
        owner.set_epoch(epoch)


def _layout(batch: Any) -> tuple[str | None, list[int]]:
    with suppress(Exception):  # a ragged tensor has no one shape, and each kind has its own way to say so
        if (array := largest_array(batch)) is not None:
            return str(array.dtype).removeprefix("torch."), list(map(int, array.shape[1:]))
    return None, []


@dataclass
class Loop:
    probe: Probe
    samples: int | None
    step: NoStep = field(default_factory=NoStep)
    counters: Any = field(default_factory=lambda: [0] * COUNTERS)  # which the fork server reads
    at_end: Callable[[], object] = bool  # of an epoch, before the rank waits for the others' last steps
    layout: tuple[str | None, list[int]] | None = None  # the type and shape of a sample, in the first batch

    def epoch(
        self,
        loader: Iterable[Any],
        number: int | None,
        max_batches: int | None = None,
        after_step: Callable[[], Any] | None = None,
        stopped_by: Stopped | None = "deadline",
    ) -> RankEpoch:
        """Run epoch `number`, or with None whichever the loader is at.

        `after_step` may return True to stop it, and is trusted to in the end unless `stopped_by` is None.
        """
        step, probe, counters, mark = self.step, self.probe, self.counters, self.step.clock.mark
        watch, workers = probe.watch, list[int]()
        stopped: Stopped = "drained"
        # No rank of a loader that ends delivers the whole data set several times over.
        endless = math.inf if max_batches or (after_step and stopped_by and not self.samples) else 0
        delivered = batches = 0
        with step.epoch(), probe.epoch(loader):
            log, tokens = probe.ids, probe.tokens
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
                if probe.looks_at_contents:
                    probe.look_at(batch, size)
                if batches >= tokens.next_batch:
                    tokens.add(batch, batches)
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
                if after_step and after_step() and stopped_by:
                    stopped = stopped_by
                    break
                if batches == max_batches:
                    stopped = "max_batches"
                    break
                if delivered > endless or batches > endless:
                    if length := self.samples or probe.length(size):
                        endless = 4 * length + 1000
                    if probe.samples_read(max(delivered, batches)) > endless > 0:
                        stopped = "endless"
                        break
                    if not length and time.time() > started + UNBOUNDED_SECONDS:
                        stopped = "unbounded"
                        break
            self.at_end()
        seconds = step.clock.seconds(marks)
        return RankEpoch(
            started=started,
            arrived=seconds[0::2],
            finished=seconds[1::2],
            workers=np.array(workers, np.int16),
            worker_batches=watch.made if any(watch.made) else None,
            declared_batches=length_of(loader),
            stopped=stopped,
            fetching=watch.fetching(),
            **probe.notes(stopped == "drained"),
        )
