"""The Ray Train worker. It stays for the whole sweep, and runs each of its ranks in a child of its fork server."""

import threading
from typing import Any

import ray
import ray.train
from ray.train.backend import Backend, BackendConfig

from feedbench.actors.runtime.launcher import Launcher
from feedbench.actors.runtime.messages import Lost


class _SharedGpus(Backend):
    share_cuda_visible_devices = True  # a rank picks its GPU by its local rank, and NCCL sees its peers


class SharedGpusConfig(BackendConfig):
    @property
    def backend_cls(self) -> type[Backend]:
        return _SharedGpus


def serve(config: dict[str, Any]) -> None:
    broker, node_id = config["broker"], ray.get_runtime_context().get_node_id()
    local_rank = ray.train.get_context().get_local_rank()
    if (
        local_rank >= config["local_ranks"]
    ):  # it only keeps its GPU from other jobs, since a trial needs the node to itself
        ray.get(broker.next_command.remote(node_id, local_rank))
        ray.get(broker.leave.remote(node_id, local_rank))
        return
    launcher = Launcher(config["preload"], config["environment"])

    def relay() -> None:
        while True:
            events = launcher.receive(None)
            if isinstance(events[-1], Lost):
                broker.remove.remote(node_id, events[-1].cause)
                return
            broker.report.remote(node_id, events)

    threading.Thread(target=relay, daemon=True).start()
    try:
        while command := ray.get(broker.next_command.remote(node_id, local_rank)):
            launcher.send(command)
    finally:
        launcher.close()
        ray.get(broker.leave.remote(node_id, local_rank))
