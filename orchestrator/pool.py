"""The nodes that a sweep holds. Each has a sampler and a warm Ray Train worker group."""

import random
import threading
import time
from collections import Counter
from contextlib import suppress
from typing import Any

import ray

from actors.contracts import storage
from actors.contracts.errors import UsageError
from actors.contracts.record import Hardware
from actors.metrics.sampler import Sampler
from actors.train.switchboard import Station, Switchboard
from analysis.resources import describe
from analysis.text import count
from orchestrator import cluster, nodes, worker_group
from orchestrator.capacity import Capacity
from orchestrator.console import note, say
from orchestrator.nodes import Node

_TICK_SECONDS = 1
_ANSWER_SECONDS = 120
_CLOSE_SECONDS = 20


def _nothing() -> None:
    """A task that exists to be waited for: the autoscaler adds a node for it."""


class Pool:
    def __init__(self, capacity: Capacity, wanted: int, paths: list[str], scratch: str) -> None:
        self._scratch = scratch
        self._capacity, self._wanted, self._paths = capacity, min(wanted, capacity.most_nodes), paths
        self._kind = capacity.kind
        here = cluster.on_node(ray.get_runtime_context().get_node_id())
        self.board = ray.remote(Switchboard).options(max_concurrency=100_000, **here).remote()
        self.samplers: dict[str, Any] = {}
        self.hardware: dict[str, Hardware] = {}  # of every node that has been held
        self._refused: set[str] = set()
        self._groups: dict[str, threading.Thread] = {}
        self._demand: tuple[Any, list[Any]] = None, []
        self._closing = threading.Event()
        self._keeper: threading.Thread | None = None
        self._failures = Counter[str]()  # a node whose workers die is given one more chance

    def gather(self, least: int, patience: float) -> None:
        """Wait, for a bounded time, until enough nodes are ours and can see the paths."""
        deadline, told = time.monotonic() + patience, False
        while self._claim(strict=True) < least:
            if not told:
                why = "the autoscaler to start them" if self._capacity.autoscales else "another sweep to let them go"
                say(f"Holding {len(self.samplers)} of the {count(least, 'node')} needed. Waiting for {why}.")
                told = True
            if time.monotonic() > deadline:
                raise UsageError(
                    f"after {patience:g} s the sweep has {len(self.samplers)} of the {count(least, 'node')} that it "
                    "needs. Look at `ray status`, and raise --node-timeout if they are on their way."
                )
            if not self._capacity.autoscales:  # or two sweeps could each hold a part of what the other needs
                self._let_go()
            time.sleep(_TICK_SECONDS * (1 + random.random()))

    def start(self, seats: int, preload: list[str]) -> None:
        """Start the worker groups, and from now on follow the nodes as they come and go."""
        self._config = {"board": self.board, "seats": seats, "preload": preload, "environment": cluster.for_ranks()}
        self._keeper = threading.Thread(target=self._keep, daemon=True)
        self._keeper.start()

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

    def _claim(self, strict: bool) -> int:
        """A node is ours while its sampler lives: the actor's name is taken once in the whole cluster."""
        up = nodes.alive()
        asked: dict[Node, Any] = {}
        for node in up:
            fits = node.kind == self._kind if self._kind else node.gpus == self._capacity.gpus and node.cpus > 0
            if (
                fits
                and node.id not in {*self.samplers, *self._refused}
                and len(self.samplers) + len(asked) < self._wanted
            ):
                options = {"name": f"sampler-{node.id}", "namespace": "feedbench", **cluster.on_node(node.id)}
                with suppress(ValueError, ray.exceptions.ActorAlreadyExistsError):
                    sampler = ray.remote(Sampler).options(**options).remote(node.address)
                    probe = sampler.call.remote(storage.first_unreachable, self._paths)
                    asked[node], self._kind = (sampler, [sampler.hardware.remote(), probe]), node.kind
        for node, (sampler, answers) in asked.items():
            try:
                hardware, unseen = ray.get(answers, timeout=_ANSWER_SECONDS)
            except ray.exceptions.RayError as error:
                hardware, unseen = None, None
                problem = (
                    f"feedbench does not start there ({str(error).strip().splitlines()[-1]}). Install it on every node"
                )
            if unseen:
                problem = (
                    f"it cannot see {unseen}. Put the data, the results and your code on storage that all nodes share"
                )
            elif (
                hardware
                and (first := next(iter(self.hardware.values()), None))
                and describe(first) != describe(hardware)
            ):
                problem = (
                    f"it has {describe(hardware)}, unlike the others, and results are never pooled across hardware"
                )
            elif hardware:
                self.samplers[node.id], self.hardware[node.id] = sampler, hardware
                continue
            ray.kill(sampler)
            self._refused.add(node.id)
            if strict and (unseen or not hardware):
                raise UsageError(f"the node {node.address} cannot take part: {problem}.")
            note(f"The node {node.address} takes no part: {problem}.")
        self._ask_for_more(up)
        return len(self.samplers)

    def _ask_for_more(self, up: list[Node]) -> None:
        """Waiting tasks die with the driver, where request_resources() would keep rented nodes up after a crash."""
        short = (self._wanted - len(self.samplers)) * (self._capacity.autoscales and not self._closing.is_set())
        wish = short, [node.id for node in up]
        if wish != self._demand[0]:
            for task in self._demand[1]:
                ray.cancel(task)
            whole = {"num_gpus": self._capacity.gpus, "num_cpus": 0 if self._capacity.gpus else self._capacity.cpus}
            new = {"ray.io/node-id": f"!in({','.join(wish[1])})"}
            self._demand = (
                wish,
                [ray.remote(_nothing).options(label_selector=new, **whole).remote() for _ in range(short)],
            )

    def _fit(self, node: Node) -> None:
        """Runs for as long as the node is held."""
        seats = self._config["seats"]
        station = Station(node.id, node.address, self.samplers[node.id], workers=node.gpus or seats)
        cause = f"the workers on {node.address} left"
        try:
            ray.get(self.board.add.remote(station))
            name = f"feedbench-{node.address}-{node.id[:6]}-{self._failures[node.id]}"
            worker_group.fit(node, station.workers, self._config, name, self._scratch)
        except Exception as error:
            cause = f"the workers on {node.address} were lost: {str(error).strip().splitlines()[-1][:200]}"
        if not self._closing.is_set():
            self._drop(node.id, cause)
            self._failures[node.id] += 1
            if self._failures[node.id] > 1:
                self._refused.add(node.id)
        del self._groups[node.id]

    def _drop(self, node_id: str, cause: str) -> None:
        if sampler := self.samplers.pop(node_id, None):
            note(f"{cause[0].upper()}{cause[1:]}.")
            self.board.remove.remote(node_id, cause)
            ray.kill(sampler)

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
            self._ask_for_more([])
            ray.get(self.board.close.remote(_CLOSE_SECONDS), timeout=2 * _CLOSE_SECONDS)
            deadline = time.monotonic() + _CLOSE_SECONDS
            for group in list(self._groups.values()):  # Ray Train gives back its placement groups
                group.join(max(deadline - time.monotonic(), 0))
            for actor in (*self.samplers.values(), self.board):
                ray.kill(actor)
