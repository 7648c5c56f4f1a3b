"""Ray Core, Ray Train and Ray Data."""

import importlib
import os
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from functools import partial
from typing import Any

from feedbench.actors import compat

_private = partial(compat.private, "ray")
_QUICK_WORKER = os.path.join(os.path.dirname(__file__), "ray_worker.py")


def _replace(stack: ExitStack, owner: str, name: str, value: Any) -> None:
    stack.enter_context(compat.replaced("ray", _private(owner), name, value))


def _nothing(*_: Any, **__: Any) -> None:
    pass


def keep_out_of_the_driver(stack: ExitStack) -> None:
    """Ray would print its workers' logs, and take SIGTERM over: for a crash dump, and to exit with no results."""
    _replace(stack, "ray._private.worker", "_worker_logs_enabled", False)
    _replace(stack, "ray._private.ray_constants", "RAY_DISABLE_FAILURE_SIGNAL_HANDLER", True)
    _replace(stack, "ray._private.utils", "set_sigterm_handler", _nothing)


def init_on_loopback(stack: ExitStack, folder: str, preload: Sequence[str], **options: Any) -> None:
    """A Ray that contacts nothing, and takes its token from the environment as it now is.

    This process imports `preload` while the raylet starts.
    """
    import ray

    start_raylet = _private("ray._private.node:Node.start_ray_processes")

    def start_and_wait(node: Any) -> None:  # Ray itself would look for the raylet only once a second
        start_raylet(node)
        for module in preload:
            importlib.import_module(module)
        with suppress(TimeoutError):
            _private("ray._private.services:wait_for_node")(node.gcs_address, node.plasma_store_socket_name, 5)

    (tokens := _private("ray._raylet:AuthenticationTokenLoader").instance()).reset_cache()
    stack.callback(tokens.reset_cache)
    _replace(stack, "ray._private.ray_constants", "ENABLE_RAY_CLUSTER", False)  # read when Ray was imported
    # Even without a dashboard Ray starts its server, which asks the clouds' metadata addresses, and an autoscaler.
    # Nobody reads what the log monitor forwards, and with the dashboard's libraries "missing" none is imported.
    with ExitStack() as starting:
        for service in ("start_api_server", "start_monitor", "start_log_monitor"):
            _replace(starting, "ray._private.node:Node", service, _nothing)
        _replace(starting, "ray._private.node:Node", "start_ray_processes", start_and_wait)
        _replace(starting, "ray._private.utils", "get_dashboard_dependency_error", ImportError)
        os.environ["FEEDBENCH_RAY_SETUP_WORKER"] = _private("ray._private.workers.setup_worker").__file__
        _replace(starting, "ray._private.ray_constants", "SETUP_WORKER_FILENAME", _QUICK_WORKER)
        ray.init(address="local", include_dashboard=False, _node_ip_address="127.0.0.1", _temp_dir=folder, **options)


def session_folder() -> str:
    return _private("ray._private.worker:global_worker.node.get_session_dir_path")()


def free(resource: str) -> dict[str, float]:
    """How much of a resource no task, actor or placement group holds, by node."""
    available = _private("ray._private.state:available_resources_per_node")()
    return {node_id: has.get(resource, 0) for node_id, has in available.items()}


def trainer_without(needless: set[str]) -> Any:
    """Ray Train's plain trainer, less the default callbacks of these names."""
    base = _private("ray.train.v2.api.data_parallel_trainer:DataParallelTrainer")
    defaults = compat.part_of("ray", base, "_create_default_callbacks")

    def others(trainer: Any) -> list[Any]:
        return [callback for callback in defaults(trainer) if type(callback).__name__ not in needless]

    return type("Trainer", (base,), {"_create_default_callbacks": others})


def start_trains_coordinator() -> Any:
    """Ray Train's controller would start it only once it is up itself, and wait for it before it starts a worker."""
    return _private(
        "ray.data._internal.cluster_autoscaler.default_autoscaling_coordinator:get_or_create_autoscaling_coordinator"
    )()


def start_datas_statistics() -> Any:
    """One actor for the whole cluster, which Ray Data's first data set would wait for."""
    return _private("ray.data._internal.stats:get_or_create_stats_actor")()


def data_epoch() -> int:
    """In a Ray Data task: how often its data set has been executed, which also reseeds the shuffle of the files."""
    from ray.data import DataContext

    return compat.part_of("ray", DataContext.get_current(), "_execution_idx")


def start_data_workers(code: Any, count: int) -> None:
    """A job's first tasks start Python and import `code`. Forked workers never pay that, so it is done beforehand."""
    import gc
    import pickle

    import cloudpickle
    import ray.data

    def load(pickled: bytes) -> None:  # it takes long enough for the next task to need a worker of its own
        gc.disable()  # as in the fork server, so that these workers' collectors have no more to walk than the others'
        pickle.loads(pickled)
        gc.freeze()
        gc.enable()

    nodes = ray.data.DataContext.get_current().execution_options.label_selector
    task, pickled = ray.remote(load).options(label_selector=nodes), cloudpickle.dumps(code)
    started = [task.remote(pickled) for _ in range(count)]
    started.append(start_datas_statistics().__ray_ready__.remote())
    ray.data.range(1).materialize()  # which imports its planner here
    ray.get(started)


class RowPlaces:
    """From `include_row_hash` back to a row's place: the hash is splitmix64 of a seed for its file plus its number."""

    def __init__(self, files: list[str], firsts: list[int]) -> None:
        import numpy as np

        hashes = _private("ray.data._internal.datasource_v2.common.synthesized_columns:_compute_row_hashes")
        seeds = self._unmixed(np.concatenate([hashes(file.rpartition("://")[2], 0, 1) for file in files]))
        self._files = seeds.argsort()
        self._seeds, self._firsts = seeds[self._files], np.array(firsts)

    @staticmethod
    def _unmixed(keys: Any) -> Any:
        for shift, factor in (31, 0x94D049BB133111EB), (27, 0xBF58476D1CE4E5B9), (30, 1):
            keys = (keys ^ keys >> shift ^ keys >> 2 * shift) * keys.dtype.type(pow(factor, -1, 1 << 64))
        return keys

    def __call__(self, hashes: Any) -> Any:
        """Rows past a file's estimated end get places after all others."""
        import numpy as np

        keys = self._unmixed(hashes)
        at = self._seeds.searchsorted(keys, "right") - 1
        file, row = self._files[at], (keys - self._seeds[at]).astype(np.int64)
        if row.min() < 0 or row.max() >> 40:
            raise compat.changed("ray", "the row hash of read_parquet")
        beyond = self._firsts[file] + row - self._firsts[file + 1]
        return np.where(beyond < 0, self._firsts[file] + row, self._firsts[-1] + file + len(self._files) * beyond)
