"""The settings of `run`, `audit` and `tune`, from flags, a job file or Python."""

import re
from collections.abc import Callable
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, JsonValue, PlainSerializer, PlainValidator, model_validator

from feedbench.actors.contracts.base import Frozen
from feedbench.actors.contracts.imitation import Storage
from feedbench.actors.contracts.layout import DatasetName
from feedbench.actors.contracts.modality import MODALITIES, ModalityName
from feedbench.actors.contracts.names import Padding
from feedbench.actors.contracts.settings import (
    DEFAULT_DATA_DIR,
    DEFAULT_NODE_TIMEOUT,
    DEFAULT_OUTPUT_DIR,
    IMAGE_FIELD_HELP,
    LABEL_FIELD_HELP,
    Count,
    Duration,
    Location,
    OneOrMore,
    Positive,
    Seconds,
    Setting,
    Settings,
)

Command = Literal["run", "audit", "tune"]
_SMOKE_TEST = {"max_batches": 20, "epochs": 1, "repeats": 1}
_EPOCHS = _REPEATS = 3  # of a run that is timed by epochs
_ALL_BATCH_SIZES = [32, 64, 128]
_LONGEST_STEP_MS = 3_600_000
_GRID, _TRIAL, _OWN, _WHERE = "the grid (each takes one or more values)", "each trial", "your own code", "where"
_SHARDS = "your own shards, read where they lie"


class Step(Frozen):
    kind: Literal["train", "forward", "none", "sleep"]
    sleep_ms: float = 0

    @property
    def has_model(self) -> bool:
        return self.kind in ("train", "forward")

    @property
    def in_lockstep(self) -> bool:
        """Whether each rank's step waits for the other ranks."""
        return self.kind in ("train", "sleep")

    def __str__(self) -> str:
        return f"sleep:{self.sleep_ms:g}" if self.kind == "sleep" else self.kind


def _step(value: Any) -> Step:
    if isinstance(value, Step):
        return value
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


class TrialSettings(Settings):
    """Those that reach the ranks as they are: a rank finds each in its `TrialSpec`."""

    epochs: Annotated[
        Annotated[Positive, Field(le=100_000)] | None,
        Setting("go through whole epochs, in place of a window", "N", _TRIAL, ("compared",), audit_default=2),
    ] = None
    max_batches: Annotated[Positive | None, Setting("cut each epoch short", "N", _TRIAL, ("compared",))] = None
    step: Annotated[
        Step,
        PlainValidator(_step),
        PlainSerializer(str),
        Setting("train, forward, none, or sleep:MS in place of a GPU", "STEP", _TRIAL, ("compared", "speed")),
    ] = Step(kind="train")
    shuffle: Annotated[bool, Setting("read in stored order", group=_TRIAL, tags=("compared",))] = True
    drop_last: Annotated[bool, Setting("drop each rank's short batch", group=_TRIAL, tags=("compared",))] = False
    seed: Annotated[Count, Field(lt=1 << 31), Setting("", "N", _TRIAL)] = 0
    seq_len: Annotated[
        Positive, Field(le=1 << 20), Setting("tokens that a text is cut or padded to", "N", _TRIAL, ("compared",))
    ] = 128
    cache: Annotated[
        Literal["auto", "warm", "cold"],
        Setting("the page cache; auto is warm if the data fits in memory", "auto|warm|cold", _TRIAL, ("speed",)),
    ] = "auto"
    profile: Annotated[bool, Setting("write Chrome traces of 5 batches", group=_TRIAL, tags=("speed",))] = False
    diagnose: Annotated[bool, Setting("also time each loader alone, cold and warm", group=_TRIAL, tags=("speed",))] = (
        False
    )
    stall_timeout: Annotated[
        Seconds, Setting("stop a trial that makes no progress", "SECONDS", _TRIAL, ("incidental",))
    ] = 300
    id_key: Annotated[
        str, BeforeValidator(str), Setting("the key, or position in a tuple, of a batch's ids", "KEY", _OWN)
    ] = "id"
    check_resume: Annotated[
        bool, Setting("save at several places, and restore each in new processes", only_for=("audit",))
    ] = False
    stored_shuffled: Annotated[
        bool, Setting("the data is stored in random order, so neighbours in a batch do no harm", tags=("incidental",))
    ] = False


