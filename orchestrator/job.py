"""The settings of `run`, `audit` and `tune`, from flags, a job file or Python."""

import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, JsonValue, PlainSerializer, PlainValidator, model_validator

from actors.contracts.errors import UsageError
from actors.contracts.names import Modality
from actors.contracts.secrets import HIDDEN, SECRET_NAME, redact
from actors.contracts.trial import Step
from orchestrator.prepare_job import DEFAULT_DATA_DIR
from orchestrator.settings import Count, Location, OneOrMore, Positive, Settings

Command = Literal["run", "audit", "tune"]
DEFAULT_OUTPUT_DIR = "results/raw"
_SMOKE_TEST = {"max_batches": 20, "epochs": 1, "repeats": 1}
_ALL_BATCH_SIZES = [32, 64, 128]


def _step(value: Any) -> Step:
    match = re.fullmatch(r"(train|forward|none)|sleep:\s*(\d+\.?\d*|\.\d+)(?:\s*ms)?", str(value).strip())
    if not match:
        raise ValueError("should be train, forward, none, or sleep:MS such as sleep:20")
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
Seconds = Annotated[float, Field(gt=0, allow_inf_nan=False)]


class Job(Settings):
    loader: OneOrMore[Function] | None = None
    dataset: OneOrMore[Modality] | None = None
    batch_size: OneOrMore[Positive] = Field(default=[64])
    num_workers: OneOrMore[Count] | None = None
    ranks: OneOrMore[Positive] | None = None
    options: dict[str, JsonValue] = Field(default={})
    epochs: Positive = 3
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
    node_timeout: Seconds = 900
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
        from_file = _read(Path(file)) if file else {}
        try:
            cls.build({key: value for key, value in from_file.items() if key not in given})
        except UsageError as error:
            raise UsageError(f"{file}: {error}") from None
        return cls.build(from_file | given)


def without_secrets(value: Any, name: str = "") -> Any:
    """Settings as they may be stored and shown."""
    if isinstance(value, dict):
        return {key: without_secrets(item, str(key)) for key, item in value.items()}
    if isinstance(value, list):
        return [without_secrets(item, name) for item in value]
    if isinstance(value, str):
        return HIDDEN if SECRET_NAME.search(name) else redact(value)
    return value


def _read(file: Path) -> dict[str, Any]:
    from ruamel.yaml import YAML, YAMLError

    try:
        content = YAML(typ="safe", pure=True).load(file.read_bytes())
    except OSError as error:
        raise UsageError(f"cannot read the job file {file}: {error.strerror}.") from error
    except YAMLError as error:
        mark, problem = getattr(error, "problem_mark", None), getattr(error, "problem", None) or error
        raise UsageError(f"{file}{f', line {mark.line + 1}' if mark else ''}: not valid YAML: {problem}.") from error
    if not isinstance(content, dict):
        raise UsageError(f"{file} should hold settings, such as `loader: [webdataset, ray]`.")
    settings: dict[str, Any] = {}
    for key, value in content.items():
        name = str(key).replace("-", "_")
        if name == "no_shuffle" and isinstance(value, bool):
            name, value = "shuffle", not value
        if name in settings:
            raise UsageError(f"{file} sets {name} twice.")
        # Lists take spaces on the command line, and people carry that over.
        is_list = name in ("batch_size", "num_workers", "ranks", "dataset") and isinstance(value, str)
        settings[name] = value.replace(",", " ").split() if is_list else value
    return settings
