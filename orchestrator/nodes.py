"""What the cluster is made of, and what its nodes can see."""

from dataclasses import dataclass

from actors.contracts import storage
from orchestrator.cluster import on_node

_PROBE_SECONDS = 120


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


def unreachable(nodes: list[Node], paths: list[str]) -> dict[str, str]:
    """For each node that cannot see one of the paths, which the driver can, the first such path."""
    import ray

    here = ray.get_runtime_context().get_node_id()
    probe = ray.remote(storage.first_unreachable)
    asked = {node.id: probe.options(**on_node(node.id)).remote(paths) for node in nodes if node.id != here}
    answers = ray.get(list(asked.values()), timeout=_PROBE_SECONDS)
    return {node_id: path for node_id, path in zip(asked, answers, strict=True) if path}
