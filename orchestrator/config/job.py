"""The settings of `run`, `audit` and `tune`, from flags, a job file or Python."""

import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, JsonValue, PlainSerializer, PlainValidator, model_validator

from feedbench.actors.contracts.errors import UsageError
from feedbench.actors.contracts.names import Modality
from feedbench.actors.contracts.trial import Step
from feedbench.orchestrator.config.job_file import read_job_file, refuse_hidden_values
from feedbench.orchestrator.config.prepare_job import DEFAULT_DATA_DIR
from feedbench.orchestrator.config.settings import (
    DEFAULT_NODE_TIMEOUT,
    Count,
    Location,
    OneOrMore,
    Positive,
    Seconds,
    Settings,
)

Command = Literal["run", "audit", "tune"]
DEFAULT_OUTPUT_DIR = "results/raw"
_SMOKE_TEST = {"max_batches": 20, "epochs": 1, "repeats": 1}
_ALL_BATCH_SIZES = [32, 64, 128]
_LONGEST_STEP_MS = 3_600_000


def _step(value: Any) -> Step:
    match = re.fullmatch(r"(train|forward|none)|sleep:\s*(\d+\.?\d*|\.\d+)(?:\s*ms)?", str(value).strip())
    if not match:
        raise ValueError("should be train, forward, none, or sleep:MS such as sleep:20")
    if match[2] and float(match[2]) > _LONGEST_STEP_MS:
        raise ValueError(f"should sleep for {_LONGEST_STEP_MS:,} ms at most")
    return Step(kind=match[1]) if match[1] else Step(kind="sleep", sleep_ms=float(match[2]))


def _function(value: Any) -> Any:
    if not (callable(value) or isinstance(value, str)):
        raise ValueError("should be a name, file.py:fn, module:fn or a function")
    return value


def label_of(function: str | Callable[..., Any]) -> str:
    if isinstance(function, str):
        return function
    inner = getattr(function, "func", function)  # of a functools.partial
    return f"{inner.__module__}:{getattr(inner, '__name__', type(inner).__name__)}"


Function = Annotated[Any, PlainValidator(_function), PlainSerializer(label_of, when_used="unless-none")]


class Job(Settings):
    loader: OneOrMore[Function] | None = None
    dataset: OneOrMore[Modality] | None = None
    batch_size: OneOrMore[Annotated[Positive, Field(le=1 << 24)]] = Field(default=[64])
    num_workers: OneOrMore[Count] | None = None
    ranks: OneOrMore[Positive] | None = None
    options: dict[str, JsonValue] = Field(default={})
    epochs: Annotated[Positive, Field(le=100_000)] = 3
    max_batches: Positive | None = None
    repeats: Positive = 3
    step: Annotated[Step, PlainValidator(_step), PlainSerializer(str)] = Step(kind="train")
    shuffle: bool = True
    drop_last: bool = False
    seed: Annotated[Count, Field(lt=1 << 31)] = 0
    cache: Literal["warm", "cold"] = "warm"
    samples: Positive | None = None
    id_key: Annotated[str, BeforeValidator(str)] = "id"
    model: Function = None
    transform: Function = None
    seq_len: Annotated[Positive, Field(le=1 << 20)] = 128
    data_dir: Location = DEFAULT_DATA_DIR
    output_dir: Location = DEFAULT_OUTPUT_DIR
    pushgateway: str = "localhost:9091"
    profile: bool = False
    diagnose: bool = False
    stall_timeout: Seconds = 300
    nodes: Positive | None = None
    gpus_per_node: Positive | None = None
    node_timeout: Seconds = DEFAULT_NODE_TIMEOUT
    all: bool = False
    smoke_test: bool = False
    resume: bool = False
    dry_run: bool = False
    check_resume: bool = False
    strict: bool = False
    min_shuffle_score: Annotated[float, Field(ge=0, le=1)] = 0.1

    @model_validator(mode="before")
    @classmethod
    def _shorthands(cls, values: dict[str, Any]) -> dict[str, Any]:
        """They only change defaults: what the user gave stands."""
        defaults: dict[str, Any] = {}
        if values.get("smoke_test") is True:
            defaults |= _SMOKE_TEST
        if values.get("all") is True:
            defaults["batch_size"] = _ALL_BATCH_SIZES
        return defaults | values

    @classmethod
    def load(cls, file: str | Path | None, overrides: Mapping[str, Any]) -> Self:
        """A job file's settings, with flags or keyword arguments over them."""
        given = {key: value for key, value in overrides.items() if value is not None}
        if not file:
            return cls.build(given)
        from_file = {key: value for key, value in read_job_file(Path(file)).items() if key not in given}
        refuse_hidden_values(Path(file), from_file)
        try:
            cls.build(from_file)
        except UsageError as error:
            raise UsageError(f"{file}: {error}") from None
        return cls.build(from_file | given)
