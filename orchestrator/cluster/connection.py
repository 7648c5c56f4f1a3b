"""Joining a Ray cluster, or starting a private one."""

import importlib
import json
import logging
import os
import secrets
import socket
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from feedbench.actors.compat import ray as ray_compat
from feedbench.actors.contracts.errors import UsageError
from feedbench.actors.metrics.nvml import visible_gpus
from feedbench.actors.runtime.worker_server import worker_server
from feedbench.orchestrator.cluster.nodes import on_node, wait_for
from feedbench.orchestrator.cluster.variables import forwarding_hook
from feedbench.orchestrator.config.paths import in_job_copy

_DRIVER_ENV = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_AIR_NEW_OUTPUT": "0",
    "RAY_CHDIR_TO_TRIAL_DIR": "0",
    "RAY_TRAIN_ENABLE_PREEMPTION_WATCHER": "0",  # it asks the clouds' metadata addresses
    "RAY_TRAIN_METRICS_ENABLED": "0",
    "RAY_TRAIN_HEALTH_CHECK_INTERVAL_S": "0.5",
    "TUNE_DISABLE_AUTO_CALLBACK_LOGGERS": "1",
    "TUNE_DISABLE_SIGINT_HANDLER": "1",
    "TUNE_WARN_INSUFFICENT_RESOURCE_THRESHOLD_S": "1e9",
}
STAY_ON_THIS_MACHINE = {
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # or Ray finds its own address by way of a public one
    "NCCL_SOCKET_IFNAME": "lo",
}
_WORKER_ENV = {"RAY_worker_niceness": "0"}  # or the ranks would yield to whatever else runs on the node
_EMBEDDED_ENV = (
    STAY_ON_THIS_MACHINE
    | _WORKER_ENV
    | {
        # With no dashboard nobody reads these, and gathering them takes CPU from the trial.
        "RAY_enable_metrics_collection": "0",
        "RAY_event_stats": "0",
        "RAY_task_events_report_interval_ms": "0",
        "REPORTER_UPDATE_INTERVAL_MS": "3600000",
        "RAY_raylet_report_resources_period_milliseconds": "1000",
        "RAY_enable_worker_prestart": "0",  # a fork is there at once
        "RAY_prestart_worker_first_driver": "0",
        "RAY_memory_monitor_refresh_ms": "0",  # it would kill our Train workers for what a loader allocates
    }
)
_JOB_CONFIG, _HOOK = "RAY_JOB_CONFIG_JSON_ENV_VAR", "worker_process_setup_hook"


def _is_connected() -> bool:
    return "ray" in sys.modules and sys.modules["ray"].is_initialized()


def is_embedded() -> bool:
    """A cluster is joined only where the user has named one: a bare ray.init() may find a stale address."""
    if _is_connected():
        return bool(os.environ.get("FEEDBENCH_EMBEDDED_RAY"))
    return os.environ.get("RAY_ADDRESS", "local") in ("", "local")


@contextmanager
def connect(preload: Sequence[str] = ()) -> Iterator[None]:
    """Ray is usable inside the block. What the block started is gone after it.

    If that is an embedded Ray, this process and its workers import `preload` as it starts.
    """
    with ExitStack() as stack:
        embedded = is_embedded()
        stack.callback(_restore_environment, dict(os.environ))
        os.environ.update(_DRIVER_ENV | (_EMBEDDED_ENV if embedded else {}))
        if not _is_connected():
            quiet = {"log_to_driver": False, "logging_level": logging.CRITICAL}
            if embedded:
                _start_embedded(stack, quiet, preload)
            else:
                _join(stack, os.environ["RAY_ADDRESS"], quiet)
        yield


def _restore_environment(before: dict[str, str]) -> None:
    for name in os.environ.keys() - before.keys():
        del os.environ[name]
    os.environ.update(before)


