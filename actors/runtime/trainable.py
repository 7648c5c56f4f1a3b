"""The Ray Tune trial."""

from typing import Any

import cloudpickle
import ray
from ray import tune

from feedbench.actors.contracts.trial import TrialSpec
from feedbench.actors.runtime.trial_runner import TrialFailed
from feedbench.actors.runtime.trial_task import SweepContext, run_trial

_SILENT_SECONDS = 120  # beyond --stall-timeout, for the record to be stored


class TuneTrial(tune.Trainable):
    """Its actor is reused, so the work is a task under the trial's name: that is what the dashboard lists."""

    def setup(self, config: dict[str, Any], context: SweepContext, run_folder: str, data: dict[str, Any]) -> None:
        self._context, self._run_folder, self._data = context, run_folder, data
        here = {"ray.io/node-id": ray.get_runtime_context().get_node_id()}
        self._task = ray.remote(num_cpus=0, max_retries=0, label_selector=here)(run_trial)

    def reset_config(self, new_config: dict[str, Any]) -> bool:
        return True

    def step(self) -> dict[str, Any]:
        spec = cloudpickle.loads(self.config["spec"])
        spec = spec.model_copy(update={"data": self._data[spec.cell.dataset]})
        return {"done": True, "unrecorded": self._run(spec)}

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
                return "one of the sweep's own Ray actors was killed"
            if isinstance(error, ray.exceptions.RayTaskError):
                return f"its Ray task failed: {type(cause).__name__}: {cause}"
            return f"its Ray task was killed ({type(error).__name__})"
        return None
