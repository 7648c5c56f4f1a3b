"""What to change in a watched loader. Each gain is the most that the record allows, and `tune` measures it."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from statistics import median

from feedbench.actors.contracts.names import RECIPE_STEPS
from feedbench.actors.contracts.observed import LoaderSettings
from feedbench.analysis.stats.stages import StageShare
from feedbench.analysis.text import count, duration
from feedbench.analysis.watch.pace import Pace

_WORTH_IT = 1.03
_FORK = 'multiprocessing_context="fork"'
_HEADROOM = 1.15  # of workers, over what just keeps up


@dataclass(frozen=True)
class Change:
    kind: str
    text: str
    most_gain: float | None
    num_workers: int | None = None


@dataclass(frozen=True)
class Costs:
    """Of one batch, in seconds."""

    making: float  # less any wait for a core
    queued: float
    cpu: float  # all that the loader takes, the rank's share too
    taking: float  # the rank's share


class Changes:
    def __init__(
        self,
        pace: Pace,
        costs: Costs,
        stages: list[StageShare],
        settings: LoaderSettings,
        cores: float,
        ranks: list[int],
    ) -> None:
        """`cores` are one rank's share of its node's."""
        self._pace, self._costs, self._stages, self._settings = pace, costs, stages, settings
        self._cores, self._ranks, self._workers = cores, ranks, settings.num_workers
        self._step = pace.step_seconds
        self._period = self._step + pace.steady_wait_seconds
        self._is_outrun = not self._workers or (costs.making + costs.queued) / self._workers > 0.9 * self._step

    def ranked(self, has_idle_workers: bool, on_gpu: bool) -> list[Change]:
        found = [*self._fork_server(), *self._start_up(), *self._slow_rank(), *self._hand_over_or_bursts()]
        if self._is_outrun and self._costs.making:
            found += [*([] if has_idle_workers else self._workers_or_cores()), *self._slowest_stage()]
        found = sorted(
            (each for each in found if (each.most_gain or 0) >= _WORTH_IT), key=lambda each: -(each.most_gain or 0)
        )
        if on_gpu and not self._settings.pin_memory:
            text = (
                "Set pin_memory=True, and copy with non_blocking=True. A copy from unpinned memory makes the host wait "
                "for the GPU, and its time counts as the step's here"
            )
            found.append(Change("pin_memory", text, None))
        return found

    def _gain(self, period: float) -> float:
        """If a batch came so often, once a pass is under way."""
        pace = self._pace
        return pace.going_seconds / (
            pace.going_seconds - pace.batches * (self._period - min(max(period, self._step), self._period)) or 1
        )

    def _gain_without(self, share: float) -> float:
        in_rank = self._costs.making + self._costs.queued
        return self._gain(self._period - share * (self._period if self._workers else in_rank))

    def _fork_server(self) -> Iterator[Change]:
        pace = self._pace
        if self._workers and self._settings.uses_fork_server and pace.once_seconds > self._costs.making + 0.5:
            text = (
                f"For short runs, set {_FORK}: Python's fork server imports your script anew, and the first batch "
                f"took {duration(pace.first_batch_seconds)}"
            )
            yield Change("start_method", text, pace.seconds / pace.going_seconds)

    def _start_up(self) -> Iterator[Change]:
        pace, settings = self._pace, self._settings
        if not self._workers or settings.persistent_workers or pace.passes < 2:
            return
        each = (pace.start_seconds - pace.first_batch_seconds) / (pace.passes - 1)
        saved = max(each - self._costs.making, 0) * (pace.passes - 1)
        text = f"Set persistent_workers=True: each later pass waited {duration(each)} for its first batch"
        if settings.is_stream:
            text += ". They keep their copy of the data set, so audit that its order still changes"
        yield Change("persistent_workers", text, pace.going_seconds / (pace.going_seconds - saved))

    def _slow_rank(self) -> Iterator[Change]:
        *others, most = sorted(waits := self._pace.wait_seconds)
        if others and most > 2.5 * median(others):
            text = (
                f"Look at rank {self._ranks[waits.index(most)]}: its shards, its node's disk, and what else runs there"
            )
            yield Change("slow_rank", text, self._pace.seconds / (self._pace.seconds - most + median(others)))

    def _hand_over_or_bursts(self) -> Iterator[Change]:
        taking, wait = self._costs.taking, self._pace.steady_wait_seconds
        if self._workers and taking >= wait / 3:
            text = (
                f"Use fewer tensors and Python objects in a batch: the training process spends {duration(taking)} on "
                "taking each from its worker"
            )
            yield Change("hand_over", text, self._gain(self._period - taking))
        elif not self._is_outrun and self._costs.making and self._pace.batches > 4 * self._pace.passes * self._workers:
            depth = 4 * (self._settings.prefetch_factor or 2)
            text = f"Set prefetch_factor={depth}: the workers keep up on average, but not with their slowest batches"
            yield Change("prefetch_factor", text, self._gain(self._step))

    def _workers_or_cores(self) -> Iterator[Change]:
        costs, step = self._costs, max(self._step, 1e-6)
        best = max(step, costs.cpu / self._cores)
        wanted = math.ceil(costs.making * _HEADROOM / step if best == step else costs.making / best - 0.1)
        wanted = min(wanted, max(8 * math.ceil(self._cores), self._workers))
        has_cores = costs.queued < costs.making / 3
        if wanted > self._workers and (has_cores or not self._workers):
            text = f"Set num_workers={wanted}, from {self._workers}: a batch takes {duration(costs.making)} to make"
            text += f", and a step {duration(step)}"
            if not self._workers and self._settings.uses_fork_server:
                text += f". Add {_FORK}, or Python pickles the data set, which fails on a lambda"
            yield Change("num_workers", text, self._gain(max(best, costs.making / wanted)), wanted)
        elif not has_cores and best == step:
            text = (
                f"Free the node's cores: the workers waited for one {costs.queued / (costs.making + costs.queued):.0%} "
                "of their time, though it has enough for them"
            )
            yield Change("busy_cores", text, self._gain(step))
        elif best > step:
            text = (
                f"Give each rank {count(math.ceil(costs.cpu / step), 'core')}, and as many workers: it has "
                f"{self._cores:.3g}"
            )
            # Where the step is next to nothing, as in a loop that only reads, no node would do.
            yield Change("cores", text, self._gain(step) if costs.cpu / step <= 64 else None)

    def _slowest_stage(self) -> Iterator[Change]:
        steps = set(self._settings.transform)
        if "RandomResizedCrop" in steps and steps <= set(RECIPE_STEPS) and not self._settings.is_stream:
            share = sum(each.share for each in self._stages if each.kind in ("step", "collating", "hand-over"))
            share += sum(each.share for each in self._stages if each.kind == "decoding") / 2
            text = (
                "Use feedbench.transforms.Recipe: the same pixels, decoded only to the crop and uint8 until on "
                "the device"
            )
            yield Change("transform", text, self._gain_without(share))
        elif stage := next((each for each in self._stages if each.kind != "hand-over"), None):
            remedy = {
                "reading": "Use faster or nearer storage, or a format that is cheaper to parse",
                "decoding": "Store the images smaller, or in a format that is cheaper to decode",
            }.get(
                stage.kind,
                f"Make {stage.name}{f' ({stage.where})' if stage.where else ''} cheaper, or do its work once",
            )
            text = (
                f"{remedy}: {'it' if stage.kind not in ('reading', 'decoding') else stage.kind} takes "
                f"{stage.share:.0%} of a batch's time"
            )
            yield Change("stage", text, self._gain_without(stage.share))
