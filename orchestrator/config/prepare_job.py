"""The settings of `prepare`."""

import os
from typing import Annotated, Any, Literal, Self

from pydantic import Field, model_validator

from feedbench.actors.contracts.layout import Compression, DatasetName, Encoding, Layout
from feedbench.actors.contracts.modality import MODALITIES, Modality, ModalityName
from feedbench.actors.contracts.names import SHARDED_FORMATS, UNCOMPRESSED_FORMATS, Format
from feedbench.actors.contracts.settings import (
    DEFAULT_DATA_DIR,
    IMAGE_FIELD_HELP,
    LABEL_FIELD_HELP,
    Count,
    Location,
    OneOrMore,
    Positive,
    Seconds,
    Setting,
    Settings,
)
from feedbench.actors.loaders import BUILT_IN

DEFAULT_INPUT = "data"


def has_default_input() -> bool:
    return os.path.isdir(DEFAULT_INPUT) and any(not name.startswith(".") for name in os.listdir(DEFAULT_INPUT))


class PrepareJob(Settings):
    modality: Annotated[ModalityName, Setting("", "|".join(MODALITIES))] = "text"
    input: Annotated[
        OneOrMore[Location] | None, Setting("files, folders, globs, URLs or a hub data set (./data)", "PATH")
    ] = None
    formats: Annotated[
        OneOrMore[Format],
        Setting(
            "also files, memmap and array_record, for the torch, memmap and grain loaders", "F", tags=("incidental",)
        ),
    ] = Field(default=list(SHARDED_FORMATS))
    output_dir: Annotated[Location, Setting("a folder or an s3:// URI", "DIR", tags=("incidental",))] = DEFAULT_DATA_DIR
    name: Annotated[
        DatasetName | None, Setting("to keep several layouts side by side (the modality)", "NAME", tags=("incidental",))
    ] = None
    resize: Annotated[
        Annotated[Positive, Field(ge=8, le=1 << 15)] | None, Setting("shrink pictures to this short side", "PIXELS")
    ] = None
    encoding: Annotated[Encoding, Setting("of pictures", "source|raw|jpeg:Q")] = "source"
    compression: Annotated[Compression, Setting("of the shards", "none|zstd")] = "none"
    shard_size: Annotated[Positive | None, Setting("the most samples in a shard", "SAMPLES")] = None
    shards: Annotated[Positive | None, Setting("or how many equal shards (64 or more)")] = None
    limit: Annotated[Positive | None, Setting("take only so many", "SAMPLES")] = None
    shuffle: Annotated[bool | None, Setting("store the samples in random order (the default for labelled images)")] = (
        None
    )
    seed: Annotated[Count, Setting("for --shuffle and --limit")] = 0
    text_field: Annotated[
        str, Setting("the field with the text, such as doc.body; txt, caption and messages are found too", "FIELD")
    ] = "text"
    label_field: Annotated[Location | None, Setting(LABEL_FIELD_HELP + ", or folder:N", "FIELD")] = None
    image_field: Annotated[Location | None, Setting(IMAGE_FIELD_HELP, "FIELD")] = None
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

    @property
    def layout(self) -> Layout:
        return Layout(resize=self.resize, encoding=self.encoding, compression=self.compression)

    @model_validator(mode="before")
    @classmethod
    def _formats_that_compress(cls, values: dict[str, Any]) -> dict[str, Any]:
        fit = [name for name in SHARDED_FORMATS if name not in UNCOMPRESSED_FORMATS]
        return {"formats": fit} | values if values.get("compression") == "zstd" else values

    @model_validator(mode="after")
    def _fits_together(self) -> Self:
        if self.shards and self.shard_size:
            raise ValueError("give --shards or --shard-size, not both")
        if self.label_field and "label" not in self.kind.fields:
            raise ValueError("--label-field is for --modality images")
        if self.image_field and "image" not in self.kind.fields:
            raise ValueError("--image-field is for --modality images or image+text")
        if self.layout.recodes and "image" not in self.kind.fields:
            raise ValueError("--resize and --encoding are for --modality images or image+text")
        if self.name in MODALITIES and self.name != self.modality:
            raise ValueError(f"--name {self.name} is another modality's, and this data is {self.modality}")
        if self.compression != "none" and (unfit := [name for name in self.formats if name in UNCOMPRESSED_FORMATS]):
            raise ValueError(f"the format {unfit[0]} is read as it lies, so it cannot be compressed")
        is_remote = "://" in self.output_dir.removeprefix("file://")
        if "files" in self.formats and ("image" not in self.kind.fields or is_remote):
            raise ValueError("the format files is for images on a local disk")
        if "memmap" in self.formats and (not self.kind.is_packed or is_remote):
            raise ValueError("the format memmap is for --modality tokens on a local disk")
        if "array_record" in self.formats and (missing := BUILT_IN["grain"].how_to_install()):
            raise ValueError(missing)
        return self
