"""NVIDIA GPUs through NVML. What it cannot tell is None: with no driver, under MIG, or in a restricted container."""

import os
from collections.abc import Callable, Mapping
from typing import Any

import pynvml

from feedbench.actors.contracts.record import GpuSample


def _asked(question: Callable[..., Any], *arguments: Any) -> Any:
    try:
        return question(*arguments)
    except pynvml.NVMLError:
        return None


class Gpus:
    """All of a node's GPUs by UUID: NVML numbers them otherwise than CUDA, and ignores CUDA_VISIBLE_DEVICES."""

    def __init__(self) -> None:
        self.error: str | None = None
        try:
            pynvml.nvmlInit()
        except pynvml.NVMLError as error:
            self.error = str(error)
        count = _asked(pynvml.nvmlDeviceGetCount) or 0
        handles = filter(None, (_asked(pynvml.nvmlDeviceGetHandleByIndex, index) for index in range(count)))
        self._handles = {uuid: handle for handle in handles if (uuid := _asked(pynvml.nvmlDeviceGetUUID, handle))}

    def names(self) -> dict[str, str]:
        return {uuid: _asked(pynvml.nvmlDeviceGetName, handle) or "GPU" for uuid, handle in self._handles.items()}

    def driver(self) -> str | None:
        return _asked(pynvml.nvmlSystemGetDriverVersion)

    def capabilities(self) -> dict[str, int | None]:
        """As 86 for compute capability 8.6."""
        ask = getattr(pynvml, "nvmlDeviceGetCudaComputeCapability", lambda _: None)
        found = {uuid: _asked(ask, handle) for uuid, handle in self._handles.items()}
        return {uuid: pair and 10 * pair[0] + pair[1] for uuid, pair in found.items()}

    def read(self) -> list[GpuSample]:
        readings = []
        for uuid, handle in self._handles.items():
            rates = _asked(pynvml.nvmlDeviceGetUtilizationRates, handle)
            memory = _asked(pynvml.nvmlDeviceGetMemoryInfo, handle)
            readings.append(GpuSample(uuid=uuid, util_pct=rates and rates.gpu, memory_bytes=memory and memory.used))
        return readings


def visible_gpus(environment: Mapping[str, str] = os.environ) -> int:
    """How many CUDA will show. It reads CUDA_VISIBLE_DEVICES up to the first entry that names none, such as -1."""
    uuids = list(Gpus().names())
    if (listed := environment.get("CUDA_VISIBLE_DEVICES")) is None:
        return len(uuids)
    found = 0
    for entry in map(str.strip, listed.split(",")):
        by_uuid = entry.startswith("GPU-") and any(uuid.startswith(entry) for uuid in uuids)
        if not (by_uuid or entry.startswith("MIG-") or (entry.isdecimal() and int(entry) < len(uuids))):
            break
        found += 1
    return min(found, len(uuids))