def _join(stack: ExitStack, address: str, options: dict[str, Any]) -> None:
    import ray

    ray_compat.keep_out_of_the_driver(stack)
    folder = os.getcwd() if in_job_copy() else None
    remedy = "Submit with `ray job submit`, or unset RAY_ADDRESS to run on this machine alone."
    if "://" in address:
        raise UsageError(f"RAY_ADDRESS={address} is not a node's address: feedbench runs on the cluster. {remedy}")
    try:
        if address != "auto":  # Ray would try for twenty minutes
            host, _, port = address.rpartition(":")
            socket.create_connection((host.strip("[]"), int(port)), timeout=10).close()
        ray.init(address=address, runtime_env=_runtime_env(), **options)
    except (OSError, ValueError) as error:
        raise UsageError(f"no Ray cluster answers at RAY_ADDRESS={address} ({error}). {remedy}") from error
    stack.callback(ray.shutdown)
    if folder and len(nodes := [node["NodeID"] for node in ray.nodes() if node["Alive"]]) > 1:
        # Each node now unpacks the job's copy. Where nodes share a machine, that replaces the folder that we are in.
        unpacked = [ray.remote(lambda: None).options(**on_node(node)).remote() for node in nodes]
        wait_for(unpacked, "the nodes to unpack the job")
        os.chdir(folder)
        importlib.invalidate_caches()


def _runtime_env() -> dict[str, Any]:
    """What an embedded Ray's workers inherit, a cluster's must be given. Ray refuses what the job has set already."""
    of_job = json.loads(os.environ.get(_JOB_CONFIG, "{}")).get("runtime_env") or {}
    ours: dict[str, Any] = {"env_vars": {k: v for k, v in _WORKER_ENV.items() if k not in of_job.get("env_vars", {})}}
    return ours if _HOOK in of_job else ours | {_HOOK: forwarding_hook()}


def _start_embedded(stack: ExitStack, options: dict[str, Any], preload: Sequence[str]) -> None:
    # A token of its own keeps the machine's other users out, and leaves ~/.ray alone.
    os.environ["RAY_AUTH_TOKEN"] = secrets.token_hex(32)
    # Not the usual temporary folder: on macOS its name is too long for a socket's.
    parent = os.environ.get("RAY_TMPDIR", "/tmp")
    os.makedirs(parent, exist_ok=True)
    folder = os.environ["FEEDBENCH_EMBEDDED_RAY"] = tempfile.mkdtemp(prefix="fb", dir=parent)
    command = [sys.executable, "-P", str(Path(__file__).with_name("janitor.py")), folder]
    stack.enter_context(subprocess.Popen(command, stdin=subprocess.PIPE, start_new_session=True))
    if sys.platform == "linux":  # elsewhere a fork is not safe
        stack.enter_context(worker_server(folder, preload))
    import ray

    ray_compat.keep_out_of_the_driver(stack)
    stack.enter_context(started := ExitStack())  # which must outlast the shutdown
    stack.callback(ray.shutdown)  # which returns while workers and agents are still leaving
    # Left to itself, Ray would count CUDA_VISIBLE_DEVICES=-1 as one GPU.
    ray_compat.init_on_loopback(started, folder, preload, num_gpus=visible_gpus(), **options)


def scratch_folder() -> tempfile.TemporaryDirectory[str]:
    """Within Ray's own folder, so that it goes with that even if the driver is killed."""
    return tempfile.TemporaryDirectory(prefix="feedbench-", dir=ray_compat.session_folder(), ignore_cleanup_errors=True)


def for_ranks() -> dict[str, str]:
    """The environment in which a rank's ray.init() joins this cluster, with this job's code and variables."""
    import ray

    context = ray.get_runtime_context()
    inherited = {key: value for key, value in context.runtime_env.items() if key != _HOOK}  # a variable names it too
    config = {_JOB_CONFIG: json.dumps({"runtime_env": inherited})} if inherited else {}
    return {"RAY_ADDRESS": context.gcs_address} | config