class Job(TrialSettings):
    loader: Annotated[OneOrMore[Function] | None, Setting("{loaders}, or your file.py:fn", "L", _GRID)] = None
    dataset: Annotated[
        OneOrMore[DatasetName] | None,
        Setting(f"{', '.join(MODALITIES)}, or a --name of prepare (all that are prepared)", "NAME", _GRID),
    ] = None
    imitate_storage: Annotated[
        OneOrMore[Storage] | None,
        Setting("serve the data as s3, or with this delay and bandwidth; none is the disk", "s3|MS:MBPS", _GRID),
    ] = None
    batch_size: Annotated[OneOrMore[Annotated[Positive, Field(le=1 << 24)]], Setting("for each rank", "N", _GRID)] = (
        Field(default=[64])
    )
    num_workers: Annotated[
        OneOrMore[Count] | None, Setting("for each rank (its share of the cores; 4 in an audit)", "N", _GRID)
    ] = None
    ranks: Annotated[OneOrMore[Positive] | None, Setting("DDP ranks (the GPUs of one node, or 1)", "N", _GRID)] = None
    padding: Annotated[
        OneOrMore[Padding] | None,
        Setting("of text: fixed, to --seq-len, or to the batch's longest (fixed)", "P", _GRID),
    ] = None
    options: Annotated[dict[str, JsonValue], Setting(None)] = Field(default={})
    all: Annotated[
        bool, Setting("every loader and data set, at batch sizes 32, 64 and 128", group=_GRID, tags=("unsaved",))
    ] = False
    layouts: Annotated[
        bool, Setting("try no other layouts of the data", group=_GRID, tags=("incidental",), only_for=("tune",))
    ] = True
    repeats: Annotated[
        Positive | None,
        Setting("so many for every cell, in place of as many as it needs", "N", _TRIAL, audit_default=1),
    ] = None
    time_budget: Annotated[
        Duration, Setting("for the whole command: 90s, 10m, 2h", "TIME", _TRIAL, ("incidental", "speed"))
    ] = 600
    by_epochs: Annotated[
        bool,
        Setting("llm-data-bench's defaults: 3 epochs, 3 repeats, 4 workers", group=_TRIAL, tags=("unsaved", "speed")),
    ] = False
    smoke_test: Annotated[bool, Setting("20 batches, 1 epoch, 1 repeat", group=_TRIAL, tags=("unsaved",))] = False
    input: Annotated[
        OneOrMore[Location] | None, Setting("WebDataset, MDS, LitData, Parquet or Arrow shards", "PATH", _SHARDS)
    ] = None
    modality: Annotated[ModalityName | None, Setting("(from a first look)", "|".join(MODALITIES), _SHARDS)] = None
    text_field: Annotated[
        Location | None, Setting("the field with the text or tokens, such as doc.body", "FIELD", _SHARDS, ("compared",))
    ] = None
    label_field: Annotated[Location | None, Setting(LABEL_FIELD_HELP, "FIELD", _SHARDS)] = None
    image_field: Annotated[Location | None, Setting(IMAGE_FIELD_HELP, "FIELD", _SHARDS, ("compared",))] = None
    tokenizer: Annotated[Location | None, Setting("for text (gpt2)", "NAME|DIR", _SHARDS, ("compared",))] = None
    samples: Annotated[
        Positive | None, Setting("the size of a loader's own data, where that cannot be seen", "N", _OWN, ("compared",))
    ] = None
    script: Annotated[
        Location | None,
        Setting("take the training loader out of it. Its set-up runs in each trial", '"train.py ARGS"', _OWN),
    ] = None
    transform: Annotated[Function, Setting("in place of the shared one", "file.py:fn", _OWN, ("compared",))] = None
    collate: Annotated[
        Function, Setting("makes a batch of a list of transformed samples", "file.py:fn", _OWN, ("compared",))
    ] = None
    model: Annotated[Function, Setting("{models}, or file.py:fn", "MODEL", _OWN, ("speed",))] = None
    data_dir: Annotated[Location, Setting("prepare's --output-dir", "DIR", _WHERE, ("incidental",))] = DEFAULT_DATA_DIR
    output_dir: Annotated[Location, Setting("for the results", "DIR", _WHERE, ("incidental",))] = DEFAULT_OUTPUT_DIR
    pushgateway: Annotated[str, Setting("for live gauges", "HOST:PORT", _WHERE, ("incidental", "speed"))] = (
        "localhost:9091"
    )
    nodes: Annotated[Positive | None, Setting("the most to use (all)", "N", _WHERE, ("incidental", "speed"))] = None
    gpus_per_node: Annotated[
        Positive | None, Setting("ask the autoscaler for --nodes such nodes", "N", _WHERE, ("speed",))
    ] = None
    node_timeout: Annotated[
        Seconds, Setting("how long to wait for nodes", "SECONDS", _WHERE, ("incidental", "speed"))
    ] = DEFAULT_NODE_TIMEOUT
    dry_run: Annotated[bool, Setting("show the grid and what it needs, and run nothing", tags=("unsaved",))] = False
    resume: Annotated[
        bool, Setting("finish the latest run of this job", tags=("unsaved",), only_for=("run", "audit"))
    ] = False
    strict: Annotated[
        bool, Setting("warnings and checks that could not be made fail too", tags=("incidental",), only_for=("audit",))
    ] = False
    min_shuffle_score: Annotated[
        float, Field(ge=0, le=1), Setting("the floor on shuffle quality", "X", tags=("incidental", "speed"))
    ] = 0.1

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

    @model_validator(mode="after")
    def _fits_together(self) -> Self:
        for name in ("modality", "text_field", "label_field", "image_field", "tokenizer"):
            if getattr(self, name) and not self.input:
                raise ValueError(
                    f"{self.flag(name)} describes the shards in --input. For prepared data, give it to prepare"
                )
        if self.input and (self.samples or self.data_dir != DEFAULT_DATA_DIR):
            raise ValueError(f"give --input or {'--samples' if self.samples else '--data-dir'}, not both")
        if self.input and len({*(self.dataset or ()), *filter(None, [self.modality])}) > 1:
            raise ValueError("the shards in --input are one data set, of one modality")
        if self.input and not set(self.dataset or ()) <= set(MODALITIES):
            raise ValueError("--dataset names prepared data, and --input your own shards. Give one of them")
        if self.padding and (self.collate or self.transform):
            raise ValueError("--padding is the shared transform's. Your own --collate or --transform does its own")
        return self

    def for_command(self, command: Command) -> Self:
        """With its defaults settled. `epochs` is then None for windows, and `repeats` where the budget deals them."""
        defaults: dict[str, int | None] = {}
        if command == "audit":
            defaults = {name: each.audit_default for name, each in self.described().items() if each.audit_default}
        elif self.epochs or self.max_batches or (self.by_epochs and not self.given("time_budget")):
            defaults = {"epochs": _EPOCHS, "repeats": None if self.given("time_budget") else _REPEATS}
        return self.model_copy(update={name: value for name, value in defaults.items() if not getattr(self, name)})
