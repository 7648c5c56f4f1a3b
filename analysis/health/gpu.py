"""Whether torch can run on a node's GPUs, and NVML can watch them."""

import re
from collections.abc import Iterator

from feedbench.actors.contracts.health import Card, NodeFacts, TorchBuild
from feedbench.analysis.health.check import Check
from feedbench.analysis.text import count, listed

_LEAST_DRIVER = {11: 450, 12: 525, 13: 580}  # for each major version of CUDA
# PyTorch's builds for x86-64, newest first: their CUDA, and the compute capabilities that they have kernels for.
_WHEELS = {"cu132": (13, (75, 80, 86, 90, 100, 120)), "cu126": (12, (50, 60, 70, 75, 80, 86, 90))}


def gpu_checks(facts: NodeFacts, ray_gpus: int | None) -> Iterator[Check]:
    """`ray_gpus` is how many Ray lists, on a cluster."""
    yield _nvml(facts)
    if isinstance(facts.torch, str):
        yield Check("driver", "fail", f"torch cannot be imported: {facts.torch}.", "Install feedbench again.")
    elif facts.torch and facts.visible_gpus:
        yield _driver(facts, facts.torch)
    else:
        yield Check("driver", "skip", "CUDA has no GPU to use, so the ranks run on the CPU.")
    if ray_gpus and ray_gpus > facts.visible_gpus:
        message = f"Ray lists {count(ray_gpus, 'GPU')}, and CUDA would show {facts.visible_gpus}."
        remedy = f"Start Ray there with --num-gpus {facts.visible_gpus}, or mend CUDA_VISIBLE_DEVICES or the driver."
        yield Check("gpu_count", "fail" if facts.cards and facts.driver_cuda else "warn", message, remedy)


def _nvml(facts: NodeFacts) -> Check:
    if not facts.cards and (facts.has_gpu_files or "mismatch" in (facts.nvml_error or "")):
        message = f"There is an NVIDIA GPU, but NVML cannot read it ({facts.nvml_error or 'it lists none'})."
        remedy = "Make `nvidia-smi` work: reboot after a driver upgrade, and start a container with --gpus all."
        return Check("nvml", "fail", message, remedy)
    if not facts.cards:
        return Check("nvml", "skip", f"NVML finds no GPU ({facts.nvml_error or 'it lists none'}).")
    names = [card.name for card in facts.cards]
    cards = ", ".join(f"{names.count(name)} x {name}" for name in dict.fromkeys(names))
    if not all(card.tells_utilisation for card in facts.cards):
        message = f"NVML gives no utilisation for {cards}, so gpu_util_pct will be null."
        return Check("nvml", "warn", message, "If MIG is on, measure on a whole GPU.")
    return Check("nvml", "pass", f"NVML reads {cards}.")


def _driver(facts: NodeFacts, torch: TorchBuild) -> Check:
    if not torch.cuda:
        return Check("driver", "fail", f"torch {torch.version} was built without CUDA.", _remedy(facts, torch))
    problems = []
    needed = int(torch.cuda.partition(".")[0])
    if not _driver_runs(facts, needed):
        least = f"driver {_LEAST_DRIVER[needed]} or later" if needed in _LEAST_DRIVER else "a newer driver"
        problems.append(f"is built for CUDA {torch.cuda}, which needs {least}, and the driver is {facts.driver}")
    lacking = [card for card in facts.cards if not _has_kernels(torch.kernels, card)]
    # CUDA numbers the cards otherwise than NVML, so of those that are hidden we know only how many they are.
    if len(lacking) > len(facts.cards) - facts.visible_gpus:
        cards = dict.fromkeys(f"{card.name} (sm_{card.capability})" for card in lacking)
        problems.append(f"has no kernels for {listed(cards)}")
    if problems:
        return Check("driver", "fail", f"torch {torch.version} {'; and it '.join(problems)}.", _remedy(facts, torch))
    return Check("driver", "pass", f"The driver {facts.driver} and the GPUs suit torch {torch.version}.")


def _driver_runs(facts: NodeFacts, cuda: int) -> bool:
    if facts.driver_cuda:
        return facts.driver_cuda >= cuda
    return int((facts.driver or "0").partition(".")[0]) >= _LEAST_DRIVER.get(cuda, 0)


def _has_kernels(kernels: list[str], card: Card) -> bool:
    """Machine code runs on later cards of its own generation, and intermediate code on all later cards."""
    if not card.capability or not kernels:
        return True
    return any(
        int(built) <= card.capability and (kind == "compute" or int(built) // 10 == card.capability // 10)
        for kind, built in re.findall(r"(sm|compute)_(\d+)", " ".join(kernels))
    )


def _remedy(facts: NodeFacts, torch: TorchBuild) -> str:
    fitting = {
        name: cuda
        for name, (cuda, built) in _WHEELS.items()
        if all(_has_kernels([f"sm_{each}" for each in built], card) for card in facts.cards)
    }
    if not fitting:
        return "No wheel of this torch has kernels for these GPUs. Hide the odd one with CUDA_VISIBLE_DEVICES, if any."
    usable = next((name for name, cuda in fitting.items() if _driver_runs(facts, cuda)), None)
    name = usable or next(iter(fitting))
    version = torch.version.partition("+")[0]
    install = (
        f"the wheel torch {version}+{name}, with its torchvision: "
        f"uv pip install --torch-backend {name} --reinstall-package torch --reinstall-package torchvision "
        f"torch=={version} torchvision"
    )
    if usable:
        return f"Install {install}"
    upgrade = f"Upgrade the driver to {_LEAST_DRIVER[fitting[name]]} or later"
    has_it = torch.cuda and int(torch.cuda.partition(".")[0]) == fitting[name]
    return f"{upgrade}." if has_it else f"{upgrade}, and install {install}"
