"""The transforms that feedbench measures with, for your own loop. See docs/own-loaders.md."""

import os
from collections.abc import Callable
from typing import Any

from feedbench.actors import modalities
from feedbench.actors.contracts.manifest import require_prepared
from feedbench.actors.modalities.pipeline import Pipeline, UserPipeline
from feedbench.actors.modalities.recipe import Recipe, read_bytes
from feedbench.orchestrator.plan import references

__all__ = ["Pipeline", "Recipe", "own", "read_bytes", "shared"]


def shared(data: str | os.PathLike[str], seq_len: int = 128) -> Pipeline:
    """The shared transform for a prepared data set, such as data-output/text."""
    return modalities.shared_pipeline(require_prepared(data), seq_len)


def own(function: str | Callable[[Any], Any]) -> Pipeline:
    """Your function of one sample, or its name as for --transform."""
    return UserPipeline(references.as_guest(references.resolve(function, "the transform")))
