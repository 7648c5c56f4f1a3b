"""The Ray Train worker. It stays for the whole sweep, and runs each of its ranks in a child of its fork server."""

import threading
from typing import Any

import ray
import ray.train
from ray.train.backend import Backend, BackendConfig

from actors.train.launcher import Launcher
from actors.train.messages import Lost


class _SharedGpus(Backend):
    share_cuda_visible_devices = True  # a rank picks its GPU by its local rank, and NCCL sees its peers


class SharedGpusConfig(BackendConfig):
    @property
    def backend_cls(self) -> type[Backend]:
        return _SharedGpus


def serve(config: dict[str, Any]) -> None:
    board, node_id = config["board"], ray.get_runtime_context().get_node_id()
    seat = ray.train.get_context().get_local_rank()
    if seat >= config["seats"]:  # it only keeps its GPU from other jobs, since a trial needs the node to itself
        ray.get(board.next_command.remote(node_id, seat))
        ray.get(board.leave.remote(node_id, seat))
        return
    launcher = Launcher(config["preload"], config["environment"])

    def relay() -> None:
        while True:
            events = launcher.receive(None)
            if isinstance(events[-1], Lost):
                board.remove.remote(node_id, events[-1].cause)
                return
            board.report.remote(node_id, events)

    threading.Thread(target=relay, daemon=True).start()
    try:
        while command := ray.get(board.next_command.remote(node_id, seat)):
            launcher.send(command)
    finally:
        launcher.close()
        ray.get(board.leave.remote(node_id, seat))
