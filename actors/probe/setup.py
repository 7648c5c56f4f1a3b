"""Reading a DataLoader's settings off its data set and samplers."""

from collections.abc import Callable
from typing import Any

import numpy as np
from torch.utils.data import (
    ConcatDataset,
    DistributedSampler,
    IterableDataset,
    Subset,
    SubsetRandomSampler,
    WeightedRandomSampler,
)

from feedbench.actors.compat import cpython
from feedbench.actors.compat.torch import Iteration
from feedbench.actors.contracts.fingerprint import digest
from feedbench.actors.probe.reachable import reachable

_RESAMPLING = ("ResampledShards", "ResampledShardList")  # WebDataset's


def length_of(sized: Any) -> int | None:
    try:
        return len(sized)
    except Exception:  # a len() that raises is one that is not offered
        return None


def under_subsets(dataset: Any, indices: np.ndarray) -> tuple[Any, np.ndarray]:
    while isinstance(dataset, Subset):
        dataset, indices = dataset.dataset, np.asarray(dataset.indices, np.int64)[indices]
    return dataset, indices


def samplers_in(sampler: Any) -> list[Any]:
    """It and those that it wraps, the outermost first."""
    found: list[Any] = []
    while sampler is not None and len(found) < 8:
        found.append(sampler)
        facts = getattr(sampler, "__dict__", {})
        sampler = facts.get("batch_sampler", facts.get("sampler"))
    return found


def setup_of(iteration: Iteration, counts_samples: bool, length_of: Callable[[Any], int | None]) -> dict[str, Any]:
    """The fields of a `Setup`. `counts_samples` is whether an item of the data set is one sample, and not a batch."""
    dataset, samplers = iteration.dataset, samplers_in(iteration.sampler)
    stock = [each for each in samplers if is_stock_batch_sampler(each)] if iteration.collates else []
    sizing = [each for each in samplers if type(each).__name__ != "BatchSamplerShard"]  # accelerate's only deals out
    batch_size = stock[0].batch_size if stock and stock[0] is sizing[0] else None
    replacing = [each for each in samplers if getattr(each, "replacement", None) is True]
    if iteration.is_stream:
        replacing = [each for _, each in reachable(dataset=dataset) if type(each).__name__ in _RESAMPLING]
    facts: dict[str, Any] = {"length": length_of(dataset) if counts_samples else None}
    if not iteration.is_stream and facts["length"]:
        batches = length_of(iteration.sampler)
        facts["sampler_length"] = batches and batch_size and batches * batch_size
        facts["replicas"] = next((each.num_replicas for each in samplers if isinstance(each, DistributedSampler)), None)
        facts["weights"] = next(
            (len(each.weights) for each in samplers if isinstance(each, WeightedRandomSampler)), None
        )
        chooser = next((each for each in samplers if isinstance(each, SubsetRandomSampler)), None)
        if chooser is not None or isinstance(dataset, Subset):
            chosen = np.arange(len(dataset)) if chooser is None else np.asarray(chooser.indices, np.int64)
            whole, members = under_subsets(dataset, chosen)
            subset = digest(np.sort(members).data) >> 1
            facts |= {"length": len(members), "subset": subset, "whole_length": length_of(whole)}
        elif isinstance(dataset, ConcatDataset):
            facts["parts"] = np.diff(dataset.cumulative_sizes, prepend=0).tolist()
    return facts | {
        "is_stream": iteration.is_stream,
        "batch_size": batch_size,
        "has_batch_sampler": iteration.collates and not batch_size,
        "drop_last": any(getattr(each, "drop_last", None) is True for each in samplers),
        "replacement": type(replacing[0]).__name__ if replacing else None,
        "persistent": iteration.persistent,
    }


def is_stock_batch_sampler(sampler: Any) -> bool:
    return type(sampler).__name__ == "BatchSampler" and type(sampler).__module__.startswith(("torch.", "torchdata."))


def _steps_of(transform: Any) -> list[str]:
    steps = getattr(transform, "__dict__", {}).get("transforms")
    return [type(step).__name__ for step in steps] if isinstance(steps, list) else []


def settings_of(loader: Any) -> dict[str, Any]:
    """The fields of a `LoaderSettings`, as the script gave them to its DataLoader."""
    dataset = loader.dataset
    while isinstance(dataset, Subset) or type(dataset).__name__ == "IterableDatasetShard":  # accelerate's
        dataset = dataset.dataset
    sized = [getattr(each, "batch_size", None) for each in (loader, *samplers_in(loader.batch_sampler))]
    return {
        "dataset": type(dataset).__name__,
        "batch_size": next((each for each in sized if type(each) is int), None),
        "num_workers": int(loader.num_workers),
        "prefetch_factor": loader.prefetch_factor if loader.num_workers else None,
        "persistent_workers": bool(loader.persistent_workers),
        "pin_memory": bool(loader.pin_memory),
        "uses_fork_server": not loader.multiprocessing_context and cpython.start_method() == "forkserver",
        "is_stream": isinstance(loader.dataset, IterableDataset),
        "transform": _steps_of(getattr(dataset, "__dict__", {}).get("transform")),
    }
