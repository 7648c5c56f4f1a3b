"""NVIDIA GPUs through NVML. What it cannot tell is None: with no driver, under MIG, or in a restricted container."""

from collections.abc import Callable
from typing import Any

import pynvml

from actors.contracts.record import GpuReading


def _asked(question: Callable[..., Any], *arguments: Any) -> Any:
    try:
        return question(*arguments)
    except pynvml.NVMLError:
        return None


class Gpus:
    """All of a node's GPUs by UUID: NVML numbers them otherwise than CUDA, and ignores CUDA_VISIBLE_DEVICES."""

    def __init__(self) -> None:
        _asked(pynvml.nvmlInit)
        count = _asked(pynvml.nvmlDeviceGetCount) or 0
        handles = filter(None, (_asked(pynvml.nvmlDeviceGetHandleByIndex, index) for index in range(count)))
        self._handles = {uuid: handle for handle in handles if (uuid := _asked(pynvml.nvmlDeviceGetUUID, handle))}

    def names(self) -> dict[str, str]:
        return {uuid: _asked(pynvml.nvmlDeviceGetName, handle) or "GPU" for uuid, handle in self._handles.items()}

    def driver(self) -> str | None:
        return _asked(pynvml.nvmlSystemGetDriverVersion)

    def read(self) -> list[GpuReading]:
        readings = []
        for uuid, handle in self._handles.items():
            rates = _asked(pynvml.nvmlDeviceGetUtilizationRates, handle)
            memory = _asked(pynvml.nvmlDeviceGetMemoryInfo, handle)
            readings.append(GpuReading(uuid=uuid, util_pct=rates and rates.gpu, memory_bytes=memory and memory.used))
        return readings
