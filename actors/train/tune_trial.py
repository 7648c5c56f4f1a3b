"""The Ray Tune trial."""

from typing import Any

import cloudpickle
import ray
from ray import tune

from actors.train.conductor import TrialFailed
from actors.train.trial_task import Venue, run_trial


class TuneTrial(tune.Trainable):
    """Its actor is reused, so the work is a task under the trial's name: that is what the dashboard lists."""

    def setup(self, config: dict[str, Any], venue: Venue, data: dict[str, Any]) -> None:
        self._venue, self._data = venue, data
        here = {"ray.io/node-id": ray.get_runtime_context().get_node_id()}
        self._task = ray.remote(num_cpus=0, max_retries=0, label_selector=here)(run_trial)

    def reset_config(self, new_config: dict[str, Any]) -> bool:
        return True

    def step(self) -> dict[str, Any]:
        spec = cloudpickle.loads(self.config["spec"])
        spec = spec.model_copy(update={"data": self._data[spec.cell.dataset]})
        unrecorded = ""
        try:
            ray.get(self._task.options(name=spec.cell.name).remote(spec, self._venue))
        except TrialFailed:
            pass
        except ray.exceptions.RayError as error:
            cause = getattr(error, "cause", error)
            unrecorded = f"{type(cause).__name__}: {cause}"
        return {"done": True, "unrecorded": unrecorded}
