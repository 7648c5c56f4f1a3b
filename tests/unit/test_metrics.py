"""NVML, faked since no test machine has a GPU, and the page cache, for real."""

import os
from pathlib import Path
from types import SimpleNamespace

import pynvml
import pytest
from support import cell_of, hardware, in_memory, record_of

from feedbench.actors.contracts.record import GpuSample, NodeRecord, Usage
from feedbench.actors.metrics import host, page_cache
from feedbench.actors.metrics.nvml import Gpus, visible_gpus
from feedbench.analysis.stats.resources import resources
from feedbench.orchestrator.sweep.live import _of_node


def _fails(code):
    def call(*_):
        raise pynvml.NVMLError(code)

    return call


@pytest.fixture
def three_gpus(monkeypatch):
    """An ordinary one, one under MIG, which has no utilisation, and one that the container may not open."""
    no_rates, no_access = _fails(pynvml.NVML_ERROR_NOT_SUPPORTED), _fails(pynvml.NVML_ERROR_NO_PERMISSION)
    answers = {
        "nvmlInit": lambda: None,
        "nvmlDeviceGetCount": lambda: 3,
        "nvmlDeviceGetHandleByIndex": lambda index: f"h{index}" if index < 2 else no_access(),
        "nvmlDeviceGetUUID": lambda handle: f"GPU-{handle}",
        "nvmlDeviceGetName": lambda handle: "Test GPU",
        "nvmlDeviceGetUtilizationRates": lambda handle: SimpleNamespace(gpu=0) if handle == "h0" else no_rates(),
        "nvmlDeviceGetMemoryInfo": lambda handle: SimpleNamespace(used=2 * 10**9),
    }
    for name, answer in answers.items():
        monkeypatch.setattr(pynvml, name, answer)
    return Gpus()


def test_what_nvml_cannot_tell_is_null_and_zero_stays_zero(three_gpus):
    assert [(gpu.uuid, gpu.util_pct) for gpu in three_gpus.read()] == [("GPU-h0", 0), ("GPU-h1", None)]
    points = [(p.name, p.labels["gpu"], p.value) for p in _of_node([host.read_host(three_gpus.read())], {"gpu": "all"})]
    assert [point for point in points if point[0].startswith("gpu")] == [
        ("gpu_util_pct", "0", 0),
        ("gpu_mem_gb", "0", 2),
        ("gpu_mem_gb", "1", 2),
    ]


def test_no_driver_is_no_gpu(monkeypatch):
    for name in ("nvmlInit", "nvmlDeviceGetCount"):
        monkeypatch.setattr(pynvml, name, _fails(pynvml.NVML_ERROR_DRIVER_NOT_LOADED))
    assert (Gpus().read(), host.hardware(Gpus(), "127.0.0.1").has_cuda) == ([], False)


def test_only_the_trials_own_gpu_within_the_epoch_counts():
    def reading(time, ours):
        gpus = [
            GpuSample(uuid="other", util_pct=100, memory_bytes=9 * 10**9),
            GpuSample(uuid="ours", util_pct=ours, memory_bytes=10**9),
        ]
        return host.read_host(gpus * bool(ours)).model_copy(
            update={"time": time, "total_cpu_seconds": 2 * time, "busy_cpu_seconds": time}
        )

    record = record_of(cell_of("a"), 100, epochs=1)
    usage = Usage(before=reading(10, None), after=reading(20, None), cpu_seconds=1, memory_bytes=None)
    epochs = [record.ranks[0].epochs[0].model_copy(update={"usage": usage})]
    node = NodeRecord(hardware=hardware(), readings=[reading(5, 1), reading(12, 60), reading(18, 80), reading(25, 1)])
    ranks = [record.ranks[0].model_copy(update={"gpu_uuid": "ours", "epochs": epochs})]
    found = resources(record.model_copy(update={"ranks": ranks, "nodes": [node]}), 0)
    assert (found.gpu_util_pct, found.gpu_util_min, found.gpu_mem_gb, found.cpu_util_pct) == (70, 60, 1, 50)


def test_the_page_cache_is_emptied_warmed_and_measured():
    Path("file").write_bytes(os.urandom(8 << 20))
    if in_memory("file"):
        pytest.skip("this file system keeps its files in memory")
    page_cache.empty(["file"])
    assert page_cache.resident_fraction(["file"]) < 0.05
    page_cache.warm(["file"])
    assert page_cache.resident_fraction(["file"]) == 1


@pytest.mark.parametrize(
    ("listed", "expected"),
    [(None, 2), ("", 0), ("-1", 0), ("NoDevFiles", 0), ("1", 1), ("0,-1,1", 1), ("0,7", 1), ("GPU-h1, 0", 2)],
)
@pytest.mark.usefixtures("three_gpus")
def test_gpus_are_counted_as_cuda_counts_them(listed, expected):
    assert visible_gpus({} if listed is None else {"CUDA_VISIBLE_DEVICES": listed}) == expected
