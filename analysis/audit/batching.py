"""The checks that need no ids: batch counts, len(), short batches and idle workers."""

from collections.abc import Iterator

import numpy as np

from feedbench.actors.contracts.observed import Setup
from feedbench.actors.contracts.record import RankEpoch, ShardCount
from feedbench.analysis.audit.findings import UNKNOWN, Finding
from feedbench.analysis.text import count, listed


def uneven_ranks(number: int, ranks: list[RankEpoch], shards: ShardCount | None) -> Iterator[Finding]:
    counts = [len(rank.sizes) for rank in ranks]
    if min(counts) == max(counts):
        return
    size, totals = max(int(rank.sizes.max(initial=0)) for rank in ranks), [rank.samples for rank in ranks]
    stop = f"stop every rank at {min(counts):,}"
    if len({total // size for total in totals}) == 1 and all(_has_one_size(rank, size) for rank in ranks):
        cause, told = "last_batch", "They have as many full batches, and differ only in short ones. Set drop_last=True"
    elif max(totals) - min(totals) <= 1:
        cause, told = (
            "batch_sizes_vary",
            (
                f"They have as many samples, in batches of different sizes. Make the batches first and deal them out "
                f"equally, or {stop}"
            ),
        )
    elif shards and shards.files and shards.files % len(ranks) and shards.effective < shards.files:
        cause, told = (
            "shards_do_not_divide",
            (
                f"{count(shards.files, 'shard')} cannot be dealt out equally to {len(ranks)} ranks. Use a multiple of "
                f"{len(ranks)} equal shards, or {stop}"
            ),
        )
    else:
        cause, told = (
            UNKNOWN,
            (
                "The cause is unknown. Look for unequal shards, and for a filter or skipped errors after the split by "
                f"rank; or {stop}"
            ),
        )
    yield Finding(
        "uneven_ranks",
        "fail",
        f"The ranks got {listed(counts, 16)} batches in epoch {number}: rank {counts.index(max(counts))} would "
        f"wait forever for rank {counts.index(min(counts))} under plain DDP. {told}.",
        cause,
    )


def _has_one_size(rank: RankEpoch, size: int) -> bool:
    return bool(np.count_nonzero(rank.sizes < size) <= 1)


def _only_last_are_short(rank: RankEpoch, full: int) -> bool:
    """Whether each short batch is its worker's last."""
    workers, from_the_end = np.unique(rank.workers[::-1], return_index=True)
    return bool(workers.min() >= 0 and np.isin(np.flatnonzero(rank.sizes[::-1] < full), from_the_end).all())


def len_mismatch(number: int, index: int, rank: RankEpoch, ranks: int) -> Iterator[Finding]:
    said, got = rank.declared_batches, len(rank.sizes)
    if said is None or said == got:
        return
    if said < got:
        lost = int(rank.sizes[said:].sum())
        consequence = (
            f"A trainer that stops at len() loses the last {count(got - said, 'batch')}, "
            f"{lost:,} of this rank's {int(rank.sizes.sum()):,} samples, in each epoch"
        )
    else:
        consequence = (
            f"A trainer that stops at len() loses no sample, but plans {count(said - got, 'step')} that never come"
        )
    full = int(rank.sizes.max(initial=0))
    if said < got and got - said < np.count_nonzero(rank.sizes < full) and _only_last_are_short(rank, full):
        cause, told = (
            "len_ignores_workers",
            "len() overlooks that each worker ends on a short batch: give each worker whole batches",
        )
    elif ranks > 1 and abs(said - ranks * got) < ranks * max(len(rank.worker_batches or ()), 1):
        cause, told = "len_ignores_ranks", "len() counts all ranks' batches: make it count this rank's"
    else:
        cause, told = UNKNOWN, "Make len() count this rank's batches, or iterate to the end"
    message = (
        f"len() says {count(said, 'batch')}, and rank {index} got {got:,} in epoch {number}. {consequence}. {told}."
    )
    yield Finding("len_mismatch", "warn", message, cause)


def _is_sized_by_length(rank: RankEpoch, full: int, setup: Setup | None) -> bool:
    """By tokens or duration: few batches have the largest size, or the smaller ones hold larger samples."""
    if setup and (setup.batch_size or setup.has_batch_sampler):
        return setup.has_batch_sampler
    is_short = rank.sizes < full
    if _only_last_are_short(rank, full):
        return False
    if rank.inside and rank.inside.batch_bytes.any() and not is_short.all():
        each = rank.inside.batch_bytes / np.maximum(rank.sizes, 1)
        if each[is_short].mean() > 1.15 * each[~is_short].mean():
            return True
    return bool(is_short.mean() > 0.5) and len(np.unique(rank.sizes)) > 2


def short_batches(
    number: int, index: int, rank: RankEpoch, batch_size: int | None, setup: Setup | None
) -> Iterator[Finding]:
    """A loader may keep to a batch size of its own, so its largest batch is the measure, unless each worker has one."""
    full = int(rank.sizes.max(initial=0))
    if batch_size and full < batch_size and len(rank.sizes) <= len(rank.worker_batches or ()):
        full = batch_size
    short = rank.sizes[rank.sizes < full]
    if len(short) <= 1 or _is_sized_by_length(rank, full, setup):
        return
    if _only_last_are_short(rank, full) and (not setup or setup.is_stream):
        cause, told = (
            "workers_end_short",
            (
                "Each worker batches its own samples, and ends short. Give each worker whole batches, or batch after "
                "them"
            ),
        )
    elif setup and setup.batch_size:
        cause, told = "dropped_in_collate", "The DataLoader asks for whole batches, so samples are dropped after that"
    else:
        cause, told = UNKNOWN, "Look for batches that end with each shard, or a filter after batching. Batch last"
    yield Finding(
        "short_batches",
        "warn",
        f"Rank {index} got {len(short):,} short batches in epoch {number}, of {listed(short[:9].tolist(), 8)} "
        f"samples where a full one has {full:,}; each still takes a whole optimiser step. {told}.",
        cause,
    )


def idle_workers(index: int, rank: RankEpoch, shards: ShardCount | None, ranks: int) -> Iterator[Finding]:
    made = rank.worker_batches or []
    idle = [worker for worker, batches in enumerate(made) if not batches]
    if not idle:
        return
    workers, busy = len(made), len(made) - len(idle)
    message = (
        f"{len(idle)} of {workers} workers on rank {index} delivered nothing (worker{'s' if len(idle) > 1 else ''} "
        f"{listed(idle, 8)})"
    )
    if shards and shards.effective < workers:
        cause, files = "too_few_shards", f"from {count(shards.files, 'file')} " if shards.files else ""
        message += (
            f": {shards.library} splits by shard, and has {count(shards.effective, 'shard')} {files}for {workers} "
            "workers."
        )
        if shards.reduced_by:
            message += f" What reduced it: {'; then '.join(shards.reduced_by)}. Keep {workers} or more for each rank,"
        else:
            message += f" Write the data as {workers * ranks} or more shards (prepare --shards {workers * ranks}),"
        message += f" or use --num-workers {shards.effective}."
    elif sum(made) < workers:
        cause = "too_few_batches"
        message += (
            f": the epoch has only {count(sum(made), 'batch')} for it. Use --num-workers {busy}, or smaller batches."
        )
    else:
        cause = UNKNOWN
        message += (
            f": the data set gives work to only {busy}, as when it splits by file and has too few. "
            f"Use --num-workers {busy}, or split it into {workers * ranks} or more parts."
        )
    yield Finding("idle_workers", "warn", message, cause)
