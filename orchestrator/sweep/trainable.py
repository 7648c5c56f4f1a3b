"""The Ray Tune trial: one repeat of one cell."""

import pickle
from contextlib import suppress
from typing import Any

import ray
from ray import tune

from feedbench.actors.contracts.errors import UsageError
from feedbench.actors.contracts.record import TrialRecord, load_trial, save_trial
from feedbench.actors.contracts.trial import TrialSpec
from feedbench.actors.runtime.trial_runner import TrialFailed
from feedbench.actors.runtime.trial_task import SweepContext, run_trial
from feedbench.analysis.stats.trials import TrialSummary, summarise

ACTOR_KILLED = "one of the sweep's own Ray actors was killed"
_SILENT_SECONDS = 120  # beyond --stall-timeout, for the record to be stored


def unrecorded(spec: TrialSpec, cause: str, run_folder: str) -> TrialSummary:
    """For a trial that left no record of its own."""
    record = TrialRecord.of(spec, 0, error=spec.redact(cause), unfinished=True)
    with suppress(Exception):  # the same cause, most likely
        save_trial(run_folder, record)
    return summarise(record)


class TuneTrial(tune.Trainable):
    """Its actor is reused, so the work is a task under the trial's name: that is what the dashboard lists."""

    _error: str | None = None

    def setup(self, config: dict[str, Any], context: SweepContext, run_folder: str) -> None:
        self._context, self._run_folder = context, run_folder
        here = {"ray.io/node-id": ray.get_runtime_context().get_node_id()}
        self._task = ray.remote(num_cpus=0, max_retries=0, label_selector=here)(run_trial)

    def reset_config(self, new_config: dict[str, Any]) -> bool:
        self._error = None
        return True

    def step(self) -> dict[str, Any]:
        if self._error:  # a step later, since Tune's tools show a trial's config only with a result
            raise TrialFailed(self._error)
        broker, name = self._context.broker, self.config["name"]
        spec = pickle.loads(ray.get(broker.take.remote(f"spec {name}")))
        try:
            cause = self._run(spec)
        finally:  # its task may have died holding the nodes
            ray.get(broker.release.remote(name))  # raises once the sweep has been stopped, so that no record is made
        summary = unrecorded(spec, cause, self._run_folder) if cause else self._summarise(spec)
        ray.get(broker.keep.remote(f"summary {name}", pickle.dumps(summary)))
        self._error = summary.error
        return {
            "done": not summary.error,
            **summary.figures,
            "verdict": summary.audit.verdict,
            "shuffle_score": summary.audit.shuffle_score,
        }

    def _summarise(self, spec: TrialSpec) -> TrialSummary:
        try:
            return summarise(load_trial(self._run_folder, spec.name))
        except UsageError as error:
            return unrecorded(spec, f"its record could not be read: {error}", self._run_folder)

    def _run(self, spec: TrialSpec) -> str | None:
        """Why the trial left no record, if it left none."""
        task = self._task.options(name=spec.cell.name).remote(spec, self._context, self._run_folder)
        patience = spec.stall_timeout + _SILENT_SECONDS
        try:
            while not ray.wait([task], timeout=5)[0]:
                if ray.get(self._context.broker.silent_seconds.remote(spec.name)) > patience:
                    ray.cancel(task, force=True)
                    return f"its Ray task gave no sign of life for {patience:g} s"
            ray.get(task)
        except TrialFailed:
            pass
        except ray.exceptions.RayError as error:
            cause = getattr(error, "cause", error)
            if isinstance(cause, OSError):
                return f"its record could not be kept: {cause}"
            if isinstance(cause, ray.exceptions.RayActorError):
                return ACTOR_KILLED
            if isinstance(error, ray.exceptions.RayTaskError):
                return f"its Ray task failed: {type(cause).__name__}: {cause}"
            return f"its Ray task was killed ({type(error).__name__})"
        return None
