"""Running prepare's tasks on the nodes that can see its files."""

import uuid
from collections import deque
from collections.abc import Callable, Generator, Iterable
from itertools import islice
from typing import Any

from actors.contracts import storage
from actors.contracts.errors import UsageError
from analysis.text import count
from orchestrator import nodes
from orchestrator.console import note


class Workers:
    def __init__(self, work: str, inputs: list[str]) -> None:
        storage.write(probe := f"{work}/probes/{uuid.uuid4().hex}", "")
        workers = [node for node in nodes.alive() if node.cpus]
        blind = nodes.unreachable(workers, [probe, *(path for path in inputs if path.startswith("/"))])
        self._nodes = [node for node in workers if node.id not in blind]
        if not self._nodes:
            raise UsageError(
                f"no node with a CPU can see {next(iter(blind.values()), probe)}. "
                "Put the input and --output-dir on storage that the nodes share."
            )
        if blind:
            note(f"{count(len(blind), 'node')} cannot see {next(iter(blind.values()))}, and will take no part.")
        self.cores = sum(node.cpus for node in self._nodes)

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
                yield ray.get(running.popleft())
                ahead = min(2 * ahead, most)
        except ray.exceptions.RayTaskError as error:
            raise error.cause from None
        finally:  # none may still be writing when the folder is published or used again
            for result in running:
                ray.cancel(result, force=True)
            ray.wait(list(running), num_returns=len(running), timeout=30)
