"""Learning about a script's loader without running code that might change what the script does."""

import copy
import dis
from typing import Any

import numpy as np
import torch
from torch.utils.data import IterableDataset

from feedbench.actors.compat import torch as torch_compat
from feedbench.actors.contracts.fingerprint import digest, fingerprint_of
from feedbench.actors.probe import fingerprints
from feedbench.actors.probe.callers import package_of
from feedbench.actors.probe.reachable import reachable
from feedbench.actors.probe.setup import length_of, samplers_in

_PLAIN_NAMES = frozenset(("len", "int", "min", "max", "round", "divmod", "math", "np", "torch", "dist"))
_CHANGING = ("FOR_ITER", "GET_ITER", "STORE_ATTR", "STORE_SUBSCR", "STORE_GLOBAL")


def _only_reckons(sized: Any) -> bool:
    """A __len__ of the user's may build an epoch's batches, draw random numbers, or read a whole stream."""
    kind = type(sized)
    code = getattr(getattr(kind, "__len__", None), "__code__", None)
    if not code or package_of(code.co_filename):
        return True
    steps = list(dis.get_instructions(code))
    return not any(
        step.opname in _CHANGING
        or (step.opname == "LOAD_GLOBAL" and step.argval not in _PLAIN_NAMES)
        or (
            step.opname in ("LOAD_ATTR", "LOAD_METHOD")
            and (step.argval.startswith("rand") or hasattr(getattr(kind, step.argval, None), "__get__"))
        )
        for step in steps
    )


def harmless_length(sized: Any) -> int | None:
    is_indexed = hasattr(sized, "__getitem__") and not hasattr(sized, "__iter__")  # so its sampler has asked already
    inner = getattr(sized, "__dict__", {}).get("dataset")
    parts = [*samplers_in(sized), inner if isinstance(inner, IterableDataset) else None]
    return length_of(sized) if is_indexed or all(map(_only_reckons, parts)) else None


def digest_of_values(dataset: Any) -> int:
    """The same in two processes whose data sets hold the same names and numbers, as far as they are looked at."""
    numbers = []
    for path, value in reachable(dataset=dataset):
        is_array = type(value) is np.ndarray or (type(value) is torch.Tensor and value.device.type == "cpu")
        if is_array and value.ndim:
            numbers += fingerprints.of_samples([value[:4]], sparing=True)[""].tolist()
        elif type(value) in (str, bytes, int, float):
            numbers.append(fingerprint_of(f"{path} {value!r:.300}"))
    return digest(np.array(numbers, np.uint64).data) >> 1


def batches_in(loader: Any) -> int | None:
    """len(), which for a stream would make torch warn from then on if more batches come."""
    is_stream = isinstance(loader.dataset, IterableDataset)
    if harmless_length(loader.dataset if is_stream else torch_compat.index_sampler(loader)) is None:
        return None
    return length_of(copy.copy(loader)) if _only_reckons(loader) else None
