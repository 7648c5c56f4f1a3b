"""The audit's checks. Each is one entry in CHECKS: what it finds, and when it cannot be made."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from itertools import combinations

import numpy as np

from feedbench.actors.contracts.context import Declaration
from feedbench.actors.contracts.record import RankEpoch, RankRecord, Resume
from feedbench.analysis.audit import batching
from feedbench.analysis.audit.coverage import Coverage, EpochCounts
from feedbench.analysis.audit.findings import Finding
from feedbench.analysis.audit.ids import Ids, Tally
from feedbench.analysis.text import count, listed

_LEAST_TO_TELL_ORDER = 10  # fewer samples come in the same order by chance too often
_ORDERS_COMPARED = 3  # among many, two shuffles of a few shards would be alike by chance
_NO_IDS, _CUT = "the batches have no ids: see --id-key", "the epochs were cut short"


@dataclass(frozen=True)
class Delivery:
    """All that a trial's ranks noted."""

    ranks: list[RankRecord]
    epochs: list[list[RankEpoch]]  # by epoch, then by rank
    samples: int
    ids: Ids | None
    declared: Declaration
    shuffle: bool  # whether the loader was asked to
    batch_size: int | None
    resume: Resume | None
    counts: list[EpochCounts] = field(default_factory=list)  # of the epochs so far

    @property
    def every(self) -> list[RankEpoch]:
        return [rank for epoch in self.epochs for rank in epoch]


@dataclass(frozen=True)
class AuditCheck:
    kind: str
    # Why it cannot be made in full, by whether that holds. The first that does is given, so it never passes unmade.
    obstacles: Callable[[Delivery], list[tuple[bool, str]]]
    of_epoch: Callable[[Delivery, Coverage], Iterable[Finding]] | None = (
        None  # finds what it can, whatever the obstacles
    )
    of_trial: Callable[[Delivery], Iterable[Finding]] | None = None  # runs only where there are none


def _drained(ranks: list[RankEpoch]) -> bool:
    return all(rank.stopped == "drained" for rank in ranks)


def _each_had_a_turn(rank: RankEpoch) -> bool:
    made = rank.worker_batches
    return bool(made and (rank.stopped == "drained" or sum(made) >= len(made)))


def _uneven_ranks(delivery: Delivery, epoch: Coverage) -> Iterator[Finding]:
    if all(rank.stopped in ("drained", "max_batches") for rank in epoch.ranks):
        yield from batching.uneven_ranks(epoch.number, epoch.ranks)


def _short_batches(delivery: Delivery, epoch: Coverage) -> Iterator[Finding]:
    for index, rank in enumerate(epoch.ranks):
        yield from batching.short_batches(epoch.number, index, rank, delivery.batch_size)


def _len_mismatch(delivery: Delivery, epoch: Coverage) -> Iterator[Finding]:
    for index, rank in enumerate(epoch.ranks):
        if rank.stopped == "drained":
            yield from batching.len_mismatch(epoch.number, index, rank)


def _idle_workers(delivery: Delivery, epoch: Coverage) -> Iterator[Finding]:
    for index, rank in enumerate(epoch.ranks):
        if _each_had_a_turn(rank):
            yield from batching.idle_workers(index, rank, delivery.ranks[index].shards, len(delivery.ranks))


def _same_order(delivery: Delivery) -> Iterator[Finding]:
    declared = delivery.declared
    if not (delivery.shuffle if declared.shuffles is None else declared.shuffles):
        return
    for rank in delivery.ranks:
        orders = [
            (number, epoch.ids) for number, epoch in enumerate(rank.epochs[:_ORDERS_COMPARED]) if epoch.ids is not None
        ]
        for (a, first), (b, second) in combinations(orders, 2):
            if (
                len(first) >= _LEAST_TO_TELL_ORDER
                and np.array_equal(first[:99], second[:99])
                and np.array_equal(first, second)
            ):
                yield Finding(
                    "same_order",
                    "fail" if declared.shuffles else "warn",
                    f"Epochs {a} and {b} brought rank {rank.rank} its {len(first):,} samples in the same order"
                    f"{', though the loader declares that it shuffles' if declared.shuffles else ''}. Either it never "
                    "shuffles, or its seed does not move on, as when an epoch counter lives in workers that are not "
                    "persistent. Seed it with the number that set_epoch() is given"
                    f"{'' if declared.shuffles else ', or say feedbench.declare(loader, shuffles=False)'}.",
                )
                return


