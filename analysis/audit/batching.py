"""The checks that need no ids: batch counts, len(), short batches and idle workers."""

from collections.abc import Iterator

import numpy as np

from feedbench.actors.contracts.record import RankEpoch, ShardCount
from feedbench.analysis.audit.findings import Finding
from feedbench.analysis.text import count, listed


def uneven_ranks(number: int, ranks: list[RankEpoch]) -> Iterator[Finding]:
    counts = [len(rank.sizes) for rank in ranks]
    if min(counts) != max(counts):
        yield Finding(
            "uneven_ranks",
            "fail",
            f"The ranks got {listed(counts, 16)} batches in epoch {number}: rank {counts.index(max(counts))} would "
            f"wait forever for rank {counts.index(min(counts))} under plain DDP. Whole shards were probably dealt out "
            f"unequally. Use equal shards, a multiple of {len(ranks)} of them, or stop every rank at {min(counts):,}.",
        )


def len_mismatch(number: int, index: int, rank: RankEpoch) -> Iterator[Finding]:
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
    if np.count_nonzero(rank.sizes < rank.sizes.max(initial=0)) > 1:
        remedy = "len() overlooks that each worker ends on a short batch: give each worker whole batches"
    else:
        remedy = "Make len() count this rank's batches, or iterate to the end"
    message = (
        f"len() says {count(said, 'batch')}, and rank {index} got {got:,} in epoch {number}. {consequence}. {remedy}."
    )
    yield Finding("len_mismatch", "warn", message)


def short_batches(number: int, index: int, rank: RankEpoch, batch_size: int | None) -> Iterator[Finding]:
    """A loader may keep to a batch size of its own, so its largest batch is the measure, unless each worker has one."""
    full = int(rank.sizes.max(initial=0))
    workers = len(rank.worker_batches or ())
    if batch_size and full < batch_size and len(rank.sizes) <= workers:
        full = batch_size
    short = rank.sizes[rank.sizes < full]
    if len(short) > 1:
        if len(short) <= workers:
            cause = (
                "Each worker batches its own samples, and ends short. Give each worker whole batches, or batch after "
                "them"
            )
        else:
            cause = "Batches end with each shard, or samples are dropped after batching. Batch last, across shards"
        yield Finding(
            "short_batches",
            "warn",
            f"Rank {index} got {len(short):,} short batches in epoch {number}, of {listed(short[:9].tolist(), 8)} "
            f"samples where a full one has {full:,}; each still takes a whole optimiser step. {cause}.",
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
        files = f"from {count(shards.files, 'file')} " if shards.files else ""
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
        message += (
            f": the epoch has only {count(sum(made), 'batch')} for it. Use --num-workers {busy}, or smaller batches."
        )
    else:
        message += (
            f": the data set gives work to only {busy}, as when it splits by file and has too few. "
            f"Use --num-workers {busy}, or split it into {workers * ranks} or more parts."
        )
    yield Finding("idle_workers", "warn", message)
