"""The doctor's trials. They take the same way through the ranks as a sweep's, with loaders whose results are known."""

import os
from collections.abc import Callable, Iterator
from typing import Any

from feedbench.actors import modalities
from feedbench.actors.contracts.job import Step
from feedbench.actors.contracts.modality import MODALITIES
from feedbench.actors.contracts.names import OWN_DATA
from feedbench.actors.contracts.record import TrialRecord
from feedbench.actors.contracts.reference import Reference
from feedbench.actors.contracts.trial import Cell, TrialSpec
from feedbench.analysis.health.check import Check
from feedbench.analysis.health.trials import clocks_check, failed_step, sleep_check
from feedbench.orchestrator.plan import references

GPU_MODEL = MODALITIES["text"].model
_LOADERS = "feedbench.actors.loaders.known"
_BATCH_SIZE, _SEQ_LEN = 64, 128  # a sweep's defaults
_CPU_STEP_MS = 10
_WINDOW_SECONDS, _LEAST_BATCHES = 1.5, 20
_STALL_SECONDS, _SET_UP_SECONDS = 30, 90

RunTrial = Callable[[TrialSpec], TrialRecord]


def preload(model: str | None) -> list[str]:
    return [_LOADERS, *(modalities.model_preload(model, trains=True) if model else ())]


def known_spec(name: str, loader: str, ranks: int, options: dict[str, Any], **more: Any) -> TrialSpec:
    shape = {"batch_size": _BATCH_SIZE, "num_workers": 0, "ranks": ranks}
    return TrialSpec(
        cell=Cell(name=f"doctor-{name}", loader=loader, dataset=OWN_DATA, options=options, **shape),
        options=options,
        repeat=0,
        loader=Reference(label=loader, source=_LOADERS, name=loader),
        data=None,
        samples=ranks * _BATCH_SIZE * options.get("batches", 1),
        epochs=1,
        stall_timeout=_STALL_SECONDS,
        set_up_timeout=_SET_UP_SECONDS,
        folder=os.getcwd(),
        python_path=references.python_path(),
        **more,
    )


def all_reduce_spec(name: str, ranks: int, nodes: int, on_gpu: bool) -> TrialSpec:
    return known_spec(name, "all_reduce", ranks, {}, step=Step(kind="none"), nodes=nodes, use_gpu=on_gpu)


def step_checks(run: RunTrial, model: str | None, on_gpu: bool) -> Iterator[Check]:
    """A loader of known pace proves the clocks. With a model, sleep:MS is then held against its real step."""

    def paced(name: str, step: Step, period: float, batches: int) -> TrialRecord:
        options = {"period_seconds": period, "batches": batches, "seq_len": _SEQ_LEN}
        with_model = {"model": modalities.model_reference(model), "needs_real_batch": True} if model else {}
        return run(
            known_spec(name, "paced", 1, options, step=step, use_gpu=on_gpu, **(with_model if step.has_model else {}))
        )

    if not model:
        period = 2 * _CPU_STEP_MS / 1000
        record = paced("clocks", Step(kind="sleep", sleep_ms=_CPU_STEP_MS), period, int(_WINDOW_SECONDS / period))
        yield clocks_check(record, period)
        yield Check("sleep", "skip", "With no GPU there is no real step to hold sleep:MS against.")
        return
    fed = paced("fed", Step(kind="train"), 0, _LEAST_BATCHES)
    if fed.error:
        yield failed_step(fed)
        return
    seconds = fed.ranks[0].step_alone_seconds or 0
    period = max(2 * seconds, 2 * _CPU_STEP_MS / 1000)
    batches = max(int(_WINDOW_SECONDS / period), _LEAST_BATCHES)
    starved = paced("starved", Step(kind="train"), period, batches)
    yield clocks_check(starved, period)
    if not starved.error:
        sleep = Step(kind="sleep", sleep_ms=round(1000 * seconds, 1))
        imitated = [paced("fed-sleep", sleep, 0, _LEAST_BATCHES), paced("starved-sleep", sleep, period, batches)]
        yield sleep_check([fed, starved], imitated)
