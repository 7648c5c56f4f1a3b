"""The raw facts of a run, as stored. Every judgement of them is made in `analysis`."""

import io
from datetime import UTC, datetime
from typing import Any, Literal, TypeVar

import numpy as np
import orjson
from pydantic import Field

from feedbench.actors.contracts import storage
from feedbench.actors.contracts.arrays import Array
from feedbench.actors.contracts.base import Frozen
from feedbench.actors.contracts.declaration import Declaration
from feedbench.actors.contracts.errors import UsageError
from feedbench.actors.contracts.in_place import InPlace
from feedbench.actors.contracts.job import Step
from feedbench.actors.contracts.layout import Layout, Loss
from feedbench.actors.contracts.manifest import Manifest, Prepared
from feedbench.actors.contracts.names import TINY_MODEL
from feedbench.actors.contracts.observed import Delivered, Help, Inside, Memory, Reread, Resume, Setup, Stage, Tokens
from feedbench.actors.contracts.packing import packed
from feedbench.actors.contracts.script import ScriptLoader
from feedbench.actors.contracts.trial import Cell, Probe, TrialSpec, trial_name

RECORD_VERSION = 2
RUN_FILE = "run.json"

WARM_UP_SHARE = 1 / 3  # of the time from a window's first batch to its last


class GpuSample(Frozen):
    uuid: str
    util_pct: float | None
    memory_bytes: int | None


class HostSample(Frozen):
    """A node at one moment. CPU time is cumulative, so any two readings give the load between them."""

    time: float  # seconds since 1970 on the node's own clock
    busy_cpu_seconds: float
    total_cpu_seconds: float
    ram_bytes: int
    shm_bytes: int | None
    gpus: list[GpuSample]


class Hardware(Frozen):
    hostname: str
    has_cuda: bool
    address: str
    cpu: str
    cpus: int
    memory_bytes: int
    gpu_names: dict[str, str]  # by UUID
    gpu_driver: str | None


class Usage(Frozen):
    """What a trial's processes used on one node in one epoch. The node's first rank measures it."""

    before: HostSample
    after: HostSample
    cpu_seconds: float
    memory_bytes: int | None
    fetched_bytes: int | None = None
    requests: int | None = None
    store_cpu_seconds: float = 0  # of an imitated store's server, which is no part of `cpu_seconds`
    early: tuple[int, float] | None = None  # the rank's batches and `cpu_seconds` at a moment of a window's warm-up


class Fetching(Frozen):
    """The time that one rank's torch DataLoader spent making batches, summed over the processes that made any."""

    processes: int
    in_rank: bool  # there are no workers
    batches: int
    seconds: float
    cpu_seconds: float
    queued_seconds: float  # ready to run, but waiting for a core
    collate_seconds: float = 0  # the part of `cpu_seconds` that was in `collate_fn`


class RankEpoch(Delivered):
    """One rank's epoch. These arrays have an entry for each batch."""

    started: float  # on the node's own clock
    arrived: Array  # seconds from the start until the batch was there, on the device's clock
    finished: Array  # and until its step had ended
    workers: Array  # the DataLoader worker that made the batch, or -1
    worker_batches: list[int] | None  # how many each worker made, where a torch DataLoader was seen
    declared_batches: int | None
    batches_before_window: int = 0  # where its rate changed so much that it was begun anew
    fetching: Fetching | None = None
    usage: Usage | None = None
    inside: Inside | None = None
    memory: Memory | None = None
    tokens: Tokens | None = None


class ShardCount(Frozen):
    """How many pieces a loader can deal out to one rank's workers, and why no more."""

    library: str
    files: int | None
    effective: int
    reduced_by: list[str]


class Work(Frozen):
    """What a loader did to its samples, as far as that can be seen from outside."""

    used_transform: bool  # the one that `ctx` offers
    formats: list[str]  # of the prepared data
    dtype: str | None  # of its first batch's largest array
    shape: list[int]  # of one sample in that array


