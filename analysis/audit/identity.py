"""What stands for a sample, and how many the data set has.

Ids in the batches come first, then the sampler's indices where all ranks index one data set, then the contents.
"""

from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Literal

import numpy as np

from feedbench.actors.contracts.observed import Fingerprints
from feedbench.actors.contracts.record import RankEpoch, RankRecord
from feedbench.analysis.audit import fields
from feedbench.analysis.audit.fields import EPOCHS_COMPARED, combined, distinct

Basis = Literal["ids", "indices", "contents"]
Keys = list[list[np.ndarray]]  # by epoch, then by rank

_NO_CONTENTS = "the batches have no ids, and nothing in them could be fingerprinted: see --id-key"
_ONLY_THE_FIRST = "the batches have no ids, and a timed run fingerprints only the first: run feedbench audit"
_ONE_EPOCH = "the batches have no ids, and it takes two epochs to see whether their contents can stand for ids"
_DIFFERS = (
    "the data set differs between the ranks, which are seeded differently, and its samples vary too much to compare: "
    "seed the loader's function alike on all ranks until the data set is built"
)
_VARYING = (
    "the batches have no ids, and their contents do not come again in the next epoch, as under random augmentation or "
    "packing: add an id field, or audit with that turned off"
)


@dataclass(frozen=True)
class Identity:
    samples: int | None
    basis: Basis | None = None
    keys: Keys = field(default_factory=list)
    hidden_because: str = ""
    has_varying_fields: bool = False
    data_differs_by_rank: bool = False  # though a sampler splits it as if it were one


def by_worker(rank: RankEpoch, values: np.ndarray) -> dict[int, np.ndarray]:
    """`values` has an entry for each of the first samples."""
    makers = np.repeat(rank.workers, rank.sizes)[: len(values)]
    return {int(worker): values[makers == worker] for worker in np.unique(rank.workers)}


def is_whole(epoch: list[RankEpoch]) -> bool:
    return all(rank.stopped == "drained" for rank in epoch)


