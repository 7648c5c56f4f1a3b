"""Runs every check that a trial's notes allow, and lists those that they do not."""

from dataclasses import dataclass, field

import numpy as np

from feedbench.actors.contracts.context import Declaration
from feedbench.actors.contracts.record import RankRecord, Resume
from feedbench.analysis.audit.checks import CHECKS, Delivery
from feedbench.analysis.audit.coverage import Coverage, EpochCounts
from feedbench.analysis.audit.findings import Finding, Verdict, verdict_of, worst_of_each_kind
from feedbench.analysis.audit.ids import Tally, interpret
from feedbench.analysis.audit.shuffle import shuffle_score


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

    delivery = Delivery(ranks, epochs, samples, ids, declared, shuffle, batch_size, resume, result.epochs)
    batches: list[tuple[np.ndarray, np.ndarray]] = []
    for number, epoch in enumerate(epochs):
        codes = [ids.codes(rank.ids) for rank in epoch if rank.ids is not None] if ids else []
        coverage = Coverage(number, epoch, samples, declared, ids, codes, Tally(codes, ids.span) if ids else None)
        for check in CHECKS:
            result.findings += check.of_epoch(delivery, coverage) if check.of_epoch else ()
        result.epochs.append(coverage.counts())
        batches += zip(codes, (rank.sizes for rank in epoch), strict=False)
        del coverage  # and its tally, before the next is made

    for check in CHECKS:
        if reason := next((reason for applies, reason in check.obstacles(delivery) if applies), None):
            result.skipped[check.kind] = reason
        elif check.of_trial:
            result.findings += check.of_trial(delivery)
    if ids and ids.in_stored_order:
        result.shuffle_score = shuffle_score(batches, max(samples, ids.span), len(ranks))
    result.findings = worst_of_each_kind(result.findings)
    result.verdict = verdict_of(result.findings, has_ids=ids is not None)
    return result
