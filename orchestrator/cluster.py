"""Joining a Ray cluster, or starting a private one."""

import json
import logging
import os
import sys
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any
from unittest import mock

import psutil

from actors.contracts.errors import UsageError

_DRIVER_ENV = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_AIR_NEW_OUTPUT": "0",
    "RAY_CHDIR_TO_TRIAL_DIR": "0",
    "TRAIN_ENABLE_SHARE_CUDA_VISIBLE_DEVICES": "1",  # a rank picks its GPU by its local rank, and NCCL sees its peers
    "RAY_TRAIN_ENABLE_PREEMPTION_WATCHER": "0",  # it asks the clouds' metadata addresses
    "RAY_TRAIN_METRICS_ENABLED": "0",
    "RAY_TRAIN_HEALTH_CHECK_INTERVAL_S": "0.5",
    "TUNE_DISABLE_AUTO_CALLBACK_LOGGERS": "1",
    "TUNE_DISABLE_SIGINT_HANDLER": "1",
    "TUNE_GLOBAL_CHECKPOINT_S": "1e9",  # we resume from our own records
    "TUNE_WARN_INSUFFICENT_RESOURCE_THRESHOLD_S": "1e9",
}
STAY_ON_THIS_MACHINE = {
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # or Ray finds its own address by way of a public one
    "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
    "NCCL_SOCKET_IFNAME": "lo",
}
_EMBEDDED_ENV = STAY_ON_THIS_MACHINE | {
    "RAY_worker_niceness": "0",
    "RAY_enable_metrics_collection": "0",
    "RAY_memory_monitor_refresh_ms": "0",  # it would kill our Train workers for what a loader allocates
}


def is_embedded() -> bool:
    """A cluster is joined only where the user has named one: a bare ray.init() may find a stale address."""
    ray = sys.modules.get("ray")
    if ray and ray.is_initialized():
        return bool(os.environ.get("FEEDBENCH_EMBEDDED_RAY"))
    return os.environ.get("RAY_ADDRESS", "local") in ("", "local")


@contextmanager
def connect() -> Iterator[None]:
    """Ray is usable inside the block. What the block started is gone after it."""
    with ExitStack() as stack:
        embedded = is_embedded()
        stack.enter_context(mock.patch.dict(os.environ, _DRIVER_ENV | (_EMBEDDED_ENV if embedded else {})))
        import ray

        if not ray.is_initialized():
            quiet = {"log_to_driver": False, "logging_level": logging.CRITICAL}
            stack.enter_context(mock.patch("ray._private.worker._worker_logs_enabled", False))  # the raylet's too
            if embedded:
                _start_embedded(stack, quiet)
            else:
                _join(os.environ["RAY_ADDRESS"], quiet)
                stack.callback(ray.shutdown)
        yield


def _join(address: str, options: dict[str, Any]) -> None:
    import socket

    import ray

    remedy = "Submit with `ray job submit`, or unset RAY_ADDRESS to run on this machine alone."
    if "://" in address:
        raise UsageError(f"RAY_ADDRESS={address} is not a node's address: feedbench runs on the cluster. {remedy}")
    try:
        if address != "auto":  # Ray would try for twenty minutes
            host, _, port = address.rpartition(":")
            socket.create_connection((host.strip("[]"), int(port)), timeout=10).close()
        ray.init(address=address, **options)
    except (OSError, ValueError) as error:
        raise UsageError(f"no Ray cluster answers at RAY_ADDRESS={address} ({error}). {remedy}") from error


def _start_embedded(stack: ExitStack, options: dict[str, Any]) -> None:
    import ray
    from ray._private import node, ray_constants

    os.environ["FEEDBENCH_EMBEDDED_RAY"] = "1"
    # Not the usual temporary folder: on macOS its name is too long for a socket's.
    parent = os.environ.get("RAY_TMPDIR", "/tmp")
    folder = stack.enter_context(tempfile.TemporaryDirectory(prefix="fb", dir=parent, ignore_cleanup_errors=True))
    stack.enter_context(mock.patch.object(ray_constants, "ENABLE_RAY_CLUSTER", False))  # read when Ray was imported
    stack.callback(_stop_embedded, set(psutil.Process().children()))
    # Even without a dashboard Ray starts its server, which asks the clouds' metadata addresses, and an autoscaler.
    with mock.patch.multiple(node.Node, start_api_server=mock.DEFAULT, start_monitor=mock.DEFAULT):
        ray.init(address="local", include_dashboard=False, _node_ip_address="127.0.0.1", _temp_dir=folder, **options)


def _stop_embedded(earlier: set[psutil.Process]) -> None:
    """ray.shutdown() returns while workers and agents are still leaving."""
    import ray

    started = [child for child in psutil.Process().children() if child not in earlier]
    processes = []
    for child in started:
        with suppress(psutil.Error):
            if child.name() == "raylet":
                processes += child.children(recursive=True)
    ray.shutdown()
    for process in processes:
        with suppress(psutil.Error):
            process.kill()


def for_ranks() -> dict[str, str]:
    """The environment in which a rank's ray.init() joins this cluster, with this job's code and variables."""
    import ray

    context = ray.get_runtime_context()
    inherited = {"RAY_JOB_CONFIG_JSON_ENV_VAR": json.dumps({"runtime_env": dict(context.runtime_env)})}
    return {"RAY_ADDRESS": context.gcs_address} | (inherited if context.runtime_env else {})


def on_node(node_id: str) -> dict[str, Any]:
    """The options that put a task or an actor on a node, even one whose CPUs are all taken."""
    return {"num_cpus": 0, "label_selector": {"ray.io/node-id": node_id}}
