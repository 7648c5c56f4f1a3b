"""Looks a node over, in a second or so and without starting CUDA."""

import json
import os
import resource
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Mapping
from contextlib import suppress

import psutil

from feedbench.actors.compat import torch as torch_compat
from feedbench.actors.contracts import storage
from feedbench.actors.contracts.health import Card, NodeFacts, TorchBuild
from feedbench.actors.metrics.host import driver_cuda
from feedbench.actors.metrics.nvml import Gpus, visible_gpus
from feedbench.actors.metrics.versions import versions

_IMPORT_SECONDS = 100


def gather_facts(paths: list[str], thorough: bool) -> NodeFacts:
    """Unless `thorough`, torch is imported only where it is about to use a GPU."""
    gpus, visible, cuda = Gpus(), visible_gpus(_nodes_environment()), driver_cuda()
    capabilities, busy = gpus.capabilities(), {reading.uuid: reading.util_pct for reading in gpus.read()}
    open_files = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    return NodeFacts(
        cards=[Card(uuid, name, capabilities[uuid], busy[uuid] is not None) for uuid, name in gpus.names().items()],
        visible_gpus=visible,
        has_gpu_files=os.path.exists("/dev/nvidiactl"),
        nvml_error=gpus.error,
        driver=gpus.driver(),
        driver_cuda=cuda,
        torch=_torch_build() if thorough or (visible and cuda) else None,
        shm_free_bytes=shutil.disk_usage("/dev/shm").free if os.path.isdir("/dev/shm") else None,
        open_files=sys.maxsize if open_files == resource.RLIM_INFINITY else open_files,
        scratch=tempfile.gettempdir(),
        scratch_free_bytes=shutil.disk_usage(tempfile.gettempdir()).free,
        unreachable=storage.first_unreachable(paths),
        versions=versions(),
    )


def _nodes_environment() -> Mapping[str, str]:
    """Ray rewrites CUDA_VISIBLE_DEVICES for each worker. The node's own is that of the raylet."""
    with suppress(psutil.Error, KeyError):
        return psutil.Process(int(os.environ["RAY_RAYLET_PID"])).environ()
    return os.environ


def _torch_build() -> TorchBuild | str:
    command = [
        sys.executable,
        "-P",
        "-c",
        torch_compat.PRINT_BUILD,
    ]  # apart, since the asker may live for the whole sweep
    try:
        answer = subprocess.run(command, capture_output=True, text=True, timeout=_IMPORT_SECONDS)
    except subprocess.TimeoutExpired:
        return f"it had not finished after {_IMPORT_SECONDS} s"
    if answer.returncode:
        return answer.stderr.strip().rpartition("\n")[2] or f"Python exited with status {answer.returncode}"
    return TorchBuild(*json.loads(answer.stdout.splitlines()[-1]))
