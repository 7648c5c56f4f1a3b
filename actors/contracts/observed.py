"""What the probe saw inside a loader, as stored."""

from typing import Any, Literal

import numpy as np
from pydantic import Field, model_validator

from feedbench.actors.contracts.arrays import Array
from feedbench.actors.contracts.base import Frozen

# "unbounded": nothing told how long the epoch is, and it had not ended after UNBOUNDED_SECONDS.
Stopped = Literal["drained", "max_batches", "deadline", "window", "endless", "unbounded"]
UNBOUNDED_SECONDS = 20
Fingerprints = dict[str, Array]  # by field, a number for each sample


class Tokens(Frozen):
    """In those of an epoch's batches that were counted."""

    batches: int
    real: int
    positions: int  # with the padding


class Delivered(Frozen):
    """Which samples one rank got in one pass over its loader."""

    sizes: Array  # of the batches
    stopped: Stopped
    ids: Array | None  # of all batches, end to end: integers, or strings as UTF-8
    indices: Array | None = None  # as the sampler chose them, through any Subset
    contents: Fingerprints = Field(default_factory=dict)  # of the batches' rows; in a timed run, of the first only
    fetched: Fingerprints = Field(default_factory=dict)  # of the same samples before a collate function changed them

    @property
    def samples(self) -> int:
        return int(self.sizes.sum(dtype=np.int64))

    def is_the_end_of(self, whole: "Delivered") -> bool:
        columns = [(self.ids, whole.ids), (self.indices, whole.indices)]
        columns += [(column, whole.contents.get(name)) for name, column in self.contents.items()]
        known = [(a, b) for a, b in columns if a is not None and b is not None]
        return any(np.array_equal(a, b[len(b) - len(a) :]) for a, b in known[: 1 if self.ids is not None else None])

    def first(self, batches: int | None) -> "Delivered":
        samples = int(self.sizes[:batches].sum(dtype=np.int64))
        return Delivered(
            sizes=self.sizes[:batches],
            stopped=self.stopped if batches is None else "max_batches",
            ids=None if self.ids is None else self.ids[:samples],
            indices=None if self.indices is None else self.indices[:samples],
            contents={name: column[:samples] for name, column in self.contents.items()},
            fetched={name: column[:samples] for name, column in self.fetched.items()},
        )


class Setup(Frozen):
    """The settings of the torch DataLoader that made a rank's batches."""

    is_stream: bool
    length: int | None  # of its data set, in samples
    sampler_length: int | None = None
    replicas: int | None = None  # of a DistributedSampler
    weights: int | None = None  # how many a WeightedRandomSampler has
    subset: int | None = None  # a digest of the indices, where it reads only a part of a data set
    whole_length: int | None = None  # of that data set
    parts: list[int] = Field(default_factory=list)  # the lengths of a ConcatDataset's
    batch_size: int | None = None  # None where a batch sampler of the user's, or the data set, sizes the batches
    has_batch_sampler: bool = False
    drop_last: bool = False
    replacement: str | None = None  # the class that draws with it
    persistent: bool = False
    holds: int | None = None  # a digest of the values in a watched data set, whose samples cannot be read again


class LoaderSettings(Frozen):
    """Of a script's DataLoader."""

    dataset: str  # its class
    batch_size: int | None
    num_workers: int
    prefetch_factor: int | None
    persistent_workers: bool
    pin_memory: bool
    is_stream: bool
    transform: list[str]  # the classes of a Compose's steps
    uses_fork_server: bool = False  # for want of another start method


class Draw(Frozen):
    """A random number generator that moved on while a batch was made."""

    worker: int
    batch: int  # of that worker's in the epoch
    generator: str  # one of GLOBAL_GENERATORS, or the way to it from the data set
    state: int  # a digest, from before


class Inside(Frozen):
    """What only an audit looks for, in one epoch."""

    batch_bytes: Array
    draws: list[Draw] = Field(default_factory=list)
    stand_ins: Array | None = None  # the places of samples for which the data set gave another
    after_errors: Array | None = None  # and of those for which it caught an error, and went on
    nones: int = 0  # samples for which it gave None
    asks_for_its_worker: bool = False  # or for a seed, while it reads a sample
    epochs_in_rank: dict[str, int] = Field(default_factory=dict)  # the loader's attributes with epoch in their name
    epochs_in_worker: dict[str, int] = Field(default_factory=dict)  # and a worker's copies of them


class Memory(Frozen):
    """At an epoch's end."""

    heap_bytes: int  # of the rank, and of its workers that live on
    batch_bytes: int
    copied_bytes: int = 0  # of the rank's heap, that a worker no longer shared with it; first epoch only


class Stage(Frozen):
    """Time in making batches that was spent in one function of the user's, or in one step of a library's."""

    name: str
    kind: Literal["reading", "decoding", "step", "own", "collating", "hand-over"]
    where: str = ""  # the file and line, in the user's own code
    seconds: float


class Reread(Frozen):
    """Some samples, read again in processes of their own with every generator that was found seeded."""

    first: Fingerprints
    repeatable: bool  # they were the same in another process and order
    follows_seeds: bool  # and differed under other seeds
    changed_by_reading: int  # so many differed the second time that they were read


class Help(Frozen):
    """What feedbench did for a loader that a training script would have to do."""

    watched: bool = False  # it did nothing: the loop was the user's own
    seeded: bool = False  # and limited the threads, as it does in processes of its own
    set_epoch_on: Literal["loader", "sampler", "dataset"] | None = None
    unprompted: Delivered | None = None  # the beginning of one more pass, with no set_epoch() before it
    used_in_building: list[str] = Field(default_factory=list)  # global generators, which feedbench had seeded
    needs_fork: bool = False


# "further" is the unbroken run's state at the place of "second": it tells a bad place from a bad second restore.
Stop = Literal["first", "further", "second", "told_afterwards", "last_batch", "after_end", "workers", "ranks"]


class Restore(Frozen):
    """A state that was loaded in new processes."""

    stop: Stop
    epoch: int = 0
    was_told: bool = False  # that epoch, through its sampler or data set
    shape: str = ""  # where it is not the one that saved the state
    before: list[Delivered]  # what the epoch had brought by then, on any rank
    passes: list[list[Delivered]] = Field(default_factory=list)  # and what came after it, by pass and rank
    error: str | None = None


class Resume(Frozen):
    unbroken: list[list[Delivered]] = Field(default_factory=list)  # the run that saved the states, by epoch and rank
    restores: list[Restore] = Field(default_factory=list)
    not_offered: str | None = None
    error: str | None = None  # of state_dict()

    @model_validator(mode="before")
    @classmethod
    def _from_version_1(cls, fields: Any) -> Any:
        """That had the ids of one epoch in three legs."""
        if not isinstance(fields, dict) or "legs" not in fields:
            return fields
        stops = "max_batches", "max_batches", "drained"
        legs: list[Any] = [
            [{"ids": ids, "sizes": np.array([ids[2] - ids[1]]), "stopped": stopped} for ids in leg]
            for leg, stopped in zip(fields["legs"], stops, strict=False)
        ]
        restores = legs and [
            {"stop": "first", "before": legs[0], "passes": [legs[1]]},
            {"stop": "second", "before": legs[0] + legs[1], "passes": [legs[2]]},
        ]
        return {"restores": restores, "not_offered": fields["not_offered"]}
