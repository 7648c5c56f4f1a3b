"""The actor that reserves the CPUs of a sweep's nodes, so that Ray places no other job's tasks on them.

The Train workers cannot hold them: a loader that runs on Ray needs them for its own tasks, so they are lent to it.
"""

import time
from collections import defaultdict
from typing import Any

import ray

from feedbench.actors.compat import ray as ray_compat

DRAIN_SECONDS = 30  # for other jobs' tasks to end


class CpuReserver:
    """Each node is asked about by one caller at a time: the pool, then the trial that has leased it."""

    def __init__(self) -> None:
        self._groups: dict[str, list[tuple[Any, float]]] = defaultdict(list)
        self._tolerated: dict[str, float] = {}

    def __repr__(self) -> str:
        return "cpu-reserver"

    def reserve(self, node_id: str, cpus: int, patience: float) -> float:
        """Take each CPU as it comes free. Returns how many other jobs still hold after `patience` seconds."""
        deadline = time.monotonic() + patience
        while missing := self._missing(node_id, cpus):
            if free := min(ray_compat.free("CPU").get(node_id, 0), missing):
                group = ray.util.placement_group([{"CPU": free}], bundle_label_selector=[{"ray.io/node-id": node_id}])
                if group.wait(2):
                    self._groups[node_id].append((group, free))
                    continue
                ray.util.remove_placement_group(group)  # a task was quicker
            if time.monotonic() >= deadline:
                break
            time.sleep(0.1)
        return missing

    def is_worth_waiting(self, node_id: str, cpus: int) -> bool:
        """What has outlasted one wait, such as a long-lived actor, is not waited for again."""
        return self.reserve(node_id, cpus, 0) > self._tolerated.get(node_id, 0) and self.reserve(node_id, cpus, 3) > 0

    def wait(self, node_id: str, cpus: int) -> None:
        self._tolerated[node_id] = self.reserve(node_id, cpus, DRAIN_SECONDS)

    def _missing(self, node_id: str, cpus: int) -> float:
        return round(cpus - sum(held for _, held in self._groups[node_id]), 4)

    def give_back(self, node_ids: list[str]) -> None:
        for node_id in node_ids:
            for group, _ in self._groups.pop(node_id, []):
                ray.util.remove_placement_group(group)
