"""Asks a data set how many shards it can deal out to workers, to explain why some of them sat idle."""

import sys
import warnings
from collections.abc import Iterator
from typing import Any

from feedbench.actors import compat
from feedbench.actors.compat import datasets_shards
from feedbench.actors.contracts.errors import UsageError


def count_shards(dataset: Any, rank: int, ranks: int, quietly: bool = False) -> dict[str, Any] | None:
    """If the library has changed, the finding goes without its explanation, and a warning says so."""
    for candidate in _nearby(dataset, depth=2):
        try:
            if _is(candidate, "datasets", "IterableDataset"):
                return datasets_shards.count_shards(candidate)
            if _is(candidate, "webdataset", "DataPipeline") and hasattr(candidate.pipeline[0], "urls"):
                return _webdataset(candidate, rank, ranks)
        except (AttributeError, LookupError, TypeError, UsageError) as error:
            library = "datasets" if _is(candidate, "datasets", "IterableDataset") else "webdataset"
            if not quietly:
                warnings.warn(str(compat.changed(library, f"its count of shards ({error})")), stacklevel=1)
            return None
    return None


def _is(value: Any, module: str, kind: str) -> bool:
    return isinstance(value, getattr(sys.modules.get(module), kind, ()))


def _nearby(value: Any, depth: int) -> Iterator[Any]:
    """The data set, and what a thin wrapper around it holds."""
    yield value
    if depth:
        for held in list(getattr(value, "__dict__", {}).values()):
            yield from _nearby(held, depth - 1)


def _webdataset(pipeline: Any, rank: int, ranks: int) -> dict[str, Any]:
    files = len(pipeline.pipeline[0].urls)
    by_node = ranks > 1 and any(getattr(stage, "__name__", "") == "split_by_node" for stage in pipeline.pipeline)
    effective = len(range(rank, files, ranks)) if by_node else files
    reduced_by = [f"split_by_node left {effective} for this rank"] if by_node else []
    return {"library": "webdataset", "files": files, "effective": effective, "reduced_by": reduced_by}
