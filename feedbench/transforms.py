"""The transforms that feedbench measures with, for your own loop. See docs/own-loaders.md."""

import os
from collections.abc import Callable
from typing import Any

from feedbench.actors import modalities
from feedbench.actors.contracts.manifest import Prepared, require_prepared
from feedbench.actors.contracts.names import Padding
from feedbench.actors.contracts.reference import Reference
from feedbench.actors.modalities.batching import with_batching
from feedbench.actors.modalities.pipeline import Pipeline, UserPipeline
from feedbench.actors.modalities.recipe import Recipe, read_bytes
from feedbench.orchestrator.plan import references

__all__ = ["Pipeline", "Recipe", "own", "read_bytes", "shared"]
Named = str | Callable[[Any], Any]


def shared(
    data: str | os.PathLike[str] | Prepared,
    seq_len: int = 128,
    padding: Padding = "fixed",
    collate: Named | None = None,
) -> Pipeline:
    """The shared transform for a prepared data set, such as data-output/text. `collate` is as for --collate."""
    pipeline = modalities.shared_pipeline(require_prepared(data), seq_len)
    return with_batching(pipeline, padding, _reference(collate, "collate") if collate else None)


def own(function: Named, collate: Named | None = None) -> Pipeline:
    """Your function of one sample, or its name as for --transform."""
    pipeline = UserPipeline(_reference(function, "the transform"))
    return with_batching(pipeline, None, _reference(collate, "collate") if collate else None)


def _reference(function: Named, role: str) -> Reference:
    return references.as_guest(references.resolve(function, role))
