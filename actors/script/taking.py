"""Runs a script until it first iterates its training loader.

The trial then goes on inside that call, and ends the process there. To unwind the script would run its `finally`
blocks, and one of those may save the untrained model over a checkpoint.
"""

import multiprocessing
import os
import runpy
import sys
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any, NoReturn

import torch
import torch.distributed as dist
import torch.multiprocessing
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.utils.data import DataLoader, get_worker_info

from feedbench.actors import compat
from feedbench.actors.compat import cpython
from feedbench.actors.compat import torch as torch_compat
from feedbench.actors.probe import callers
from feedbench.actors.probe.setup import settings_of
from feedbench.actors.script.no_gpu import gpus_as_cpu

_ITERATING = ("__iter__", "iterator", "iterator1", "invoke")
_replaced = partial(compat.replaced, "torch")
_LOOKED_FOR = "feedbench looks for a torch DataLoader that is iterated with gradients on, and not for validation"


class NoLoader(Exception):
    pass


@dataclass(frozen=True)
class Taken:
    loader: Any  # what the script iterates
    dataloader: Any  # the torch DataLoader inside it, or itself
    made_at: str
    by_trainer: bool
    uses_fork_server: bool  # outside a trial


def _outermost(dataloader: Any) -> Any:
    """Accelerate's loader and WebDataset's iterate a DataLoader, and do more."""
    found = dataloader
    for frame in callers.stack():
        if frame.f_code.co_name not in _ITERATING:
            break
        owner = frame.f_locals.get("self")
        is_pipeline = isinstance(owner, getattr(sys.modules.get("webdataset"), "DataPipeline", ()))
        found = owner if is_pipeline or isinstance(owner, DataLoader) else found
    return found


def take_loader(words: list[str], on_gpu: bool, then: Callable[[Taken | NoLoader], NoReturn]) -> NoReturn:
    stack, made_at, pid = ExitStack(), dict[int, str](), os.getpid()

    def wrap_iter(make_iterator: Callable[[Any], Any]) -> Callable[[Any], Any]:
        def taking(loader: Any) -> Any:
            if os.getpid() != pid or get_worker_info() or callers.role() != "training":
                return make_iterator(loader)
            packages = {callers.package_of(frame.f_code.co_filename) for frame in callers.stack()}
            where = made_at.get(id(loader.dataset), callers.own_place())
            uses_fork_server = settings_of(loader)["uses_fork_server"]
            taken = Taken(_outermost(loader), loader, where, "transformers" in packages, uses_fork_server)
            stack.close()
            with cpython.forking():
                then(taken)

        return taking

    def noting_place(loader: Any, name: str, value: Any) -> None:
        if name == "dataset":
            made_at.setdefault(id(value), callers.own_place())
        set_attribute(loader, name, value)

    def stepping(*_: Any) -> NoReturn:
        then(NoLoader(f"the script began to train, and no loader was seen. {_LOOKED_FOR}"))

    def in_this_rank(function: Callable[..., Any], args: tuple[Any, ...] = (), *_: Any, **__: Any) -> None:
        function(int(os.environ["LOCAL_RANK"]), *args)

    import torchdata.stateful_dataloader  # noqa: F401 - so that its loader is wrapped too

    set_attribute = DataLoader.__setattr__
    stack.enter_context(torch_compat.wrapping_iter(wrap_iter))
    stack.enter_context(_replaced(DataLoader, "__setattr__", noting_place))
    stack.enter_context(register_optimizer_step_pre_hook(stepping))
    # The ranks are started and joined already.
    stack.enter_context(_replaced(dist, "init_process_group", lambda *_, **__: None))
    stack.enter_context(_replaced(torch.multiprocessing, "spawn", lambda fn, *a, **k: in_this_rank(fn, *a, **k)))
    if not on_gpu:
        stack.enter_context(gpus_as_cpu())
    os.environ.update(TORCHELASTIC_RUN_ID="feedbench", WANDB_MODE="disabled")
    multiprocessing.set_start_method(None, force=True)
    try:
        if words[0] == "-m":
            sys.argv = words[1:]
            runpy.run_module(words[1], run_name="__main__", alter_sys=True)
        else:
            sys.argv = list(words)
            sys.path.insert(0, os.path.dirname(os.path.realpath(words[0])))
            runpy.run_path(words[0], run_name="__main__")
    except SystemExit as end:
        if end.code:
            then(NoLoader(f"the script exited with {end.code!r} before it iterated a loader"))
    then(NoLoader(f"the script ended, and no loader was seen. {_LOOKED_FOR}"))
