"""Stands in for NVIDIA's module on the test cluster's nodes: one GPU, 73% busy."""

from types import SimpleNamespace


class NVMLError(Exception):
    pass


_ANSWERS = {
    "nvmlInit": None,
    "nvmlSystemGetDriverVersion": "1.0",
    "nvmlDeviceGetCount": 1,
    "nvmlDeviceGetHandleByIndex": "handle",
    "nvmlDeviceGetUUID": "GPU-test",
    "nvmlDeviceGetName": "Test GPU",
    "nvmlDeviceGetUtilizationRates": SimpleNamespace(gpu=73),
    "nvmlDeviceGetMemoryInfo": SimpleNamespace(used=5 * 10**9),
}


def __getattr__(name):
    if name not in _ANSWERS:
        raise AttributeError(name)
    return lambda *_: _ANSWERS[name]
