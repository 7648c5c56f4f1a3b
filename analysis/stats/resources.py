"""GPU, CPU and memory figures from the nodes' readings."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from itertools import pairwise
from statistics import fmean
from typing import Any

from feedbench.actors.contracts.record import Hardware, HostSample, TrialRecord, Usage

GB = 1e9


@dataclass(frozen=True)
class Resources:
    """One epoch. Utilisation is the mean over the trial's GPUs or nodes, and memory is the fullest one's."""

    gpu_util_pct: float | None = None
    gpu_util_min: float | None = None
    gpu_mem_gb: float | None = None
    cpu_util_pct: float | None = None
    ram_used_gb: float | None = None
    shm_used_gb: float | None = None
    shm_peak_gb: float | None = None


def over(combine: Callable[[list[Any]], float], values: Iterable[float | None], unit: float = 1) -> float | None:
    """Combine what was measured; None if nothing was."""
    known = [value for value in values if value is not None]
    return combine(known) / unit if known else None


def cpu_pct(before: HostSample, after: HostSample, less_seconds: float = 0) -> float | None:
    total = after.total_cpu_seconds - before.total_cpu_seconds
    return (
        min(max(100 * (after.busy_cpu_seconds - before.busy_cpu_seconds - less_seconds) / total, 0), 100)
        if total > 0
        else None
    )


def store_cpu_pct(usages: list[Usage]) -> float | None:
    """The share of the nodes' cores that an imitated store's servers took."""
    total = sum(usage.after.total_cpu_seconds - usage.before.total_cpu_seconds for usage in usages)
    return 100 * sum(usage.store_cpu_seconds for usage in usages) / total if total > 0 else None


def resources(record: TrialRecord, epoch: int) -> Resources:
    used = {rank.gpu_uuid for rank in record.ranks}
    readings, loads = list[HostSample](), list[float | None]()
    for rank in record.ranks:
        if (usage := rank.epochs[epoch].usage) and record.nodes:
            series = record.nodes[rank.node].readings
            readings += (
                usage.before,
                usage.after,
                *(r for r in series if usage.before.time <= r.time <= usage.after.time),
            )
            loads.append(cpu_pct(usage.before, usage.after, usage.store_cpu_seconds))
    return of_readings(readings, loads, used)


def of_readings(readings: list[HostSample], loads: list[float | None], used: set[str | None]) -> Resources:
    gpus = [gpu for reading in readings for gpu in reading.gpus if gpu.uuid in used]
    return Resources(
        gpu_util_pct=over(fmean, (gpu.util_pct for gpu in gpus)),
        gpu_util_min=over(min, (gpu.util_pct for gpu in gpus)),
        gpu_mem_gb=over(max, (gpu.memory_bytes for gpu in gpus), GB),
        cpu_util_pct=over(fmean, loads),
        ram_used_gb=over(max, (reading.ram_bytes for reading in readings), GB),
        shm_used_gb=over(fmean, (reading.shm_bytes for reading in readings), GB),
        shm_peak_gb=over(max, (reading.shm_bytes for reading in readings), GB),
    )


def over_time(readings: list[HostSample], used: set[str | None], points: int = 60) -> dict[str, list[float | None]]:
    """One node and the GPUs that were `used`, thinned for a chart."""
    readings = readings[:: max(1, len(readings) // points)]
    names = "seconds", "gpu_util_pct", "gpu_mem_gb", "cpu_util_pct", "ram_used_gb"
    series: dict[str, list[float | None]] = {name: [] for name in names}
    for before, after in pairwise(readings):
        gpus = [gpu for gpu in after.gpus if gpu.uuid in used]
        on_gpus = over(fmean, (gpu.util_pct for gpu in gpus)), over(max, (gpu.memory_bytes for gpu in gpus), GB)
        values = after.time - readings[0].time, *on_gpus, cpu_pct(before, after), after.ram_bytes / GB
        for column, value in zip(series.values(), values, strict=True):
            column.append(value and round(value, 2))
    return series


def describe(hardware: Hardware) -> str:
    """What must be equal for two nodes' results to be pooled. Equal machines differ a little in usable memory."""
    gpus = sorted(hardware.gpu_names.values())
    cards = "".join(f", {gpus.count(name)} x {name}" for name in dict.fromkeys(gpus))
    return f"{hardware.cpus} x {hardware.cpu}, {float(f'{hardware.memory_bytes / GB:.2g}'):g} GB{cards}"
