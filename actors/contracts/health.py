"""What is found on a node that bears on whether it is fit to measure on. `feedbench.analysis.health` judges it."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Card:
    uuid: str
    name: str
    capability: int | None  # 86 for compute capability 8.6
    tells_utilisation: bool


@dataclass(frozen=True)
class TorchBuild:
    version: str
    cuda: str | None
    kernels: list[str]  # such as sm_86, or compute_90 for code that a driver can compile for later cards


@dataclass(frozen=True)
class NodeFacts:
    cards: list[Card]  # all that NVML lists
    visible_gpus: int  # after CUDA_VISIBLE_DEVICES
    has_gpu_files: bool  # whether the kernel offers an NVIDIA device, whatever NVML says
    nvml_error: str | None
    driver: str | None
    driver_cuda: int | None  # the major version of the newest CUDA that libcuda runs; None without that library
    torch: TorchBuild | str | None  # or why it cannot be imported; None if that was not tried
    shm_free_bytes: int | None
    open_files: int  # the hard limit, up to which the ranks raise their own
    scratch: str
    scratch_free_bytes: int
    unreachable: str | None  # the first path that it cannot see
    versions: dict[str, str]
