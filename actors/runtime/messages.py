"""What the runner of a trial and the fork servers say to each other.

A trial is one or more stages, each in fresh processes. Every rank gets a Start and answers with Heartbeats and one
Result. Then it gets a Stop and answers with RankExited, once its processes and scratch files are no more.
"""

from dataclasses import dataclass, field
from enum import IntEnum
from typing import Any, Literal

from feedbench.actors.contracts.observed import Delivered
from feedbench.actors.contracts.record import RankRecord
from feedbench.actors.contracts.script import ScriptLoader
from feedbench.actors.contracts.trial import TrialSpec

Purpose = Literal["sample", "measure", "unbroken", "restore", "alone", "ask", "threaded"]


@dataclass(frozen=True)
class RankPlacement:
    """Where a rank runs."""

    node: int = 0
    local_rank: int = 0
    local_ranks: int = 1
    address: str = "127.0.0.1"


@dataclass(frozen=True)
class Start:
    stage: str
    rank: int
    spec: TrialSpec
    purpose: Purpose
    placement: RankPlacement
    node_ids: tuple[str, ...]
    meeting_point: tuple[str, int] | None  # rank 0's address, where the ranks are on several nodes
    given: Any = None  # what an earlier stage left for this rank
    cpus_reserved: bool = False  # whether Ray has been told to keep all tasks off the nodes


@dataclass(frozen=True)
class Stop:
    stage: str
    rank: int
    manner: Literal["gently", "now", "with stacks"]


class Phase(IntEnum):
    SETTING_UP = 0
    IMPORTING = 1
    BUILDING = 2
    LOOPING = 3
    WAITING = 4  # for the other ranks
    CACHING = 5


@dataclass(frozen=True)
class Heartbeat:
    stage: str
    rank: int
    counters: tuple[int, ...]


@dataclass
class Measured:
    record: RankRecord
    traces: dict[int, bytes]  # by epoch


@dataclass(frozen=True)
class Asked:
    """What a loader wanted of feedbench, up to its first batch."""

    data: bool
    transform: bool
    samples: int  # in its own data, or 0 where that is not seen
    failed: bool
    script: ScriptLoader | None = None
    error: str = ""  # with the end of its output


@dataclass(frozen=True)
class ToSave:
    after: int  # batches, in each of two epochs
    batches: int  # in this rank's first epoch
    has_end: bool


@dataclass(frozen=True)
class ToRestore:
    state: bytes
    epoch: int | None  # that a sampler or data set is told first, as a training loop would
    passes: list[tuple[int | None, int | None]]  # each one's epoch, unless it goes on from the state, and most batches
    save_after: int | None = None


@dataclass
class Saved:
    """What came in each pass, and the states that were saved on the way."""

    passes: list[Delivered] = field(default_factory=list)
    states: dict[str, bytes] = field(default_factory=dict)
    set_epoch_on: str | None = None
    not_offered: str | None = None
    error: str | None = None


@dataclass(frozen=True)
class Result:
    stage: str
    rank: int
    value: Any = None
    error: str | None = None


@dataclass(frozen=True)
class RankExited:
    stage: str
    rank: int
    log: str
    shortage: str | None = None  # of shared memory, where the log shows one


@dataclass(frozen=True)
class Lost:
    """A node or a fork server is no more."""

    cause: str


class TrialFailed(Exception):
    pass


Command = Start | Stop
Event = Heartbeat | Result | RankExited | Lost