class RankRecord(Frozen):
    rank: int
    node: int  # an index into the trial's nodes
    gpu_uuid: str | None = None
    build_seconds: float = 0
    download_seconds: float = 0  # the build, if that fetched the data from an object store
    declaration: Declaration
    work: Work | None = None
    settled: bool | None = None  # whether the rate had, by the end of a window
    shards: ShardCount | None = None
    setup: Setup | None = None
    stages: list[Stage] = Field(default_factory=list)  # of a user's loader
    id_key: str = "id"
    reread: Reread | None = None
    help: Help | None = None
    shared_files: list[str] = Field(default_factory=list)  # open in the rank, and their offset was moved by its workers
    built_bytes: int | None = None  # that importing and building the loader added to the rank's heap
    cache: str | None = None  # warm or cold, where that was brought about
    resident_fraction: float | None = None  # of the data, in the page cache before an epoch
    step_alone_seconds: float | None = None  # the step on a replayed batch
    transform_alone_seconds: float | None = None  # the shared transform on one sample
    epochs: list[RankEpoch]


class NodeRecord(Frozen):
    hardware: Hardware
    readings: list[HostSample]


class TrialRecord(Frozen):
    version: int = RECORD_VERSION
    cell: Cell
    repeat: int
    screening: bool = False  # a tuner's first look, which chooses finalists and is never pooled with their repeats
    probe: Probe | None = None
    window_seconds: float | None = None
    timestamp: str
    seconds: float
    samples: int
    samples_are_known: bool = True  # or else that is a guess, or 0
    stored_shuffled: bool = False
    whole_samples: int | None = None
    data_bytes: int | None = None
    remote: bool = False  # the data is on an object store
    own_data: bool
    modality: str | None = None
    in_place: bool = False
    samples_are_estimated: bool = False  # of shards in place, from their sizes
    step: Step
    model: str | None = None
    shuffle: bool
    cache: str | None = None  # as asked for
    error: str | None = None
    unfinished: bool = False  # the failure was not the cell's own, so --resume runs the trial again
    foreign_cpus: float = 0  # that other jobs held on its nodes
    log: str = ""  # the ends of the ranks' output, with tracebacks and, after a stall, stacks
    nodes: list[NodeRecord] = Field(default_factory=list)
    ranks: list[RankRecord] = Field(default_factory=list)
    resume: Resume | None = None
    with_threads: str | None = None  # how the loader failed without the limit on threads
    alone: dict[str, list[RankEpoch]] = Field(default_factory=dict)  # with no step: by cache state, then by rank

    @property
    def name(self) -> str:
        return trial_name(self.cell, self.repeat, self.screening, self.probe)

    @property
    def has_device(self) -> bool:
        """Whether the step is an accelerator's, or stands for one. The tiny model only keeps DDP in the loop."""
        return self.step.kind != "none" and self.model != TINY_MODEL

    @classmethod
    def of(cls, spec: TrialSpec, seconds: float, **facts: Any) -> "TrialRecord":
        return cls(
            cell=spec.cell,
            repeat=spec.repeat,
            screening=spec.screening,
            probe=spec.probe,
            window_seconds=spec.window_seconds,
            timestamp=datetime.now(UTC).isoformat(timespec="seconds"),
            seconds=seconds,
            samples=spec.samples,
            samples_are_known=spec.samples_are_known,
            stored_shuffled=spec.stored_shuffled or bool(spec.data and spec.data.manifest.is_in_random_order),
            whole_samples=spec.whole_samples,
            data_bytes=spec.data_bytes,
            remote=spec.is_remote,
            own_data=spec.data is None,
            modality=spec.data and spec.data.manifest.modality,
            in_place=isinstance(spec.data, InPlace),
            samples_are_estimated=isinstance(spec.data, InPlace) and not spec.data.counted,
            step=spec.step,
            model=spec.model.label if spec.model else None,
            shuffle=spec.shuffle,
            cache=spec.cache,
            **facts,
        )


