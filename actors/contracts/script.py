"""`--script`: what is learnt of a script's training loader, and what a trial may change in it."""

from typing import Literal

from pydantic import Field, PositiveInt

from feedbench.actors.contracts.base import Frozen
from feedbench.actors.contracts.observed import LoaderSettings

SCRIPT = "(script)"  # its loader goes by train.py:(script), which no function can


class ScriptOptions(Frozen):
    prefetch_factor: PositiveInt
    persistent_workers: bool
    pin_memory: bool
    transform: Literal["own", "recipe"]


class ScriptLoader(Frozen):
    settings: LoaderSettings
    batch_size: int  # as seen, where the settings have none
    can_change_batch_size: bool
    made_at: str  # the user's line
    by_trainer: bool  # Hugging Face's, which has other names for the settings
    recipe_levels: float | None  # of 255, by which a Recipe's pixels differed at most. None if it cannot stand in
    recipe_refusal: str | None = None  # why not, for a transform of images
    reads_files: bool = False  # as an ImageFolder does, so that a Recipe can decode them
    transform: bytes | None = Field(None, exclude=True, repr=False)  # pickled, as a function of a prepared sample

    @property
    def options(self) -> ScriptOptions:
        """As the script has them."""
        same = self.settings.model_dump(include={"persistent_workers", "pin_memory"})
        return ScriptOptions(prefetch_factor=self.settings.prefetch_factor or 2, transform="own", **same)


def is_script(loader: str) -> bool:
    return loader.endswith(f":{SCRIPT}")
