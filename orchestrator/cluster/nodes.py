"""What the cluster is made of, and what its nodes can see."""

import re
from dataclasses import dataclass
from typing import Any

from feedbench.actors.contracts import storage
from feedbench.orchestrator.console import say

ANSWER_SECONDS = 120
_QUIET_SECONDS = 20
NO_ANSWER = "it does not answer"


@dataclass(frozen=True)
class Node:
    id: str
    address: str
    cpus: int
    gpus: int
    memory_bytes: int
    accelerator: str = ""

    @property
    def kind(self) -> tuple[int, int, str]:
        return self.gpus, self.cpus, self.accelerator


def alive() -> list[Node]:
    import ray

    found = []
    for node in ray.nodes():
        has = node["Resources"]
        if node["Alive"]:
            memory = int(has.get("memory", 0) + has.get("object_store_memory", 0))
            accelerator = next((name.partition(":")[2] for name in has if name.startswith("accelerator_type:")), "")
            cpus, gpus = int(has.get("CPU", 0)), int(has.get("GPU", 0))
            found.append(Node(node["NodeID"], node["NodeManagerAddress"], cpus, gpus, memory, accelerator))
    return sorted(found, key=lambda node: (node.address, node.id))


def failure_on(error: Exception) -> str:
    """Why a call to a node brought no answer."""
    if missing := re.findall(r"(?:ModuleNotFoundError|ImportError): .*", str(error)):
        return f"feedbench does not start there ({missing[-1]}). Install it on every node"
    if cause := getattr(error, "cause", None):
        return f"a call to it failed ({type(cause).__name__}: {cause})"
    return NO_ANSWER


def unreachable(nodes: list[Node], paths: list[str]) -> dict[str, str]:
    """What is wrong with each node that does not show that it sees the paths, which the driver can."""
    import ray

    here = ray.get_runtime_context().get_node_id()
    probe = ray.remote(storage.first_unreachable)
    asked = {node.id: probe.options(**on_node(node.id)).remote(paths) for node in nodes if node.id != here}
    wait_for(list(asked.values()), "the nodes to say what they can see")
    problems = {}
    for node_id, answer in asked.items():
        try:
            if path := ray.get(answer, timeout=0):
                problems[node_id] = cannot_see(path)
        except ray.exceptions.RayError as error:
            problems[node_id] = failure_on(error)
    return problems


def cannot_see(path: str) -> str:
    remedy = "Give every node access to it" if storage.is_remote(path) else "Use storage that all nodes share"
    return f"it cannot see {path}. {remedy}"


def wait_for(calls: list[Any], what: str) -> None:
    """Returns when all have answered, or have had their time."""
    import ray

    if ray.wait(calls, num_returns=len(calls), timeout=_QUIET_SECONDS)[1]:
        say(f"Waiting up to {ANSWER_SECONDS} s for {what}.")
        ray.wait(calls, num_returns=len(calls), timeout=ANSWER_SECONDS - _QUIET_SECONDS)


def on_node(node_id: str) -> dict[str, Any]:
    """Options for our own helpers: on a node even if its CPUs are taken, and not crowding trials off the dashboard."""
    return {"num_cpus": 0, "label_selector": {"ray.io/node-id": node_id}, "enable_task_events": False}
