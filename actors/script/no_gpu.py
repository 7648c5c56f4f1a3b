"""Lets a script that was written for GPUs get through its set-up where it has none."""

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch.nn.parallel import DistributedDataParallel
from torch.overrides import TorchFunctionMode

from feedbench.actors import compat


def _is_gpu(value: Any) -> bool:
    return isinstance(value, str | torch.device) and str(value).partition(":")[0] == "cuda"


class _OnCpu(TorchFunctionMode):
    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, named = getattr(function, "__name__", ""), dict(kwargs or {})
        if name in ("cuda", "pin_memory"):
            return args[0]
        if name in ("to", "_parse_to"):  # where a whole number is a GPU's
            args = ["cpu" if _is_gpu(each) or type(each) is int else each for each in args]
        if _is_gpu(named.get("device")) or type(named.get("device")) is int:
            named["device"] = "cpu"
        return function(*args, **named)


@contextmanager
def gpus_as_cpu() -> Iterator[None]:
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    wrap, load = DistributedDataParallel.__init__, torch.load

    def wrap_on_cpu(
        wrapper: Any, module: Any, device_ids: Any = None, output_device: Any = None, *rest: Any, **named: Any
    ) -> None:
        wrap(wrapper, module, None, None, *rest, **named)

    def load_on_cpu(f: Any, map_location: Any = None, *rest: Any, **named: Any) -> Any:
        return load(f, "cpu", *rest, **named)

    idle = {name: lambda *_, **__: None for name in ("set_device", "synchronize", "reset_peak_memory_stats")}
    changes: list[tuple[Any, str, Any]] = [(torch.cuda, name, value) for name, value in idle.items()]
    changes += (torch.cuda, "current_device", lambda: 0), (torch, "load", load_on_cpu)
    with ExitStack() as stack:
        for change in (*changes, (DistributedDataParallel, "__init__", wrap_on_cpu)):
            stack.enter_context(compat.replaced("torch", *change))
        stack.enter_context(_OnCpu())
        yield
