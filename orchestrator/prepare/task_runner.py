"""Running prepare's tasks on the nodes that can see its files."""

import os
import time
import uuid
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import contextmanager
from itertools import islice
from typing import Any

from feedbench.actors.compat import ray as ray_compat
from feedbench.actors.contracts import storage
from feedbench.actors.contracts.errors import UsageError
from feedbench.actors.contracts.settings import DEFAULT_NODE_TIMEOUT
from feedbench.orchestrator.cluster import capacity, connection, nodes
from feedbench.orchestrator.cluster.nodes import Node
from feedbench.orchestrator.console import note, say

PRELOAD = ("feedbench.actors.prepare.tasks",)
_LOOK_SECONDS = 5
_QUIET_SECONDS = 60
_GO_ON = "Run the same command again: the finished work is kept."


class TaskRunner:
    def __init__(self, work: str, inputs: list[str], node_timeout: float | None) -> None:
        storage.write(probe := f"{work}/probes/{uuid.uuid4().hex}", "")
        workers = _nodes_with_free_cpus(node_timeout)
        problems = nodes.unreachable(workers, [probe, *(path for path in inputs if path.startswith("/"))])
        self._nodes = [node for node in workers if node.id not in problems]
        for node in workers:
            if node.id in problems and not self._nodes:
                raise UsageError(f"no node with a CPU can take part. As for {node.address}, {problems[node.id]}.")
            if node.id in problems:
                note(f"The node {node.address} takes no part: {problems[node.id]}.")
        self.cores = sum(node.cpus for node in self._nodes)

    def share(self, value: Any) -> Any:
        """An argument for many calls, which then travels once."""
        import ray

        return ray.put(value)

    def in_order(
        self, task: Callable[..., Any], calls: Iterable[tuple[Any, ...]], sparingly: bool = False
    ) -> Generator[Any, None, None]:
        """The results of a task's calls. Where few may be needed, `sparingly` starts one, then two, then four."""
        import ray

        selector = {"ray.io/node-id": f"in({','.join(node.id for node in self._nodes)})"}
        remote = ray.remote(task).options(label_selector=selector, scheduling_strategy="SPREAD")
        waiting, running = iter(calls), deque[Any]()
        ahead, most = (1, self.cores) if sparingly else (8 * self.cores,) * 2
        try:
            while True:
                running.extend(remote.remote(*call) for call in islice(waiting, max(ahead - len(running), 0)))
                if not running:
                    return
                result = self._result(running[0])
                running.popleft()
                yield result
                ahead = min(2 * ahead, most)
        except ray.exceptions.RayTaskError as error:
            raise error.cause from None
        except ray.exceptions.RayError as error:
            raise UsageError(
                f"a task was killed each time that Ray ran it ({type(error).__name__}). {_GO_ON}"
            ) from None
        finally:  # none may still be writing when the folder is published or used again
            self._end(list(running))

    def _end(self, calls: list[Any]) -> None:
        """Ray aborts the driver if a task is cancelled just as it answers. So short ones are left to finish."""
        import ray

        for seconds, spared in ((0.2, 2 * self.cores), (2, 0)):
            calls = ray.wait(calls, num_returns=len(calls), timeout=seconds, fetch_local=False)[1]
            for call in reversed(calls[spared:]):  # the first are running, or next to, and the rest are queued
                ray.cancel(call, force=True)
        ray.wait(calls, num_returns=len(calls), timeout=30, fetch_local=False)

    def _result(self, call: Any) -> Any:
        """A task may rightly take hours. But one that has no node left to run on would wait forever."""
        import ray

        began, quiet_seconds = time.monotonic(), _QUIET_SECONDS
        while True:
            try:
                return ray.get(call, timeout=_LOOK_SECONDS)
            except ray.exceptions.GetTimeoutError:
                if not set(self._nodes) & set(nodes.alive()):
                    raise UsageError(f"every node that was preparing the data has been lost. {_GO_ON}") from None
            if (waited := time.monotonic() - began) > quiet_seconds:
                quiet_seconds *= 2
                say(f"Waiting for a task that has run, or queued for a CPU, for {waited:.0f} s.")


@contextmanager
def task_runner(work: str, inputs: list[str], node_timeout: float | None) -> Iterator[TaskRunner]:
    with connection.connect(PRELOAD):
        yield TaskRunner(work, inputs, node_timeout)


def _nodes_with_free_cpus(node_timeout: float | None) -> list[Node]:
    """A node that is being measured has none, and a head often has none at all."""
    from feedbench.orchestrator.cluster.demand import Demand

    if connection.is_embedded():
        return nodes.alive()
    on_kuberay = "KUBERAY_GEN_RAY_START_CMD" in os.environ  # whose autoscaler the driver cannot see
    may_grow = bool(node_timeout or on_kuberay or capacity.autoscaled_nodes())
    patience = node_timeout or DEFAULT_NODE_TIMEOUT
    demand, began, told = Demand(cpus=1, gpus=0), time.monotonic(), False
    try:
        while True:
            up, free = nodes.alive(), ray_compat.free("CPU")
            with_cpus = [node for node in up if node.cpus]
            if found := [node for node in with_cpus if free.get(node.id, 0) >= 1]:
                return found
            if not with_cpus and not may_grow:
                raise UsageError("no node of the cluster has a CPU. Add one, or give --node-timeout to wait for one.")
            what = "other jobs to free a CPU" if with_cpus else "the autoscaler to start a node with CPUs"
            if time.monotonic() - began > patience:
                raise UsageError(f"waited {patience:g} s for {what}. Look at `ray status`, or raise --node-timeout.")
            if not told:
                say(f"Waiting up to {patience:g} s for {what}.")
                told = True
            demand.ask(int(may_grow), [node.id for node in up])
            time.sleep(0.5)
    finally:
        demand.withdraw()
