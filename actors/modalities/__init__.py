"""One module for each kind of data. Each has `pipeline(data, seq_len)` and the models that it can feed."""

from feedbench.actors.contracts.names import TINY_MODEL
from feedbench.actors.contracts.reference import Reference

# What the built-in models import, so that it can be imported once for all trials.
MODEL_IMPORTS = {
    "gpt2": ("transformers.models.gpt2.modeling_gpt2",),
    "resnet18": ("torchvision.models",),
    "clip": ("transformers.models.clip.modeling_clip",),
    TINY_MODEL: (),
}


def model_reference(name: str) -> Reference:
    return Reference(label=name, source="feedbench.actors.modalities.models", name=name.capitalize())
