"""The actor that samples a node. A plain class: Ray wraps it at the edge."""

import threading
import time
from collections.abc import Callable
from typing import Any, TypeVar

from feedbench.actors.contracts.record import Hardware, HostSample, NodeRecord
from feedbench.actors.metrics.host import hardware, read_host
from feedbench.actors.metrics.nvml import Gpus

T = TypeVar("T")
PERIOD_SECONDS = 0.5
_MOST_READINGS = 4000  # beyond that, a trial's series is thinned to every second reading


class Sampler:
    def __init__(self, address: str) -> None:
        self._gpus = Gpus()
        self._hardware = hardware(self._gpus, address)
        self._lock = threading.Lock()
        self._recent = [read_host(self._gpus.read())]
        self._series: list[HostSample] | None = None
        self._keep_every = 1
        threading.Thread(target=self._sample, daemon=True).start()

    def __repr__(self) -> str:
        return f"sampler-{self._hardware.address}"

    def _sample(self) -> None:
        count = 0
        while True:
            time.sleep(PERIOD_SECONDS)
            reading = read_host(self._gpus.read())
            count += 1
            with self._lock:
                self._recent = [*self._recent[-2:], reading]
                if self._series is not None and count % self._keep_every == 0:
                    self._series.append(reading)
                    if len(self._series) > _MOST_READINGS:
                        self._series, self._keep_every = self._series[::2], 2 * self._keep_every

    def hardware(self) -> Hardware:
        return self._hardware

    def call(self, function: Callable[..., T], *arguments: Any) -> T:
        """Run a small function on this node, without the second that a new Ray worker would take to start."""
        return function(*arguments)

    def recent(self) -> list[HostSample]:
        """The last second's readings."""
        return self._recent

    def begin(self) -> None:
        with self._lock:
            self._series, self._keep_every = [read_host(self._gpus.read())], 1

    def so_far(self) -> NodeRecord:
        return NodeRecord(hardware=self._hardware, readings=[*(self._series or ()), read_host(self._gpus.read())])

    def end(self) -> NodeRecord:
        with self._lock:
            record, self._series = self.so_far(), None
        return record
