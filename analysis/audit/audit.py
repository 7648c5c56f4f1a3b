"""Runs every check that a trial's notes allow, and lists those that they do not."""

from dataclasses import dataclass, field, replace

import numpy as np

from feedbench.actors.contracts.observed import Resume
from feedbench.actors.contracts.record import RankRecord
from feedbench.analysis.audit import mixture
from feedbench.analysis.audit.checks import CHECKS, CUT, NOT_ASKED
from feedbench.analysis.audit.coverage import Coverage, EpochCounts
from feedbench.analysis.audit.delivery import Delivery
from feedbench.analysis.audit.findings import Finding, Verdict, told_once, verdict_of
from feedbench.analysis.audit.identity import Basis, Identifier, Identity
from feedbench.analysis.audit.ids import Ids, as_labels, interpret
from feedbench.analysis.audit.notes import notes
from feedbench.analysis.audit.shuffle import shuffle_score

_COVERAGE = ("duplicates", "missing")
_ASKED_FOR = ("resume_mismatch", "mixture_mismatch")


@dataclass
class Audit:
    verdict: Verdict = "unchecked"
    findings: list[Finding] = field(default_factory=list)
    skipped: dict[str, str] = field(default_factory=dict)  # why, by kind
    notes: list[str] = field(default_factory=list)
    shuffle_score: float | None = None
    epochs: list[EpochCounts] = field(default_factory=list)
    samples: int | None = None
    identified_by: Basis | None = None
    sources: list[mixture.Source] = field(default_factory=list)

    @property
    def unmade(self) -> dict[str, str]:
        return unmade(self.skipped)


def unmade(skipped: dict[str, str]) -> dict[str, str]:
    """The skipped checks that a pass needs, or that were asked for. One that the job itself ruled out is neither."""
    return {
        kind: why for kind, why in skipped.items() if kind in _COVERAGE + _ASKED_FOR and why not in (CUT, NOT_ASKED)
    }


def is_checked(skipped: dict[str, str]) -> bool:
    return not unmade(skipped).keys() & _COVERAGE


def _ids(identity: Identity, own_data: bool) -> Ids | None:
    if not (arrays := [keys for epoch in identity.keys for keys in epoch]):
        return None
    if identity.basis == "contents" or not identity.samples:
        return as_labels(arrays)
    return interpret(arrays, identity.samples, own_data)


def audit(
    ranks: list[RankRecord],
    samples: int | None,
    *,
    own_data: bool,
    otherwise: int | None = None,
    shuffle: bool = True,
    stored_shuffled: bool = False,
    batch_size: int | None = None,
    resume: Resume | None = None,
) -> Audit:
    """Without `samples` the data set's length is the one seen, or else `otherwise`. `shuffle` is what was asked for."""
    epochs = [list(epoch) for epoch in zip(*(rank.epochs for rank in ranks), strict=True)]
    identity = Identifier(ranks, epochs, samples).identify(otherwise)
    declared = replace(
        ranks[0].declaration,
        max_missing=max(rank.declaration.max_missing for rank in ranks),
        max_duplicates=max(rank.declaration.max_duplicates for rank in ranks),
    )
    ids = _ids(identity, own_data)
    delivery = Delivery(ranks, epochs, identity, ids, declared, shuffle, stored_shuffled, batch_size, resume)
    result = Audit(samples=identity.samples, identified_by=identity.basis, sources=mixture.sources(delivery))

    batches: list[tuple[np.ndarray, np.ndarray]] = []
    for number, epoch in enumerate(epochs):
        coverage = Coverage(delivery, number)
        # A later epoch with an earlier one's counts has nothing new to tell.
        if (counts := coverage.counts()) not in result.epochs[1:]:
            for check in CHECKS:
                result.findings += check.of_epoch(delivery, coverage) if check.of_epoch else ()
        result.epochs.append(counts)
        batches += zip(coverage.codes, (rank.sizes for rank in epoch), strict=False)
        del coverage  # and its tally, before the next is made

    for check in CHECKS:
        if reason := next((reason for applies, reason in check.obstacles(delivery) if applies), None):
            result.skipped[check.kind] = reason
        elif check.of_trial:
            result.findings += check.of_trial(delivery)
    if ids and ids.in_stored_order:
        result.shuffle_score = shuffle_score(batches, max(identity.samples or 0, ids.span), len(ranks))
    result.findings = told_once(result.findings)
    result.notes = [*notes(delivery, result.findings), *delivery.notes]
    result.verdict = verdict_of(result.findings, is_checked(result.skipped))
    return result
