"""The live gauges, and the two places that they go: a Pushgateway and Ray's own metrics."""

from collections.abc import Callable
from contextlib import suppress

from prometheus_client import CollectorRegistry, Gauge, delete_from_gateway, push_to_gateway

from feedbench.actors.contracts.gauges import GAUGES, JOB, LABELS, Point

_TIMEOUT_SECONDS = 2


class Pushgateway:
    """One group for the whole sweep. Each push replaces it, so a series that has ended is gone with the next."""

    def __init__(self, address: str, run: str, on_failure: Callable[[str], None]) -> None:
        self._where = {"gateway": address, "job": JOB, "grouping_key": {"run": run}, "timeout": _TIMEOUT_SECONDS}
        self._on_failure = on_failure
        self._pushed = self._failed = False

    def push(self, points: list[Point]) -> None:
        registry = CollectorRegistry()
        gauges = {name: Gauge(name, meaning, LABELS, registry=registry) for name, meaning in GAUGES.items()}
        for point in points:
            gauges[point.name].labels(**point.labels).set(point.value)
        try:
            push_to_gateway(registry=registry, **self._where)  # type: ignore[arg-type]
            self._pushed = True
        except Exception as error:  # whatever listens there, or does not, the sweep goes on
            if not self._failed:
                self._on_failure(str(getattr(error, "reason", error)))
            self._pushed, self._failed = False, True

    def remove(self) -> None:
        if self._pushed:
            with suppress(OSError):
                delete_from_gateway(**self._where)  # type: ignore[arg-type]


class RayMetrics:
    """Ray puts `ray_` before each name, and drops a series that is no longer set."""

    def __init__(self) -> None:
        from ray.util import metrics

        self._gauges = {name: metrics.Gauge(name, meaning, LABELS) for name, meaning in GAUGES.items()}

    def push(self, points: list[Point]) -> None:
        for point in points:
            self._gauges[point.name].set(point.value, point.labels)
