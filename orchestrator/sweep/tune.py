"""Ray Tune runs the trials that a schedule asks for."""

import contextlib
import io
import logging
import warnings
from collections import deque
from collections.abc import Generator
from typing import Any, Protocol

import cloudpickle
import ray
from ray import tune
from ray.tune.search import Searcher

from feedbench.actors.contracts.trial import TrialSpec
from feedbench.actors.runtime.trainable import TuneTrial
from feedbench.actors.runtime.trial_task import SweepContext
from feedbench.analysis.stats.trials import TrialSummary
from feedbench.orchestrator.cluster import connection

# Yields the trials of a round, which may run side by side, and is sent their results.
Schedule = Generator[list[TrialSpec], list[TrialSummary], None]


class Watcher(Protocol):
    stopped: bool  # no further trial is to begin

    def started(self, spec: TrialSpec) -> None: ...

    def ended(self, spec: TrialSpec, unrecorded: str | None) -> TrialSummary:
        """`unrecorded` is why the trial has no record, if it has none."""


class _Rounds(Searcher):
    def __init__(self, schedule: Schedule, watcher: Watcher, context: SweepContext) -> None:
        super().__init__()
        self._schedule, self._watcher, self._context = schedule, watcher, context
        self._waiting: deque[TrialSpec] = deque()
        self._running: dict[str, TrialSpec] = {}
        self._results: Any = None

    def __getstate__(self) -> dict[str, Any]:
        return {}  # Tune saves its searcher, but a sweep is resumed from its own records

    def set_search_properties(self, *_: Any, **__: Any) -> bool:
        return True

    def suggest(self, trial_id: str) -> dict[str, Any] | str | None:
        if self._watcher.stopped:
            return Searcher.FINISHED
        while not self._waiting:
            if self._running:
                return None
            try:
                self._waiting.extend(self._schedule.send(self._results))
            except StopIteration:
                return Searcher.FINISHED
            self._results = []
        spec = self._running[trial_id] = self._waiting.popleft()
        self._watcher.started(spec)
        # The manifest is large and the same for many trials, so it travels once.
        return {"name": spec.name, "spec": cloudpickle.dumps(spec.model_copy(update={"data": None}))}

    def on_trial_complete(self, trial_id: str, result: dict[str, Any] | None = None, error: bool = False) -> None:
        unrecorded = result["unrecorded"] if result else "its Ray Tune actor was killed"
        spec = self._running.pop(trial_id)
        if unrecorded:  # it may still hold its nodes
            self._context.broker.release.remote(spec.name)
        self._results.append(self._watcher.ended(spec, unrecorded))

    def save(self, checkpoint_path: str) -> None:
        pass


def sweep(
    schedule: Schedule, context: SweepContext, run_folder: str, data: dict[str, Any], at_once: int, watcher: Watcher
) -> None:
    # A trial only waits for others, so it takes no CPU: on a small machine the ranks would wait for that forever.
    here = {"ray.io/node-id": ray.get_runtime_context().get_node_id()}
    bundle = tune.PlacementGroupFactory([{"CPU": 0, "memory": 1 << 20}], bundle_label_selector=[here])
    trainable = tune.with_resources(
        tune.with_parameters(TuneTrial, context=context, run_folder=run_folder, data=data), bundle
    )
    logging.getLogger("ray.tune").setLevel(logging.CRITICAL)
    with (
        connection.scratch_folder() as scratch,
        contextlib.redirect_stdout(io.StringIO()),
        warnings.catch_warnings(action="ignore"),
    ):
        tune.Tuner(
            trainable,
            tune_config=tune.TuneConfig(
                search_alg=_Rounds(schedule, watcher, context),
                num_samples=-1,
                max_concurrent_trials=at_once,
                reuse_actors=True,
                trial_name_creator=lambda trial: trial.config["name"],
                trial_dirname_creator=lambda trial: trial.trial_id,
            ),
            run_config=tune.RunConfig(
                storage_path=scratch, verbose=0, checkpoint_config=tune.CheckpointConfig(checkpoint_at_end=False)
            ),
        ).fit()
