"""What the runner of a trial and the fork servers say to each other.

A trial is one or more stages, each in fresh processes. Every rank gets a Start and answers with Heartbeats and one
Result. Then it gets a Stop and answers with RankExited, once its processes and scratch files are no more.
"""

from dataclasses import dataclass
from enum import IntEnum
from typing import Any, Literal

import numpy as np

from feedbench.actors.contracts.record import RankRecord
from feedbench.actors.contracts.trial import TrialSpec

Purpose = Literal["sample", "measure", "resume", "alone"]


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


# The counters that a rank shares with its fork server. A batch is two marks: its arrival, and its step's end.
# SET_UP_BYTES counts what is read into the page cache or copied into the scratch folder, which can take hours.
PHASE, EPOCH, MARKS, SAMPLES, WAITED_MICROSECONDS, SET_UP_BYTES, USES_RAY = range(7)
COUNTERS = 7


@dataclass(frozen=True)
class Heartbeat:
    stage: str
    rank: int
    counters: tuple[int, ...]


@dataclass
class Measured:
    record: RankRecord
    traces: dict[int, bytes]  # by epoch


@dataclass
class ResumeSegment:
    """A part of an epoch that is stopped and resumed."""

    ids: np.ndarray | None = None
    state: bytes | None = None
    not_offered: str | None = None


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


@dataclass(frozen=True)
class Lost:
    """A node or a fork server is no more."""

    cause: str


Command = Start | Stop
Event = Heartbeat | Result | RankExited | Lost
