"""Runs every check that a trial's notes allow, and lists those that they do not."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import combinations

import numpy as np

from feedbench.actors.contracts.context import Declaration
from feedbench.actors.contracts.record import RankEpoch, RankRecord, Resume
from feedbench.analysis.audit import batching
from feedbench.analysis.audit.coverage import Coverage
from feedbench.analysis.audit.findings import Finding, Verdict, verdict_of, worst_of_each_kind
from feedbench.analysis.audit.ids import Ids, Tally, interpret
from feedbench.analysis.audit.shuffle import shuffle_score
from feedbench.analysis.text import count, listed

_LEAST_TO_TELL_ORDER = 10  # fewer samples come in the same order by chance too often


@dataclass(frozen=True)
class EpochCounts:
    delivered: int
    unique: int | None
    duplicates: int | None
    missing: int | None
    batches: list[int]
    declared_batches: list[int | None] | None


@dataclass
class Audit:
    verdict: Verdict = "unchecked"
    findings: list[Finding] = field(default_factory=list)
    skipped: dict[str, str] = field(default_factory=dict)  # why, by kind
    shuffle_score: float | None = None
    epochs: list[EpochCounts] = field(default_factory=list)


def audit(
    ranks: list[RankRecord],
    samples: int,
    *,
    own_data: bool,
    shuffle: bool = True,
    batch_size: int | None = None,
    resume: Resume | None = None,
) -> Audit:
    """`shuffle` is whether the loader was asked to."""
    result = Audit()
    epochs = [list(epoch) for epoch in zip(*(rank.epochs for rank in ranks), strict=True)]
    arrays = [rank.ids for epoch in epochs for rank in epoch if rank.ids is not None]
    legs = [array for leg in resume.legs for array in leg] if resume else []
    ids = interpret(arrays + legs, samples, own_data) if len(arrays) == len(ranks) * len(epochs) else None
    declarations = [rank.declaration for rank in ranks]
    declared = Declaration(
        declarations[0].shuffles,
        max(declaration.max_missing for declaration in declarations),
        max(declaration.max_duplicates for declaration in declarations),
    )

    deliveries: list[tuple[np.ndarray, np.ndarray]] = []
    for number, epoch in enumerate(epochs):
        codes = [ids.codes(rank.ids) for rank in epoch if rank.ids is not None] if ids else []
        coverage = Coverage(number, epoch, samples, declared, ids, codes, Tally(codes, ids.span) if ids else None)
        result.findings += coverage.findings()
        result.findings += _batching(number, epoch, ranks, batch_size)
        lengths = [rank.declared_batches for rank in epoch]
        counts = coverage.delivered, coverage.unique, coverage.duplicates, coverage.missing
        batches = [len(rank.sizes) for rank in epoch]
        result.epochs.append(EpochCounts(*counts, batches, lengths if lengths.count(None) < len(lengths) else None))
        deliveries += zip(codes, (rank.sizes for rank in epoch), strict=False)
        del coverage  # and its tally, before the next is made

    result.skipped = _skipped(epochs, ids, resume)
    if "same_order" not in result.skipped and (declared.shuffles or (declared.shuffles is None and shuffle)):
        result.findings += _same_order(ranks, declared)
    if ids and resume and "resume_mismatch" not in result.skipped:
        result.findings += _resumed(resume, ids, result.epochs[0], samples)
    if ids and ids.in_stored_order:
        result.shuffle_score = shuffle_score(deliveries, max(samples, ids.span), len(ranks))
    result.findings = worst_of_each_kind(result.findings)
    result.verdict = verdict_of(result.findings, has_ids=ids is not None)
    return result


def _batching(number: int, epoch: list[RankEpoch], ranks: list[RankRecord], size: int | None) -> Iterator[Finding]:
    if all(rank.stopped in ("drained", "max_batches") for rank in epoch):
        yield from batching.uneven_ranks(number, epoch)
    for index, rank in enumerate(epoch):
        yield from batching.short_batches(number, index, rank, size)
        if rank.stopped == "drained":
            yield from batching.len_mismatch(number, index, rank)
        if _each_had_a_turn(rank):
            yield from batching.idle_workers(index, rank, ranks[index].shards, len(ranks))


def _each_had_a_turn(rank: RankEpoch) -> bool:
    made = rank.worker_batches
    return bool(made and (rank.stopped == "drained" or sum(made) >= len(made)))


def _skipped(epochs: list[list[RankEpoch]], ids: Ids | None, resume: Resume | None) -> dict[str, str]:
    every = [rank for epoch in epochs for rank in epoch]
    reasons: list[tuple[bool, str, str]] = [
        (not ids, "duplicates missing unknown_ids same_order resume_mismatch", "the batches have no ids: see --id-key"),
        (bool(ids and not ids.known), "unknown_ids", "the ids are not row numbers, so only their count is known"),
        (not any(all(rank.stopped == "drained" for rank in epoch) for epoch in epochs), "missing len_mismatch", _CUT),
        (len(epochs[0]) > 1 and any(rank.stopped != "drained" for rank in every), "uneven_ranks", _CUT),
        (all(rank.declared_batches is None for rank in every), "len_mismatch", "the loader has no len()"),
        (len(epochs) < 2, "same_order", "it takes two epochs"),
        (max(rank.sizes.sum() for rank in every) < _LEAST_TO_TELL_ORDER, "same_order", "there are too few samples"),
        (not any(rank.worker_batches for rank in every), "idle_workers", "no DataLoader worker was seen"),
        (not any(map(_each_had_a_turn, every)), "idle_workers", _CUT),
        (not resume, "resume_mismatch", "it takes audit --check-resume"),
        (bool(resume and resume.not_offered), "resume_mismatch", str(resume and resume.not_offered)),
        (any(rank.stopped != "drained" for rank in epochs[0]), "resume_mismatch", _CUT),
    ]
    skipped: dict[str, str] = {}
    for applies, kinds, reason in reasons:
        for kind in kinds.split() * bool(applies):
            skipped.setdefault(kind, reason)
    return skipped


_CUT = "the epochs were cut short"


def _same_order(ranks: list[RankRecord], declared: Declaration) -> Iterator[Finding]:
    for rank in ranks:
        orders = [(number, epoch.ids) for number, epoch in enumerate(rank.epochs) if epoch.ids is not None]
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
                    f"{', though the loader declares that it shuffles' * bool(declared.shuffles)}. Either it never "
                    "shuffles, or its seed does not move on, as when an epoch counter lives in workers that are not "
                    "persistent. Seed it with the number that set_epoch() is given"
                    f"{', or say feedbench.declare(loader, shuffles=False)' * (not declared.shuffles)}.",
                )
                return


def _resumed(resume: Resume, ids: Ids, unbroken: EpochCounts, samples: int) -> Iterator[Finding]:
    """Against the counts of an unbroken epoch, since a loader may pad or drop other samples each time."""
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
