"""The settings of `prepare`."""

import os
from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from feedbench.actors.contracts.modality import MODALITIES, Modality, ModalityName
from feedbench.actors.contracts.names import SHARDED_FORMATS, Format
from feedbench.actors.contracts.settings import (
    DEFAULT_DATA_DIR,
    Location,
    OneOrMore,
    Positive,
    Seconds,
    Setting,
    Settings,
)

DEFAULT_INPUT = "data"


def has_default_input() -> bool:
    return os.path.isdir(DEFAULT_INPUT) and any(not name.startswith(".") for name in os.listdir(DEFAULT_INPUT))


class PrepareJob(Settings):
    modality: Annotated[ModalityName, Setting("", "|".join(MODALITIES))] = "text"
    input: Annotated[
        OneOrMore[Location] | None, Setting("files, folders, globs, URLs or a hub data set (./data)", "PATH")
    ] = None
    formats: Annotated[OneOrMore[Format], Setting("also files, for the torch loader", "F", tags=("incidental",))] = (
        Field(default=list(SHARDED_FORMATS))
    )
    output_dir: Annotated[Location, Setting("a folder or an s3:// URI", "DIR", tags=("incidental",))] = DEFAULT_DATA_DIR
    shard_size: Annotated[Positive | None, Setting("the most samples in a shard", "SAMPLES")] = None
    shards: Annotated[Positive | None, Setting("or how many equal shards (64 or more)")] = None
    limit: Annotated[Positive | None, Setting("take only the first so many", "SAMPLES")] = None
    text_field: Annotated[str, Setting("the field or column with the text; txt and caption are found too", "NAME")] = (
        "text"
    )
    tokenizer: Annotated[Location | None, Setting("saved beside the data (gpt2)", "NAME|DIR")] = None
    seq_len: Annotated[Positive, Field(ge=2, le=1 << 22), Setting("tokens in a sample of the tokens modality")] = 1024
    on_bad_sample: Annotated[
        Literal["fail", "skip"], Setting("stop at a bad sample, or list it and go on", "fail|skip")
    ] = "fail"
    node_timeout: Annotated[
        Seconds | None, Setting("how long to wait for a free CPU (900)", "SECONDS", tags=("incidental",))
    ] = None
    force: Annotated[bool, Setting("write the data again, even if it is up to date", tags=("incidental",))] = False

    @property
    def kind(self) -> Modality:
        return MODALITIES[self.modality]

    @model_validator(mode="after")
    def _fits_together(self) -> Self:
        if self.shards and self.shard_size:
            raise ValueError("give --shards or --shard-size, not both")
        if "files" in self.formats and (
            "image" not in self.kind.fields or "://" in self.output_dir.removeprefix("file://")
        ):
            raise ValueError("the format files is for images on a local disk")
        return self
