"""What is done with each batch: nothing, a sleep, a forward pass, or a whole training step."""

import inspect
import math
import statistics
import time
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from feedbench.actors.compat import torch as torch_compat
from feedbench.actors.contracts.context import LoaderContext
from feedbench.actors.contracts.names import TINY_MODEL
from feedbench.actors.contracts.trial import TrialSpec
from feedbench.actors.measure.clocks import Clock, CudaClock, HostClock
from feedbench.actors.runtime.process_group import Peers

_TIMED_ALONE_SECONDS = 0.4
_map_nested = torch_compat.tensor_mapper()


class NoStep:
    clock: Clock = HostClock()
    alone_seconds: float | None = None  # what a step takes when its batch is already there

    def epoch(self) -> AbstractContextManager[Any]:
        """Around an epoch's steps. On leaving it, a rank that has run out of batches keeps the others company."""
        return nullcontext()

    def __call__(self, batch: Any, arrived: Any) -> None:
        pass


class SleepStep(NoStep):
    """Stands in for an accelerator under DDP: the step ends a fixed time after the last rank has its batch."""

    def __init__(self, seconds: float, peers: Peers) -> None:
        self.alone_seconds = self._seconds = seconds
        self._peers = peers

    @contextmanager
    def epoch(self) -> Iterator[None]:
        # Nodes' clocks differ, so the ranks tell each other times since this moment, which they have just met for.
        self._origin, self._late = time.perf_counter(), 0.0
        yield
        while self._peers.meet(-math.inf) > -math.inf:
            pass

    def __call__(self, batch: Any, arrived: Any) -> None:
        # A sleep always overruns a little, which an accelerator does not: the next is shortened by as much.
        # The meeting lies within the sleep, so it costs nothing either.
        end = self._origin + self._peers.meet(arrived - self._late - self._origin) + self._seconds
        time.sleep(max(end - time.perf_counter(), 0))
        self._late = min(max(time.perf_counter() - end, 0), self._seconds)


class ModelStep(NoStep):
    def __init__(self, model: nn.Module, device: torch.device, train: bool, peers: Peers) -> None:
        self._device, self._train, self._peers = device, train, peers
        on_gpu = device.type == "cuda"
        self.clock = CudaClock() if on_gpu else HostClock()
        self._model = model.to(device).train(train)
        has_bfloat16 = not on_gpu or torch.cuda.is_bf16_supported(including_emulation=False)
        self._precision = torch.autocast(device.type, torch.bfloat16 if has_bfloat16 else torch.float16, on_gpu)
        self._joins = train and peers.count > 1
        if train:
            # Unfused, the scaler would wait for the GPU in each step, and so would syncing buffers under join().
            self._scaler = torch.amp.GradScaler(device.type, enabled=not has_bfloat16)
            self._optimiser = torch.optim.AdamW(self._model.parameters(), lr=1e-4, fused=True)
            with warnings.catch_warnings(action="ignore"):  # the setting's new name is unknown to older torch
                self._model = DistributedDataParallel(
                    self._model, broadcast_buffers=False, gradient_as_bucket_view=True
                )
        torch.backends.cudnn.benchmark = False  # it would search again, on the clock, at each short batch

    def epoch(self) -> AbstractContextManager[Any]:
        return self._model.join() if self._joins else nullcontext()  # type: ignore[operator]

    def __call__(self, batch: Any, arrived: Any) -> None:
        if self._device.type == "cuda":
            batch = _map_tensors(lambda tensor: tensor.to(self._device, non_blocking=True), batch)
        with self._precision, torch.set_grad_enabled(self._train):
            output = self._model(batch)
        if self._train:
            self._scaler.scale(_loss(output)).backward()
            self._scaler.step(self._optimiser)
            self._scaler.update()
            self._optimiser.zero_grad()

    def warm(self, batch: Any, timed_for: float) -> None:
        """Let kernels load and DDP settle its buckets, then time the step with no loader in the way."""
        if self._device.type == "cuda":  # a loader may deliver on the device already
            batch = _map_tensors(lambda tensor: tensor.pin_memory() if tensor.is_cpu else tensor, batch)
        self._replay(batch, 2)
        seconds = self._replay(batch, 8 if self._device.type == "cuda" else 3)
        if more := int(self._peers.meet(min(timed_for // statistics.median(seconds), 200))):
            seconds += self._replay(batch, more)
        self.alone_seconds = statistics.median(seconds)

    def _replay(self, batch: Any, steps: int) -> list[float]:
        marks = [self.clock.mark()]
        with self.epoch():
            for _ in range(steps):
                self(batch, None)
                marks.append(self.clock.mark())
        return np.diff(self.clock.seconds(marks), prepend=0).tolist()


def _map_tensors(function: Callable[[torch.Tensor], torch.Tensor], batch: Any) -> Any:
    """A tokenizer's batch is a mapping that torch would not look into."""
    return _map_nested(function, dict(batch) if isinstance(batch, Mapping) else batch)


def _loss(output: Any) -> torch.Tensor:
    loss = output.get("loss") if isinstance(output, Mapping) else getattr(output, "loss", output)
    if not isinstance(loss, torch.Tensor):
        raise TypeError(f"the model returned a {type(output).__name__}, where it must return its loss")
    return loss.float().mean() if loss.ndim else loss


def make_step(spec: TrialSpec, ctx: LoaderContext, peers: Peers, real_batch: Any) -> NoStep:
    if spec.step.kind == "sleep":
        return SleepStep(spec.step.sleep_ms / 1000, peers)
    if not spec.model:
        return NoStep()
    make = spec.model.load()
    parameters = inspect.signature(make).parameters.values()
    wants_context = any(p.default is p.empty and p.kind <= p.POSITIONAL_OR_KEYWORD for p in parameters)
    model = make(ctx) if wants_context else make()
    if not isinstance(model, nn.Module):
        raise TypeError(f"--model {spec.model.label} returned a {type(model).__name__}, not a torch.nn.Module")
    step = ModelStep(model, ctx.device, spec.step.kind == "train", peers)
    batch = real_batch if spec.needs_real_batch else ctx.pipeline.example(ctx.batch_size)
    step.warm(batch, 0 if spec.model.label == TINY_MODEL else _TIMED_ALONE_SECONDS)
    return step