def changed_between(keys: Keys, contents: Keys) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The keys that came in both of two epochs, and their contents in each."""
    (a, b), (first, second) = ([np.concatenate(epoch) for epoch in each[:2]] for each in (keys, contents))
    both, here, there = np.intersect1d(a, b, return_indices=True)
    return both, first[here], second[there]


def is_random(ranks: list[RankRecord]) -> bool:
    """Whether anything shows that the samples may rightly differ from one epoch to the next."""
    insides = [epoch.inside for rank in ranks for epoch in rank.epochs if epoch.inside]
    rereads = [rank.reread for rank in ranks if rank.reread and rank.setup and not rank.setup.is_stream]
    knows_the_epoch = any(
        name.startswith(("dataset", "loader")) and len({each.epochs_in_rank.get(name) for each in insides}) > 1
        for name in (insides[0].epochs_in_rank if insides else ())
    )
    return (
        knows_the_epoch
        or any(each.draws or each.asks_for_its_worker for each in insides)
        or any(each.follows_seeds or not each.repeatable for each in rereads)
    )


class Identifier:
    def __init__(self, ranks: list[RankRecord], epochs: list[list[RankEpoch]], given: int | None) -> None:
        self._ranks, self._epochs, self._given = ranks, epochs, given
        self._every = [rank for epoch in epochs for rank in epoch]
        setups = [rank.setup for rank in ranks if rank.setup and rank.setup.length]
        self._setups = setups if len(setups) == len(ranks) else []
        self._lengths = [setup.length or 0 for setup in self._setups]
        self._length = max(self._lengths, default=0)
        rereads = (rank.reread for rank in ranks)
        self._rereads = [each for each in rereads if each and each.repeatable and not each.changed_by_reading]

    def identify(self, otherwise: int | None) -> Identity:
        """`otherwise` is the data set's size where it is neither given nor seen."""
        basis, keys, facts = self._keys()
        samples = self._given or self._seen_length(basis, keys) or otherwise
        is_one_list = len({(setup.subset, setup.length) for setup in self._setups}) == 1
        differs = is_one_list and self._splits and not all(self._fields_alike.values())
        return Identity(samples, basis, keys, data_differs_by_rank=differs, **facts)

    def _all(self, name: str) -> Keys:
        found = [
            [getattr(rank, name) if rank.samples else np.empty(0, np.int32) for rank in each] for each in self._epochs
        ]
        return [] if any(array is None for epoch in found for array in epoch) else found

    def _keys(self) -> tuple[Basis | None, Keys, dict[str, Any]]:
        if ids := self._all("ids"):
            return "ids", ids, {}
        indices = self._all("indices") if self._index_one_data_set() else []
        is_of_another_size = self._given not in (None, self._length) and not self._has_subsets
        if indices and not (is_of_another_size or self._data_differs or is_random(self._ranks)):
            return "indices", indices, {}
        contents, facts = self._contents()
        if contents and (not indices or is_of_another_size or self._data_differs or _moves(indices, contents)):
            return "contents", contents, facts
        return ("indices", indices, {}) if indices else (None, [], facts)

    def _contents(self) -> tuple[Keys, dict[str, Any]]:
        tables, ranks = fields.fingerprints_of(self._every), len(self._ranks)
        if not tables[0]:
            return [], {"hidden_because": _NO_CONTENTS}
        if not fields.are_whole(self._every, tables):
            return [], {"hidden_because": _ONLY_THE_FIRST}
        if len(self._epochs) < 2:
            return [], {"hidden_because": _ONE_EPOCH}
        epochs = [tables[start : start + ranks] for start in range(0, len(tables), ranks)]
        delivered = sum(rank.samples for rank in self._epochs[0])
        most = self._given or (self._length if self._splits else 0) or max(self._length, delivered)
        stable = fields.stable_names(epochs, most if any(map(is_whole, self._epochs)) else None)
        if self._data_differs and self._every[0].fetched and not is_random(self._ranks):
            stable = fields.plain_names(tables[0])
        has_varying_fields = len(stable) < len(fields.plain_names(tables[0]))
        if not (names := fields.identifying_names(stable, _readers(self._epochs[0], epochs[0]))):
            reason = (
                (_DIFFERS if self._differs_by_our_seeds else _VARYING)
                if has_varying_fields
                else _too_alike(self._epochs[0][0], tables[0])
            )
            return [], {"hidden_because": reason, "has_varying_fields": has_varying_fields}
        keys = [[combined(table, names) for table in epoch] for epoch in epochs]
        return keys, {"has_varying_fields": has_varying_fields}

    @cached_property
    def _splits(self) -> bool:
        """Whether each rank's sampler takes only a part of its data set."""
        if len(self._ranks) == 1 or not self._setups or self._setups[0].is_stream:
            return False
        pairs = zip(self._epochs[0], self._setups, strict=True)
        shares = [rank.samples if rank.stopped == "drained" else setup.sampler_length for rank, setup in pairs]
        lengths = zip(shares, self._lengths, strict=True)
        return all(share is not None and share < 0.75 * length for share, length in lengths)

    @cached_property
    def _has_subsets(self) -> bool:
        wholes = {setup.whole_length for setup in self._setups}
        return len(wholes) == 1 and None not in wholes

    @cached_property
    def _data_differs(self) -> bool | None:
        """Whether an index means another sample on each rank. None where that was not seen."""
        if len(self._ranks) == 1 or self._has_subsets:
            return False
        if not self._setups or self._setups[0].is_stream:
            return None
        if len(set(self._lengths)) > 1:
            return True
        if not self._fields_alike:
            holds = {setup.holds for setup in self._setups}
            return False if len(holds) == 1 and None not in holds else None
        first = self._rereads[0].first
        telling = [
            name for name, is_alike in self._fields_alike.items() if is_alike and fields.variety(first[name]) > 0.9
        ]
        return not all(self._fields_alike.values()) and not telling

    @cached_property
    def _fields_alike(self) -> dict[str, bool]:
        """Whether each field was the same on all ranks, in the samples that were read again. Empty where not known."""
        if len(self._rereads) < len(self._ranks):
            return {}
        first = self._rereads[0].first
        return {
            name: all(np.array_equal(first[name], each.first.get(name, ())) for each in self._rereads) for name in first
        }

    @cached_property
    def _differs_by_our_seeds(self) -> bool:
        return (
            bool(self._data_differs)
            and self._splits
            and all(rank.help and rank.help.used_in_building for rank in self._ranks)
        )

    def _index_one_data_set(self) -> bool:
        if self._data_differs is False:
            return True
        if self._given:
            return self._given == self._length and not self._data_differs
        return self._splits and not self._data_differs

    def _seen_length(self, basis: Basis | None, keys: Keys) -> int | None:
        if not self._setups:
            return None
        total, ranks = sum(self._lengths), len(self._ranks)
        if self._has_subsets and len({setup.subset for setup in self._setups}) > 1:
            whole = self._setups[0].whole_length or 0
            return whole if abs(total - whole) < ranks else self._length if self._splits else None
        if self._data_differs:
            if self._differs_by_our_seeds:
                return self._length
            seen = distinct(*(each for epoch in keys[:EPOCHS_COMPARED] for each in epoch))
            return total if self._splits and basis == "ids" and seen > self._length else None
        if not self._setups[0].is_stream and (self._data_differs is False or self._splits):
            return self._length
        # Each rank's length may be the whole's or its share's. It is the whole's unless more samples than that came.
        came = distinct(*keys[0]) if keys else sum(rank.samples for rank in self._epochs[0]) - ranks
        return self._length if came <= self._length and (ranks == 1 or is_whole(self._epochs[0])) else None


def _readers(epoch: list[RankEpoch], tables: list[Fingerprints]) -> list[Fingerprints]:
    readers = []
    for rank, table in zip(epoch, tables, strict=True):
        parts = {name: by_worker(rank, column) for name, column in table.items()}
        readers += [{name: parts[name][worker] for name in table} for worker in np.unique(rank.workers).tolist()]
    return readers


def _too_alike(rank: RankEpoch, table: Fingerprints) -> str:
    keys = combined(table, fields.plain_names(table))
    are_copies = distinct(keys) > 1 and all(distinct(batch) <= 1 for batch in np.split(keys, rank.sizes.cumsum()[:-1]))
    return (
        f"the batches have no ids, and rank 0's {len(keys):,} samples have only {distinct(keys):,} different contents"
        f"{', one for each batch, as when a buffer is yielded again and again' if are_copies else ''}: if that is as "
        "it should be, add an id field"
    )


def _moves(indices: Keys, contents: Keys) -> bool:
    """Whether the data set pays no heed to the index, and draws a sample of its own."""
    both, first, second = changed_between(indices, contents)
    return len(both) >= 8 and (first != second).mean() > 0.5
