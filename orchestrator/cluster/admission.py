"""The cheap checks that a node passes before any trial runs on it."""

from dataclasses import dataclass, field
from typing import Any

import ray

from feedbench.actors.contracts.record import Hardware
from feedbench.actors.metrics.versions import versions
from feedbench.analysis.health.gpu import gpu_checks
from feedbench.analysis.health.node import room_checks, same_versions
from feedbench.analysis.stats.resources import describe
from feedbench.orchestrator.cluster import nodes
from feedbench.orchestrator.cluster.nodes import Node


@dataclass
class Admission:
    hardware: Hardware | None = None  # of a node that is admitted
    problem: str = ""
    users_to_mend: bool = False  # so that a sweep which has yet to begin should not go on without the node
    notes: list[str] = field(default_factory=list)


def admit(node: Node, answers: list[Any], first: Hardware | None) -> Admission:
    """`answers` are the calls for its hardware and its facts, which have had their time."""
    try:
        hardware, facts = ray.get(answers, timeout=0)
    except ray.exceptions.RayError as error:
        problem = nodes.failure_on(error)
        return Admission(problem=problem, users_to_mend=problem != nodes.NO_ANSWER)
    if facts.unreachable:
        return Admission(problem=nodes.cannot_see(facts.unreachable), users_to_mend=True)
    of_gpus = [check for check in gpu_checks(facts, node.gpus) if check.status == "fail"]
    if of_gpus and node.gpus and hardware.has_cuda:
        return Admission(problem=str(of_gpus[0]).rstrip("."), users_to_mend=True)
    if first and describe(first) != describe(hardware):
        return Admission(
            problem=f"it has {describe(hardware)}, unlike the others, and results are never pooled across hardware"
        )
    others = *of_gpus, *room_checks(facts), same_versions(facts.versions, versions())
    return Admission(hardware, notes=[f"On {node.address}: {check}" for check in others if check.status == "fail"])
