"""Watching a sweep: a line or a bar for its progress, and the live gauges."""

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from statistics import fmean
from typing import Any

import ray

from feedbench.actors.contracts.gauges import Point
from feedbench.actors.contracts.job import Job
from feedbench.actors.contracts.record import HostSample
from feedbench.actors.contracts.trial import TrialSpec
from feedbench.actors.metrics.prometheus import Pushgateway, RayMetrics
from feedbench.actors.runtime.counters import EPOCH, MARKS, PHASE, SAMPLES, WAITED_MICROSECONDS
from feedbench.actors.runtime.messages import Heartbeat, Phase
from feedbench.analysis.stats.resources import GB, cpu_pct
from feedbench.analysis.stats.trials import TrialSummary
from feedbench.analysis.text import duration
from feedbench.orchestrator.cluster import connection
from feedbench.orchestrator.cluster.node_pool import NodePool
from feedbench.orchestrator.console import note, progress_bar, say

_PERIOD_SECONDS = 1

Report = tuple[float, list[Heartbeat]]


class Live:
    """The driver sends the gauges, so that `localhost` is its own, from a thread that no trial waits for."""

    def __init__(
        self, pool: NodePool, job: Job, run: str, total: int | None, budget_left: Callable[[], float] | None
    ) -> None:
        """There is a `total` of trials, or a budget, or in a search with fixed repeats neither."""
        self._pool, self._total, self._budget_left = pool, total, budget_left
        self._seconds: list[float] = []  # of the trials that have ended
        # By trial: when its first samples were seen, how many they were, and the rate since.
        self._so_far: dict[str, tuple[float, int, float]] = {}
        self.specs: dict[str, TrialSpec] = {}  # of the trials under way
        self._first_seen: dict[str, float] = {}
        self._before: dict[str, Report] = {}
        self._bar = progress_bar(with_eta=True)
        self._task = self._bar.add_task("starting the workers", total=total, eta="")
        self._stop = threading.Event()
        self._thread = threading.Thread(target=self._watch, daemon=True)

        def complain(cause: str) -> None:
            if job.given("pushgateway"):  # most machines have none at the default address
                note(f"No Pushgateway answers at {job.pushgateway} ({cause}). The run goes on without it.")

        self._gateway = Pushgateway(job.pushgateway, run, complain) if job.pushgateway else None
        self._sinks: list[Any] = [*filter(None, [self._gateway]), *([] if connection.is_embedded() else [RayMetrics()])]

    def __enter__(self) -> "Live":
        self._bar.start()
        self._thread.start()
        return self

    def __exit__(self, *error: object) -> None:
        self._stop.set()
        self._thread.join(0.3)  # not for a gateway that hangs
        self._bar.stop()
        for name, (_, _, rate) in list(self._so_far.items()):
            if rate > 0 and (spec := self.specs.get(name)) and not spec.probe:
                say(f"{spec.cell.name} was stopped at {rate:,.0f} samples/s. That is unaudited, and is not recorded.")
        if self._gateway:
            self._gateway.remove()

    def end(self, trial: TrialSummary) -> None:
        del self.specs[trial.name]
        self._so_far.pop(trial.name, None)
        if not trial.probe:
            self._seconds.append(trial.seconds)
            self._bar.advance(self._task)

    def eta(self) -> str:
        if self._budget_left:
            return f"ETA {duration(left)} at most" if (left := self._budget_left()) > 1 else ""
        under_way, at_once = list(self._so_far.items()), max(len(self._pool.samplers), 1)
        whole = self._seconds or [
            spec.epochs
            * min(spec.samples, (spec.max_batches or spec.samples) * spec.cell.ranks * spec.cell.batch_size)
            / rate
            for name, (_, _, rate) in under_way
            if rate and (spec := self.specs.get(name)) and spec.epochs
        ]
        if not whole or not self._total or not (trials := self._total - len(self._seconds)):
            return ""
        each = fmean(whole)
        spent = sum(min(time.monotonic() - self._first_seen.get(name, time.monotonic()), each) for name, _ in under_way)
        return f"ETA {duration(max(trials * each - spent, 1) / min(at_once, trials))}"

    def _watch(self) -> None:
        while not self._stop.wait(_PERIOD_SECONDS):
            with suppress(ray.exceptions.RayError):  # a node is being lost, which the pool deals with
                running = ray.get(self._pool.broker.running.remote(), timeout=5)
                self._pool.pass_on_messages()
                points, lines = self._look(running)
                self._bar.update(
                    self._task, description="; ".join(lines[:2]) + (" ..." if len(lines) > 2 else ""), eta=self.eta()
                )
                for sink in [] if self._stop.is_set() else self._sinks:
                    sink.push(points)

    def _look(self, running: dict[str, tuple[list[str], Report | None]]) -> tuple[list[Point], list[str]]:
        samplers = {node: self._pool.samplers.get(node) for held, _ in running.values() for node in held}
        asked = {node: sampler.recent.remote() for node, sampler in samplers.items() if sampler}
        readings = dict(zip(asked, ray.get(list(asked.values()), timeout=5), strict=True))
        addresses = [hardware.address for hardware in self._pool.hardware.values()]
        points, lines = list[Point](), []
        for name, (held, report) in running.items():
            if not (spec := self.specs.get(name)):
                continue
            rate, before = 0.0, self._before.get(name)
            for index, node in enumerate(held):
                address = self._pool.hardware[node].address
                labels = {"loader": spec.cell.loader, "dataset": spec.cell.dataset, "gpu": "all"}
                labels |= {"batch_size": str(spec.cell.batch_size), "node": address}
                if addresses.count(address) > 1:
                    labels["node"] += f"-{node[:6]}"
                values = _progress(
                    before, report, range(index * (each := spec.cell.ranks // len(held)), (index + 1) * each)
                )
                rate += values.get("samples_per_sec", 0)
                points += [Point(gauge, labels, value) for gauge, value in values.items()]
                points += _of_node(readings[node], labels) if node in readings else ()
            self._first_seen.setdefault(name, time.monotonic())
            if report and (samples := sum(heartbeat.counters[SAMPLES] for heartbeat in report[1])):
                since, before_then, _ = self._so_far.get(name, (report[0], samples, 0))
                self._so_far[name] = since, before_then, (samples - before_then) / (report[0] - since or 1)
            of = f"/{spec.epochs}" if spec.epochs else ""
            epoch = f" epoch {report[1][0].counters[EPOCH] + 1}{of}, {rate:,.0f}/s" if report and rate else ""
            lines.append(name + epoch)
        self._before = {name: report for name, (_, report) in running.items() if report}
        return points, lines


def _progress(before: Report | None, now: Report | None, ranks: range) -> dict[str, float]:
    if not before or not now or now[0] <= before[0] or now[1][0].stage != before[1][0].stage:
        return {}
    earlier = {heartbeat.rank: heartbeat.counters for heartbeat in before[1]}
    gains = [
        [b - a for a, b in zip(earlier[heartbeat.rank], heartbeat.counters, strict=True)]
        for heartbeat in now[1]
        if heartbeat.rank in ranks
    ]
    seconds = now[0] - before[0]
    values = {"samples_per_sec": sum(gain[SAMPLES] for gain in gains) / seconds}
    if any(gain[SAMPLES] for gain in gains):
        values["data_stall_pct"] = min(max(gain[WAITED_MICROSECONDS] for gain in gains) / 1e4 / seconds, 100)
    elif any(heartbeat.counters[PHASE] == Phase.LOOPING and not heartbeat.counters[MARKS] % 2 for heartbeat in now[1]):
        values["data_stall_pct"] = 100  # a wait is counted when it ends, and this one has not
    return values


def _of_node(readings: list[HostSample], labels: dict[str, str]) -> Iterator[Point]:
    """What cannot be measured is left out, and never sent as 0."""
    last = readings[-1]
    values = [
        ("cpu_util_pct", labels, cpu_pct(readings[0], last), 1),
        ("ram_used_gb", labels, last.ram_bytes, GB),
        ("shm_used_gb", labels, last.shm_bytes, GB),
    ]
    for index, gpu in enumerate(last.gpus):
        own = labels | {"gpu": str(index)}
        values += ("gpu_util_pct", own, gpu.util_pct, 1), ("gpu_mem_gb", own, gpu.memory_bytes, GB)
    return (Point(name, own, value / unit) for name, own, value, unit in values if value is not None)
