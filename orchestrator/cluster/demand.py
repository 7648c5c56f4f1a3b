"""Asking an autoscaler for nodes."""

from typing import Any

import ray


def _nothing() -> None:
    """A task that exists to be waited for: the autoscaler adds a node for it."""


class Demand:
    """Waiting tasks die with the driver, where request_resources() would keep rented nodes up after a crash."""

    def __init__(self, cpus: int, gpus: int) -> None:
        self._size = {"num_cpus": cpus, "num_gpus": gpus}
        self._wish: tuple[int, list[str]] | None = None
        self._tasks: list[Any] = []

    def ask(self, nodes: int, other_than: list[str]) -> None:
        if (nodes, other_than) != self._wish:
            for task in self._tasks:
                ray.cancel(task)
            new = {"ray.io/node-id": f"!in({','.join(other_than)})"}
            self._wish = nodes, other_than
            self._tasks = [
                ray.remote(_nothing).options(label_selector=new, **self._size).remote() for _ in range(nodes)
            ]

    def withdraw(self) -> None:
        self.ask(0, [])
