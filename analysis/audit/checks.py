"""The audit's checks. Each is one entry in CHECKS: what it finds, and when it cannot be made."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

from feedbench.actors.contracts.observed import UNBOUNDED_SECONDS
from feedbench.actors.contracts.record import RankEpoch
from feedbench.analysis.audit import batching, contents, memory, mixture, order, randomness, resume
from feedbench.analysis.audit.causes import Causes
from feedbench.analysis.audit.coverage import Coverage
from feedbench.analysis.audit.delivery import Delivery
from feedbench.analysis.audit.findings import Finding
from feedbench.analysis.audit.identity import is_whole

CUT = "the epochs were cut short"
NOT_ASKED = "it takes audit --check-resume"
_TWO_EPOCHS, _AUDIT = "it takes two epochs", "it takes feedbench audit"
_NO_LENGTH = "the whole data set's length cannot be seen: give --samples"
_UNBOUNDED = f"{_NO_LENGTH}, without which an epoch is stopped after {UNBOUNDED_SECONDS} s"
_NO_SOURCES = (
    "no sample's source could be told: give declare() the sources' ranges of ids, or the field that names them"
)

Obstacles = list[tuple[bool, str]]


@dataclass(frozen=True)
class AuditCheck:
    kind: str
    # Why it cannot be made in full, by whether that holds. The first that does is given, so it never passes unmade.
    obstacles: Callable[[Delivery], Obstacles]
    of_epoch: Callable[[Delivery, Coverage], Iterable[Finding]] | None = None  # whatever the obstacles
    of_trial: Callable[[Delivery], Iterable[Finding]] | None = None  # only where there are none


def _hidden(delivery: Delivery) -> tuple[bool, str]:
    return bool(delivery.hidden_because), delivery.hidden_because


def _cut(delivery: Delivery) -> tuple[bool, str]:
    stops = {rank.stopped for rank in delivery.every}
    reason = _UNBOUNDED if "unbounded" in stops else "the loader did not end" if "endless" in stops else CUT
    return not any(map(is_whole, delivery.epochs)), reason


def _not_an_audit(delivery: Delivery) -> tuple[bool, str]:
    return not delivery.every[0].inside, _AUDIT


def _each_had_a_turn(rank: RankEpoch) -> bool:
    made = rank.worker_batches
    return bool(made and (rank.stopped == "drained" or sum(made) >= len(made)))


def _unknown_ids(delivery: Delivery, epoch: Coverage) -> Iterator[Finding]:
    if said := epoch.what_is_unknown():
        check = "--id-key and --samples" if delivery.identity.basis == "ids" else "--samples"
        yield Finding("unknown_ids", "fail", f"{said}. Check {check}, and look for padding rows.")


def _uneven_ranks(delivery: Delivery, epoch: Coverage) -> Iterator[Finding]:
    ended = [len(rank.sizes) for rank in epoch.ranks if rank.stopped == "drained"]
    went_on = delivery.is_watched and ended and max(len(rank.sizes) for rank in epoch.ranks) > min(ended)
    if went_on or all(rank.stopped in ("drained", "max_batches") for rank in epoch.ranks):
        yield from batching.uneven_ranks(epoch.number, epoch.ranks, delivery.ranks[0].shards)


def _short_batches(delivery: Delivery, epoch: Coverage) -> Iterator[Finding]:
    if not (epoch.nones and epoch.missing):  # or that finding tells it
        for index, rank in enumerate(epoch.ranks):
            yield from batching.short_batches(
                epoch.number, index, rank, delivery.batch_size, delivery.ranks[index].setup
            )


def _len_mismatch(delivery: Delivery, epoch: Coverage) -> Iterator[Finding]:
    for index, rank in enumerate(epoch.ranks):
        is_longer = len(rank.sizes) > (rank.declared_batches or 0)
        if rank.stopped == "drained" and not (is_longer and epoch.duplicates and delivery.alike.workers):
            yield from batching.len_mismatch(epoch.number, index, rank, len(epoch.ranks))


def _idle_workers(delivery: Delivery, epoch: Coverage) -> Iterator[Finding]:
    for index, rank in enumerate(epoch.ranks):
        if _each_had_a_turn(rank):
            yield from batching.idle_workers(index, rank, delivery.ranks[index].shards, len(delivery.ranks))


def _resume_obstacles(delivery: Delivery) -> Obstacles:
    if not (check := delivery.resume):
        return [(True, NOT_ASKED)]
    if check.not_offered or check.error:
        return [(bool(check.not_offered), str(check.not_offered))]
    return [
        (not resume.key_reader(delivery), delivery.hidden_because or "the restored samples could not be told apart")
    ]


def _resumed(delivery: Delivery, epoch: Coverage) -> Iterable[Finding]:
    return resume.resume_mismatch(delivery) if delivery.resume and not epoch.number else ()


CHECKS = [
    AuditCheck("duplicates", lambda d: [_hidden(d)], lambda d, epoch: Causes(d, epoch).findings()),
    AuditCheck(
        "missing",
        lambda d: [_hidden(d), _cut(d), (not (d.samples or d.declared.replacement or d.declared.mixture), _NO_LENGTH)],
    ),  # told with the duplicates
    AuditCheck(
        "unknown_ids",
        lambda d: [_hidden(d), (not (d.ids and d.ids.known), "there are no row numbers, so only their count is known")],
        _unknown_ids,
    ),
    AuditCheck("uneven_ranks", lambda d: [_cut(d)] if len(d.ranks) > 1 else [], _uneven_ranks),
    AuditCheck("short_batches", lambda d: [], _short_batches),
    AuditCheck(
        "len_mismatch",
        lambda d: [_cut(d), (all(rank.declared_batches is None for rank in d.every), "the loader has no len()")],
        _len_mismatch,
    ),
    AuditCheck(
        "idle_workers",
        lambda d: [
            (not any(rank.worker_batches for rank in d.every), "no DataLoader worker was seen"),
            (not any(map(_each_had_a_turn, d.every)), CUT),
        ],
        _idle_workers,
    ),
    AuditCheck(
        "same_order",
        lambda d: [
            (not d.ids, d.hidden_because),
            (len(d.epochs) < 2, _TWO_EPOCHS),
            (max(rank.samples for rank in d.every) < order.LEAST_TO_TELL_ORDER, "there are too few samples"),
        ],
        of_trial=order.same_order,
    ),
    AuditCheck(
        "poor_shuffle",
        lambda d: [
            (
                not (d.ids and d.ids.in_stored_order) and not order.label_fields(d),
                "the batches have neither row numbers nor labels",
            )
        ],
        of_trial=order.poor_shuffle,
    ),
    AuditCheck(
        "wrong_content",
        lambda d: [
            _not_an_audit(d),
            (d.identity.basis not in ("ids", "indices"), "it takes ids or a sampler's indices"),
            (len(d.epochs) < 2, _TWO_EPOCHS),
            (d.is_watched and not contents.tables_of(d), _AUDIT),
        ],
        contents.spoiled,
        contents.wrong_content,
    ),
    AuditCheck(
        "same_randomness",
        lambda d: [_not_an_audit(d), (not d.setup, "no torch DataLoader was seen")],
        of_trial=randomness.same_randomness,
    ),
    AuditCheck(
        "memory_growth",
        lambda d: [(not any(rank.memory and rank.memory.heap_bytes for rank in d.every), "memory was not measured")],
        of_trial=memory.memory_growth,
    ),
    AuditCheck(
        "mixture_mismatch",
        lambda d: [(bool(d.declared.mixture) and not mixture.sources(d), _NO_SOURCES)],
        of_trial=lambda d: mixture.mixture_mismatch(d) if d.declared.mixture else (),
    ),
    AuditCheck("resume_mismatch", _resume_obstacles, _resumed),
]
