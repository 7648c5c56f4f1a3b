"""The names of the live gauges, which the exporters and the Grafana dashboard share."""

from typing import NamedTuple

JOB = "feedbench"
LABELS = ("loader", "dataset", "batch_size", "node", "gpu")
GAUGES = {
    "samples_per_sec": "Samples a second, over the node's ranks",
    "data_stall_pct": "Time spent waiting for data, %",
    "gpu_util_pct": "GPU utilisation, %",
    "gpu_mem_gb": "GPU memory in use, GB",
    "cpu_util_pct": "CPU utilisation, %",
    "ram_used_gb": "RAM in use, GB",
    "shm_used_gb": "Shared memory in use, GB",
}


class Point(NamedTuple):
    name: str
    labels: dict[str, str]
    value: float