def _resumed(delivery: Delivery) -> Iterator[Finding]:
    """Against the counts of an unbroken epoch, since a loader may pad or drop other samples each time."""
    resume, ids, unbroken, samples = delivery.resume, delivery.ids, delivery.counts[0], delivery.samples
    assert resume and ids
    legs = [[ids.codes(array) for array in leg] for leg in resume.legs]
    tally = Tally([codes for leg in legs for codes in leg], ids.span)
    repeated = tally.duplicates - (unbroken.duplicates or 0)
    skipped = (unbroken.unique or 0) - min(tally.unique, samples)
    if repeated <= 0 and skipped <= 0:
        return
    problems = []
    if repeated > 0:
        problems.append(f"{count(repeated, 'sample')} came again (ids {listed(map(ids.name, tally.repeated(6)))})")
    if skipped > 0:
        examples = f" (ids {listed(map(ids.name, tally.absent(6)))})" if ids.known else ""
        problems.append(f"{count(skipped, 'sample')} never came{examples}")
    early = Tally([codes for leg in legs[:2] for codes in leg], ids.span).duplicates > (unbroken.duplicates or 0)
    if repeated > 0 and not early:
        cause = (
            "The first restore was right and the second was not: a restored loader must count from the epoch's start"
        )
    elif repeated > 0:
        cause = "The state does not hold the place in the epoch, or the order is not seeded: save both"
    else:
        cause = (
            "The state runs ahead of what was handed over, as with a shuffle buffer or prefetched batches: save "
            "those too"
        )
    sizes = " + ".join(f"{sum(map(len, leg)):,}" for leg in legs)
    yield Finding(
        "resume_mismatch",
        "fail",
        f"Stopped twice and restored in new processes, the epoch brought {sizes} samples where an unbroken one brought "
        f"{unbroken.delivered:,}: {' and '.join(problems)}. {cause}.",
    )


CHECKS = [
    AuditCheck("duplicates", lambda d: [(not d.ids, _NO_IDS)], lambda _, epoch: epoch.duplicate_findings()),
    AuditCheck(
        "missing",
        lambda d: [(not d.ids, _NO_IDS), (not any(map(_drained, d.epochs)), _CUT)],
        lambda _, epoch: epoch.missing_findings(),
    ),
    AuditCheck(
        "unknown_ids",
        lambda d: [
            (not d.ids, _NO_IDS),
            (not (d.ids and d.ids.known), "the ids are not row numbers, so only their count is known"),
        ],
        lambda _, epoch: epoch.unknown_findings(),
    ),
    AuditCheck(
        "uneven_ranks", lambda d: [(len(d.ranks) > 1 and not any(map(_drained, d.epochs)), _CUT)], _uneven_ranks
    ),
    AuditCheck("short_batches", lambda d: [], _short_batches),
    AuditCheck(
        "len_mismatch",
        lambda d: [
            (not any(map(_drained, d.epochs)), _CUT),
            (all(rank.declared_batches is None for rank in d.every), "the loader has no len()"),
        ],
        _len_mismatch,
    ),
    AuditCheck(
        "idle_workers",
        lambda d: [
            (not any(rank.worker_batches for rank in d.every), "no DataLoader worker was seen"),
            (not any(map(_each_had_a_turn, d.every)), _CUT),
        ],
        _idle_workers,
    ),
    AuditCheck(
        "same_order",
        lambda d: [
            (not d.ids, _NO_IDS),
            (len(d.epochs) < 2, "it takes two epochs"),
            (max(rank.sizes.sum() for rank in d.every) < _LEAST_TO_TELL_ORDER, "there are too few samples"),
        ],
        of_trial=_same_order,
    ),
    AuditCheck(
        "resume_mismatch",
        lambda d: [
            (not d.ids, _NO_IDS),
            (not d.resume, "it takes audit --check-resume"),
            (bool(d.resume and d.resume.not_offered), str(d.resume and d.resume.not_offered)),
            (not _drained(d.epochs[0]), _CUT),
        ],
        of_trial=_resumed,
    ),
]
