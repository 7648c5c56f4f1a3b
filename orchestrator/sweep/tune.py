"""Ray Tune runs the trials that a schedule asks for."""

import contextlib
import io
import logging
import os
import pickle
import warnings
from collections import deque
from typing import Any, Protocol

import ray
from ray import tune
from ray.tune.logger import JsonLoggerCallback
from ray.tune.search import Searcher

from feedbench.actors.contracts.trial import TrialSpec
from feedbench.actors.runtime.trial_task import SweepContext
from feedbench.analysis.stats.trials import TrialSummary
from feedbench.orchestrator.sweep.schedule import Schedule
from feedbench.orchestrator.sweep.trainable import ACTOR_KILLED, TuneTrial, unrecorded


class Watcher(Protocol):
    folder: str
    stopped: bool  # no further trial is to begin

    def started(self, spec: TrialSpec) -> None: ...

    def ended(self, trial: TrialSummary) -> TrialSummary: ...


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
        self._ask(self._context.broker.keep.remote(f"spec {spec.name}", pickle.dumps(spec)))
        return spec.cell.model_dump() | {
            "name": spec.name,
            "repeat": spec.repeat,
            "screening": spec.screening,
            "probe": spec.probe,
        }

    def on_trial_complete(self, trial_id: str, result: dict[str, Any] | None = None, error: bool = False) -> None:
        spec, broker = self._running.pop(trial_id), self._context.broker
        if parcel := self._ask(broker.take.remote(f"summary {spec.name}")):
            summary = pickle.loads(parcel)
        else:
            broker.release.remote(spec.name)
            summary = unrecorded(spec, ACTOR_KILLED, self._watcher.folder)
        self._results.append(self._watcher.ended(summary))

    def _ask(self, call: Any) -> Any:
        try:
            return ray.get(call)
        except ray.exceptions.RayActorError:  # without the broker no trial can run
            self._watcher.stopped = True

    def save(self, checkpoint_path: str) -> None:
        pass


def sweep(schedule: Schedule, context: SweepContext, at_once: int, watcher: Watcher, experiment: str) -> None:
    """Tune keeps its state and results in the local folder `experiment`."""
    # A trial only waits for others, so it takes no CPU: on a small machine the ranks would wait for that forever.
    here = {"ray.io/node-id": ray.get_runtime_context().get_node_id()}
    bundle = tune.PlacementGroupFactory([{"CPU": 0, "memory": 1 << 20}], bundle_label_selector=[here])
    trainable = tune.with_parameters(TuneTrial, context=context, run_folder=watcher.folder)
    logging.getLogger("ray.tune").setLevel(logging.CRITICAL)
    with contextlib.redirect_stdout(io.StringIO()), warnings.catch_warnings(action="ignore"):
        tune.Tuner(
            tune.with_resources(trainable, bundle),
            tune_config=tune.TuneConfig(
                search_alg=_Rounds(schedule, watcher, context),
                num_samples=-1,
                max_concurrent_trials=at_once,
                reuse_actors=True,
                trial_name_creator=lambda trial: trial.config["name"],
                trial_dirname_creator=lambda trial: trial.config["name"],
            ),
            run_config=tune.RunConfig(
                name=os.path.basename(experiment),
                storage_path=os.path.dirname(experiment),
                verbose=0,
                callbacks=[JsonLoggerCallback()],
                checkpoint_config=tune.CheckpointConfig(checkpoint_at_end=False),
            ),
        ).fit()
