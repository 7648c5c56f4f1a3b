"""The audit of what a script's loop really took from a loader."""

from dataclasses import replace

from feedbench.actors.contracts.observed import Help
from feedbench.actors.contracts.record import RankEpoch, RankRecord
from feedbench.actors.contracts.watched import WatchedRank
from feedbench.analysis.audit.audit import Audit, audit, is_checked
from feedbench.analysis.audit.checks import CUT
from feedbench.analysis.audit.fields import distinct
from feedbench.analysis.audit.findings import Finding, verdict_of

_IN_VALIDATION = " In validation that may be meant, so it only warns."


def _without_chance_ids(epoch: RankEpoch) -> bool:
    """A field that is called id may be a speaker's, or a document's that was cut into many samples."""
    return epoch.ids is not None and epoch.indices is not None and distinct(epoch.ids) < 0.8 * distinct(epoch.indices)


def _softened(finding: Finding) -> Finding:
    if finding.severity == "fail" and (finding.cause == "ranks_alike" or finding.kind == "uneven_ranks"):
        return replace(finding, severity="warn", message=finding.message + _IN_VALIDATION)
    return finding


def audit_of(ranks: list[WatchedRank], samples: int | None, has_all_ranks: bool) -> tuple[Audit, list[int]]:
    """And the numbers of the passes that it is of. A pass over other data than the first's is no epoch of it."""
    by_rank = [{each.number: each for each in rank.passes} for rank in ranks]
    numbers = [number for number in by_rank[0] if all(number in each for each in by_rank)]
    lengths = [setup.length if (setup := by_rank[0][number].setup) else None for number in numbers]
    numbers = [number for number, length in zip(numbers, lengths, strict=True) if length == lengths[0]]
    whole = [number for number in numbers if all(each[number].epoch.stopped == "drained" for each in by_rank)]
    numbers = [number for number in numbers if not whole or number >= whole[0]]  # not a sanity check's
    if not numbers:
        return Audit(skipped=dict.fromkeys(("duplicates", "missing"), "no pass brought more than two batches")), []
    changes: dict[str, object] = {} if has_all_ranks else {"stopped": "deadline"}
    if any(_without_chance_ids(each[numbers[0]].epoch) for each in by_rank):
        changes["ids"] = None
    records = [
        RankRecord(
            rank=rank.rank,
            node=0,
            declaration=rank.declaration,
            shards=rank.shards,
            setup=passes[numbers[0]].setup,
            help=Help(watched=True),
            epochs=[passes[number].epoch.model_copy(update=changes) for number in numbers],
        )
        for rank, passes in zip(ranks, by_rank, strict=True)
    ]
    is_training = ranks[0].role == "training"
    found = audit(
        records,
        samples if is_training else None,
        own_data=True,
        shuffle=is_training,
        batch_size=ranks[0].settings.batch_size,
    )
    found.skipped.pop("resume_mismatch")
    if not has_all_ranks:
        found.skipped = {
            kind: "not all ranks are in this record" if why == CUT else why for kind, why in found.skipped.items()
        }
    found.findings = found.findings if is_training else list(map(_softened, found.findings))
    found.verdict = verdict_of(found.findings, is_checked(found.skipped))
    return found, numbers