class DatasetInfo(Frozen):
    folder: str
    fingerprint: str
    samples: int
    shards: int
    built_in_sample: bool
    seq_len: int | None = None
    shuffled: bool = False  # by prepare
    chat_rendering: str | None = None
    modality: str | None = None
    source: str | None = None  # equal for the layouts of one input
    tokenizer: str | None = None  # its digest
    layout: Layout = Field(default_factory=Layout)
    loss: Loss | None = None
    full_samples: int | None = None  # of the data that these are a part of
    is_part_of_unknown: bool = False
    bytes_by_format: dict[str, int] = Field(default_factory=dict)
    prepare_seconds: dict[str, float] = Field(default_factory=dict)
    sample_of: str | None = None  # the data set that `tune` made it from, for this run alone
    prepare_command: str | None = None  # which writes such a sample's layout whole
    in_place: dict[str, Any] | None = None  # its `format`, `fields`, whether it was `counted`, and its `sharding`

    @classmethod
    def of(cls, data: Prepared, sharding: dict[str, Any] | None = None) -> "DatasetInfo":
        manifest, own = data.manifest, cls.model_fields.keys() - {"tokenizer"}
        facts = {
            name: getattr(manifest, name) for name in own & {*Manifest.model_fields, "layout", "is_part_of_unknown"}
        }
        facts["tokenizer"] = manifest.tokenizer and manifest.tokenizer.digest
        facts["bytes_by_format"] = {name: data.bytes_of(name) for name in manifest.formats}
        if data.is_in_place:
            facts["in_place"] = data.model_dump(include={"format", "fields", "counted"}) | {"sharding": sharding}
        return cls(folder=data.folder, samples=data.manifest.samples, shards=len(data.manifest.shard_samples), **facts)


class RunRecord(Frozen):
    version: int = RECORD_VERSION
    name: str
    command: Literal["run", "audit", "tune", "watch"]
    timestamp: str
    job: dict[str, Any]
    job_digest: str  # of the job, the users' files that it names, and the data
    versions: dict[str, str]
    hardware: list[Hardware]
    datasets: dict[str, DatasetInfo]
    cells: list[Cell]
    repeats: int  # the least that each cell is to have
    notes: list[str]
    script: ScriptLoader | None = None
    resume_command: str | None = None
    resume_variables: list[str] = Field(default=[])


def save_trial(run_folder: str, record: TrialRecord) -> None:
    """The JSON file is written last: a trial is finished when that exists."""
    arrays: dict[str, Any] = {}
    text = record.model_dump_json(context=arrays)
    storage.write(f"{run_folder}/trials/{record.name}.npz", packed(arrays))
    storage.write(f"{run_folder}/trials/{record.name}.json", text)


def script_name(cell: Cell) -> str:
    return f"{cell.name}.py"


def finished_trials(run_folder: str) -> list[str]:
    return [name.removesuffix(".json") for name in storage.children(f"{run_folder}/trials") if name.endswith(".json")]


def load_trial(run_folder: str, name: str) -> TrialRecord:
    return _load(TrialRecord, f"{run_folder}/trials/{name}.json", f"{run_folder}/trials/{name}.npz")


def load_run(run_folder: str) -> RunRecord:
    return _load(RunRecord, f"{run_folder}/{RUN_FILE}", None)


R = TypeVar("R", TrialRecord, RunRecord)


def _load(kind: type[R], location: str, arrays: str | None) -> R:
    try:
        fields = orjson.loads(storage.read(location))
        if fields["version"] > RECORD_VERSION:
            raise UsageError(f"{location} was written by a newer feedbench. Upgrade feedbench to read it.")
        if not arrays:
            return kind.model_validate(fields)
        with np.load(io.BytesIO(storage.read(arrays)) if storage.is_remote(arrays) else arrays) as members:
            return kind.model_validate(fields, context=dict(members))
    except UsageError:
        raise
    except Exception as error:  # of JSON, zip, NumPy or validation
        raise UsageError(f"the record {location} is damaged: {str(error).partition(chr(10))[0]}") from error
