"""One module for each kind of data. Each has `pipeline(data, seq_len)` and the models that it can feed."""

import importlib
from typing import TYPE_CHECKING

from feedbench.actors.compat import torch as torch_compat
from feedbench.actors.contracts.names import TINY_MODEL
from feedbench.actors.contracts.reference import Reference

if TYPE_CHECKING:
    from feedbench.actors.contracts.manifest import Prepared
    from feedbench.actors.modalities.pipeline import Pipeline

# What the built-in models import, so that it can be imported once for all trials.
MODEL_IMPORTS = {
    "gpt2": ("transformers.models.gpt2.modeling_gpt2",),
    "resnet18": ("torchvision.models",),
    "clip": ("transformers.models.clip.modeling_clip",),
    TINY_MODEL: (),
}


def model_reference(name: str) -> Reference:
    return Reference(label=name, source="feedbench.actors.modalities.models", name=name.capitalize())


def model_preload(name: str, trains: bool) -> list[str]:
    """What a model's step imports. A user's model has no entry."""
    optimiser = [torch_compat.PRELOAD_FOR_OPTIMISER] if trains else []
    return ["feedbench.actors.modalities.models", *MODEL_IMPORTS.get(name, ()), *optimiser]


def shared_pipeline(data: "Prepared", seq_len: int) -> "Pipeline":
    return importlib.import_module(data.manifest.kind.import_name).pipeline(data, seq_len)
