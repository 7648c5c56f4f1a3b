"""The nodes that a sweep holds. Each has a sampler and a warm Ray Train worker group."""

import random
import threading
import time
from collections import Counter
from contextlib import suppress
from typing import Any

import ray

from feedbench.actors.compat import ray as ray_compat
from feedbench.actors.contracts.errors import UsageError
from feedbench.actors.contracts.record import Hardware
from feedbench.actors.metrics.facts import gather_facts
from feedbench.actors.metrics.sampler import Sampler
from feedbench.actors.runtime.cpu_reserver import CpuReserver
from feedbench.actors.runtime.node_broker import NodeBroker, NodeSlot
from feedbench.analysis.text import count
from feedbench.orchestrator.cluster import connection, nodes, trainer
from feedbench.orchestrator.cluster.admission import admit
from feedbench.orchestrator.cluster.capacity import Capacity
from feedbench.orchestrator.cluster.demand import Demand
from feedbench.orchestrator.cluster.nodes import Node
from feedbench.orchestrator.console import note, say

_TICK_SECONDS = 1
_START_SECONDS, _CLOSE_SECONDS = 6, 20


class NodePool:
    def __init__(self, capacity: Capacity, wanted: int, paths: list[str], scratch: str) -> None:
        self._scratch = scratch
        self._capacity, self._wanted, self._paths = capacity, min(wanted, capacity.most_nodes), paths
        self._kind = capacity.kind
        here = nodes.on_node(ray.get_runtime_context().get_node_id())
        self.broker = ray.remote(NodeBroker).options(max_concurrency=100_000, **here).remote()
        self.reserver = None
        if not connection.is_embedded():
            self.reserver = ray.remote(CpuReserver).options(max_concurrency=1000, **here).remote()
        self.samplers: dict[str, Any] = {}
        self.hardware: dict[str, Hardware] = {}  # of every node that has been held
        self.notes: list[str] = []  # on those nodes' health
        self._refused: set[str] = set()
        self._groups: dict[str, threading.Thread] = {}
        self._demand = Demand(0 if capacity.gpus else capacity.cpus, capacity.gpus)
        self._closing = threading.Event()
        self._keeper: threading.Thread | None = None
        self._failures = Counter[str]()  # a node whose workers die is given one more chance

    def gather(self, least: int, patience: float) -> None:
        """Wait, for a bounded time, until enough nodes are ours and have passed the cheap checks."""
        deadline, told = time.monotonic() + patience, False
        while self._claim(strict=True) < least:
            holding = f"{len(self.samplers)} of the {count(least, 'node')}"
            if not self._capacity.autoscales and (left := len(self._candidates(nodes.alive()))) < least:
                raise UsageError(f"the sweep needs {count(least, 'node')}, and {left} can take part. Lower --ranks.")
            if not told:
                why = "the autoscaler to start them" if self._capacity.autoscales else "another job to let them go"
                say(f"Holding {holding} needed. Waiting up to {patience:g} s for {why}.")
                told = True
            if time.monotonic() > deadline:
                busy = len(self._candidates(nodes.alive())) >= least
                cause = (
                    "Another job holds the rest, or their GPUs" if busy else "The autoscaler has not started the rest"
                )
                raise UsageError(
                    f"after {patience:g} s the sweep has {holding} that it needs. {cause}. "
                    "Look at `ray status`, or raise --node-timeout."
                )
            if not self._capacity.autoscales:  # or two sweeps could each hold a part of what the other needs
                self._let_go()
            time.sleep(_TICK_SECONDS * (1 + random.random()))

    def pass_on_messages(self) -> None:
        """Print what the trials say of their waits."""
        for message in ray.get(self.broker.messages.remote(), timeout=5):
            say(message)

    def start(self, local_ranks: int, preload: list[str]) -> None:
        """Start the worker groups, and from now on follow the nodes as they come and go."""
        self._config = {
            "broker": self.broker,
            "local_ranks": local_ranks,
            "preload": preload,
            "environment": connection.for_ranks(),
        }
        self._keeper = threading.Thread(target=self._keep, daemon=True)
        self._keeper.start()

    def let_workers_start(self) -> None:
        """Their imports keep one core busy for seconds. What else has to start is best started beside those."""
        with suppress(ray.exceptions.RayError):
            ray.get(self.broker.first_workers.remote(_START_SECONDS))

    def _keep(self) -> None:
        while not self._closing.is_set():
            up = {node.id: node for node in nodes.alive()}
            for node_id in list(self.samplers):
                if node_id not in up:
                    self._drop(node_id, f"the node {self.hardware[node_id].address} was lost")
                elif node_id not in self._groups:
                    self._groups[node_id] = threading.Thread(target=self._fit, args=(up[node_id],), daemon=True)
                    self._groups[node_id].start()
            if not self._closing.wait(_TICK_SECONDS):
                self._claim(strict=False)

    def _candidates(self, up: list[Node]) -> list[Node]:
        def fits(node: Node) -> bool:
            return node.kind == self._kind if self._kind else node.gpus == self._capacity.gpus and node.cpus > 0

        return [node for node in up if fits(node) and node.id not in self._refused]

    def _claim(self, strict: bool) -> int:
        """A node is ours while its sampler lives: the actor's name is taken once in the whole cluster."""
        up = nodes.alive()
        unheld = [node for node in self._candidates(up) if node.id not in {*self.samplers, *self._groups}]
        asked: dict[Node, Any] = {}
        if unheld and len(self.samplers) < self._wanted and self.reserver:
            free_gpus, free_cpus = ray_compat.free("GPU"), ray_compat.free("CPU")
            unheld = [node for node in unheld if free_gpus.get(node.id, 0) >= node.gpus]
            unheld.sort(key=lambda node: -free_cpus.get(node.id, 0))
        for node in unheld:
            if self._kind in (None, node.kind) and len(self.samplers) + len(asked) < self._wanted:
                options = {"name": f"sampler-{node.id}", "namespace": "feedbench", **nodes.on_node(node.id)}
                with suppress(ValueError, ray.exceptions.ActorAlreadyExistsError):
                    sampler = ray.remote(Sampler).options(**options).remote(node.address)
                    facts = sampler.call.remote(gather_facts, self._paths, False)
                    asked[node], self._kind = (sampler, [sampler.hardware.remote(), facts]), node.kind
        if asked:
            nodes.wait_for([call for _, calls in asked.values() for call in calls], "the nodes' first checks")
        refusals = []
        for node, (sampler, answers) in asked.items():
            admission = admit(node, answers, next(iter(self.hardware.values()), None))
            if admission.hardware:
                self.samplers[node.id], self.hardware[node.id] = sampler, admission.hardware
                self.notes += admission.notes
                continue
            ray.kill(sampler)
            self._refused.add(node.id)
            if strict and admission.users_to_mend:
                refusals.append(f"the node {node.address} cannot take part: {admission.problem}.")
            elif node.id not in self.hardware or admission.users_to_mend:  # or it has been reported as lost
                note(f"The node {node.address} takes no part: {admission.problem}.")
        if refusals:
            raise UsageError(refusals[0])
        if self._capacity.autoscales and not self._closing.is_set():
            self._demand.ask(self._wanted - len(self.samplers), [node.id for node in up])
        return len(self.samplers)

    def _fit(self, node: Node) -> None:
        """Runs for as long as the node is held."""
        local_ranks = self._config["local_ranks"]
        slot = NodeSlot(node.id, node.address, self.samplers[node.id], node.gpus or local_ranks, node.cpus)
        cause = f"the workers on {node.address} left"
        try:
            if self.reserver:
                ray.get(self.reserver.reserve.remote(node.id, node.cpus, 0))
            ray.get(self.broker.add.remote(slot))
            name = f"feedbench-{node.address}-{node.id[:6]}-{self._failures[node.id]}"
            trainer.fit(node, slot.workers, self._config, name, self._scratch)
        except Exception as error:
            cause = f"the workers on {node.address} were lost ({_gist(error)})"
        if not self._closing.is_set():
            self._drop(node.id, cause)
            self._failures[node.id] += 1
            if self._failures[node.id] > 1:
                self._refused.add(node.id)
        del self._groups[node.id]

    def _drop(self, node_id: str, cause: str) -> None:
        if sampler := self.samplers.pop(node_id, None):
            note(f"{cause[0].upper()}{cause[1:]}.")
            self.broker.remove.remote(node_id, cause)
            ray.kill(sampler)
            if self.reserver:
                self.reserver.give_back.remote([node_id])

    def _let_go(self) -> None:
        while self.samplers:
            node_id, sampler = self.samplers.popitem()
            del self.hardware[node_id]
            ray.kill(sampler)

    def close(self) -> None:
        self._closing.set()
        if self._keeper:
            self._keeper.join(_CLOSE_SECONDS)
        with suppress(ray.exceptions.RayError):
            self._demand.withdraw()
            ray.get(self.broker.close.remote(_CLOSE_SECONDS), timeout=2 * _CLOSE_SECONDS)
            deadline = time.monotonic() + _CLOSE_SECONDS
            for group in list(self._groups.values()):  # Ray Train gives back its placement groups
                group.join(max(deadline - time.monotonic(), 0))
        with suppress(ray.exceptions.RayError):
            if self.reserver:  # the job may go on, in a user's own program
                ray.get(self.reserver.give_back.remote(list(self.hardware)), timeout=_CLOSE_SECONDS)
        for actor in filter(None, (*self.samplers.values(), self.broker, self.reserver)):
            ray.kill(actor)


def _gist(error: Exception) -> str:
    """Ray Train wraps a cause in pages of traceback and advice."""
    text = str(error)
    if "node running low on memory" in text or "OutOfMemoryError" in text:
        return "Ray killed them as the node ran out of memory"
    if any(sign in text for sign in ("ActorDiedError", "ActorUnavailableError", "health check", "causes include")):
        return "they or their node died"
    return text.strip().rpartition("\n")[2][:200]
