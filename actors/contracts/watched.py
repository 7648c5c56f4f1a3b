"""What `watch` stores: a file for each loader in each rank, one for each of its audited passes, and the node's."""

import io
import re
from typing import Any, Literal, TypeVar

import numpy as np
import orjson
from pydantic import Field

from feedbench.actors.contracts import storage
from feedbench.actors.contracts.arrays import Array
from feedbench.actors.contracts.base import Frozen
from feedbench.actors.contracts.declaration import Declaration
from feedbench.actors.contracts.errors import UsageError
from feedbench.actors.contracts.observed import LoaderSettings, Setup, Stage
from feedbench.actors.contracts.record import NodeRecord, RankEpoch, ShardCount

FOLDER, NODE_FILE = "watched", "node.json"


class Timeline(Frozen):
    """The totals are of the whole watch. The arrays have an entry for each of its first batches."""

    batches: int
    samples: int
    passes: int
    steps: int  # that were timed
    wait_seconds: float
    start_seconds: float  # the part of those that was for each pass's first batch
    step_seconds: float
    pass_numbers: Array  # from 1
    sizes: Array
    waits: Array
    step_times: Array  # NaN where a step's end was not seen


class Making(Frozen):
    """Summed over the processes that made batches."""

    batches: int = 0
    seconds: float = 0
    cpu_seconds: float = 0
    queued_seconds: float = 0  # ready to run, but waiting for a core
    collate_seconds: float = 0
    process_seconds: float = 0  # of all the workers' threads, on a core
    hand_over_seconds: float = 0  # of those, in the thread that sends the batches


class WatchedPass(Frozen):
    number: int  # from 1
    epoch: RankEpoch
    setup: Setup | None


class WatchedRank(Frozen):
    host: str
    pid: int
    rank: int
    ranks: int
    local_ranks: int | None
    job: int  # a digest of where its ranks meet
    script: str
    cpus: int
    versions: dict[str, str]
    role: Literal["training", "validation"]
    place: str  # the user's line that iterates it
    number: int  # among the process's loaders
    began: float
    last_batch: float  # about when that came
    is_last: bool  # no later file will take this one's place
    on_gpu: bool = False
    gpu_uuid: str | None = None
    in_a_thread: bool = False  # that is not the main one
    settings: LoaderSettings
    declaration: Declaration
    holds: int | None = None
    shards: ShardCount | None = None
    timeline: Timeline
    making: Making
    taking_seconds: float  # of the rank's CPU time for one batch
    stages: list[Stage]
    passes: list[WatchedPass] = Field(default_factory=list)


W = TypeVar("W", WatchedRank, WatchedPass)


def _load(kind: type[W], location: str, **more: Any) -> W:
    try:
        with np.load(io.BytesIO(storage.read(location))) as members:
            return kind.model_validate(orjson.loads(members["json"].tobytes()) | more, context=dict(members))
    except UsageError:
        raise
    except Exception as error:  # of JSON, zip, NumPy or validation
        raise UsageError(f"the record {location} is damaged: {str(error).partition(chr(10))[0]}") from error


def load_ranks(run_folder: str, with_passes: bool = True) -> list[WatchedRank]:
    names, ranks = storage.children(folder := f"{run_folder}/{FOLDER}"), []
    for stem in (name.removesuffix(".npz") for name in names if re.search(r"-\d+-\d+\.npz$", name)):
        theirs = [name for name in names if with_passes and re.fullmatch(rf"{re.escape(stem)}-pass\d+\.npz", name)]
        passes = sorted((_load(WatchedPass, f"{folder}/{name}") for name in theirs), key=lambda each: each.number)
        ranks.append(_load(WatchedRank, f"{folder}/{stem}.npz", passes=passes))
    return ranks


def load_node(run_folder: str) -> NodeRecord | None:
    location = f"{run_folder}/{FOLDER}/{NODE_FILE}"
    return NodeRecord.model_validate_json(storage.read(location)) if storage.exists(location) else None
