"""What a sweep can count on: the kind of node that it will use, and how many of them."""

from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil

from feedbench.actors.contracts.errors import UsageError
from feedbench.actors.metrics.cpus import cpus_within_quota
from feedbench.actors.metrics.nvml import visible_gpus
from feedbench.analysis.text import count, size
from feedbench.orchestrator.cluster import nodes

_RANKS_PER_CORE, _WORKERS_PER_CORE = 4, 16  # past these a trial would measure the scheduler, if it finished at all
_AUDIT_PROCESS_BYTES, _RANK_BYTES = 60 << 20, 1 << 30
_MOST_AUDIT_PROCESSES = 1024


@dataclass(frozen=True)
class Capacity:
    cpus: int  # on each node; 0 where an autoscaler has yet to show us one
    gpus: int
    memory_bytes: int
    most_nodes: int
    autoscales: bool = False
    kind: tuple[int, int, str] | None = None  # of the nodes to use, where some are up

    def nodes_for(self, ranks: int) -> int:
        """The fewest nodes that take the ranks in equal numbers, as libraries need. Only CPUs can be shared."""
        even = [n for n in range(1, min(ranks, self.most_nodes) + 1) if ranks % n == 0]
        fitting = [n for n in even if ranks // n <= (self.gpus or self.cpus)]
        if fitting or not self.gpus:
            return fitting[0] if fitting else even[-1]
        raise UsageError(
            f"ranks={ranks} needs {ranks} GPUs, the same number on each node, and the cluster has "
            f"{count(self.most_nodes, 'node')} with {count(self.gpus, 'GPU')} each. The trial would wait forever. "
            f"Use --ranks {min(self.gpus * max(ranks // self.gpus, 1), self.gpus * self.most_nodes)}, or add nodes."
        )

    def check(self, ranks: int, workers: int) -> None:
        here = ranks // self.nodes_for(ranks)
        cpus = self.cpus or here * max(workers, 1)
        most_ranks = self.gpus or max(1, min(_RANKS_PER_CORE * cpus, self.memory_bytes // _RANK_BYTES or here))
        most_workers = _WORKERS_PER_CORE * cpus // here
        if here > most_ranks or workers > most_workers:
            remedy = f"--ranks to {most_ranks}" if here > most_ranks else f"--num-workers to {most_workers}"
            raise UsageError(
                f"ranks={ranks} with num_workers={workers} needs {here * (workers + 1):,} processes on a node, which "
                f"has {count(cpus, 'CPU')} and {size(self.memory_bytes)}. Lower {remedy}, or add nodes. "
                "To check delivery alone at that shape, use feedbench audit."
            )

    def check_audit(self, ranks: int, workers: int) -> None:
        most = min(self.memory_bytes // _AUDIT_PROCESS_BYTES, _MOST_AUDIT_PROCESSES)
        if ranks * (workers + 1) > most:
            raise UsageError(
                f"ranks={ranks} with num_workers={workers} needs {ranks * (workers + 1):,} processes, and this "
                f"machine's {size(self.memory_bytes)} hold about {most:,}. Lower --ranks or --num-workers."
            )


def this_machine() -> Capacity:
    """What an embedded Ray will find, known before it starts."""
    cpus = cpus_within_quota()
    return Capacity(cpus, visible_gpus(), psutil.virtual_memory().total, most_nodes=1)


def of_cluster(most_nodes: int | None = None, gpus_per_node: int | None = None) -> Capacity:
    """The kind of node with the most GPUs in all, or with none the most CPUs. Other kinds would not be comparable."""
    up = [node for node in nodes.alive() if node.cpus or node.gpus]
    offered = autoscaled_nodes()
    if gpus_per_node:
        offered = Capacity(0, gpus_per_node, 0, most_nodes or 1, autoscales=True)
    if offered:
        up = [node for node in up if node.gpus == offered.gpus and offered.cpus in (0, node.cpus)] or (
            [] if offered.gpus or not any(node.gpus for node in up) else up
        )
    if not up and not offered:
        raise UsageError("no node of the cluster has a CPU or a GPU to give. Add one, or give --gpus-per-node.")
    if not up:
        assert offered
        return Capacity(offered.cpus, offered.gpus, 0, min(offered.most_nodes, most_nodes or 1 << 30), autoscales=True)
    kinds = Counter(node.kind for node in up)
    kind = max(kinds, key=lambda kind: (kind[0] * kinds[kind], kind[1] * kinds[kind]))
    grows = bool(offered and offered.gpus == kind[0])
    most = max(kinds[kind], offered.most_nodes if offered and grows else 0)
    memory = min(node.memory_bytes for node in up if node.kind == kind)
    return Capacity(kind[1], kind[0], memory, min(most, most_nodes or most), grows, kind)


def autoscaled_nodes() -> Capacity | None:
    """The best kind of worker in the launcher file that this cluster's autoscaler was started with."""
    import ray
    from ruamel.yaml import YAML

    port = ray.get_runtime_context().gcs_address.rpartition(":")[2]
    for process in psutil.process_iter(["cmdline"]):
        flags = dict(part.partition("=")[::2] for part in process.info["cmdline"] or ())
        if "--autoscaling-config" in flags and flags.get("--gcs-address", "").endswith(f":{port}"):
            config: dict[str, Any] = YAML(typ="safe").load(Path(flags["--autoscaling-config"]).expanduser())
            offers = [
                Capacity(int(has.get("CPU", 0)), int(has.get("GPU", 0)), 0, most, autoscales=True)
                for name, kind in config.get("available_node_types", {}).items()
                if name != config.get("head_node_type")
                and (has := kind.get("resources"))
                and (most := min(kind.get("max_workers", 1 << 30), config.get("max_workers", 2)))
            ]
            return max(offers, key=lambda o: (o.gpus * o.most_nodes, o.cpus * o.most_nodes), default=None)
    return None
