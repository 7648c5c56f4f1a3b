"""The settings of `prepare`."""

import os
from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from feedbench.actors.contracts.names import FORMATS, Format, Modality
from feedbench.orchestrator.config.settings import Location, OneOrMore, Positive, Seconds, Settings

DEFAULT_INPUT = "data"
DEFAULT_DATA_DIR = "data-output"
DEFAULT_PACKED_TOKENS = 1024


def has_default_input() -> bool:
    return os.path.isdir(DEFAULT_INPUT) and any(not name.startswith(".") for name in os.listdir(DEFAULT_INPUT))


class PrepareJob(Settings):
    modality: Modality = "text"
    input: OneOrMore[Location] | None = None
    formats: OneOrMore[Format] = list(FORMATS)  # noqa: RUF012 - pydantic copies defaults
    output_dir: Location = DEFAULT_DATA_DIR
    shard_size: Positive | None = None
    shards: Positive | None = None
    limit: Positive | None = None
    text_field: str = "text"
    tokenizer: Location | None = None
    seq_len: Annotated[Positive, Field(ge=2, le=1 << 22)] = DEFAULT_PACKED_TOKENS
    on_bad_sample: Literal["fail", "skip"] = "fail"
    # These shape no sample, so no manifest holds them.
    node_timeout: Seconds | None = Field(None, exclude=True)
    force: bool = Field(False, exclude=True)

    @model_validator(mode="after")
    def _one_way_to_shard(self) -> Self:
        if self.shards and self.shard_size:
            raise ValueError("give --shards or --shard-size, not both")
        return self
