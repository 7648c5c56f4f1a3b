"""Did each sample come once? Duplicates, missing samples and unknown ids, with their likely causes."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np

from feedbench.actors.contracts.context import Declaration
from feedbench.actors.contracts.record import RankEpoch
from feedbench.analysis.audit.findings import Finding
from feedbench.analysis.audit.ids import Ids, Tally, chunks
from feedbench.analysis.text import count, listed

_EXAMPLES = 6  # one more than are shown, so that the list ends in dots when there are more


@dataclass(frozen=True)
class EpochCounts:
    delivered: int
    unique: int | None
    duplicates: int | None
    missing: int | None
    batches: list[int]
    declared_batches: list[int | None] | None


@dataclass(frozen=True)
class Coverage:
    """One epoch of all ranks. Without ids there is no tally, and only the total can be checked."""

    number: int
    ranks: list[RankEpoch]
    samples: int
    declared: Declaration
    ids: Ids | None
    codes: list[np.ndarray]
    tally: Tally | None

    @property
    def delivered(self) -> int:
        return sum(int(rank.sizes.sum(dtype=np.int64)) for rank in self.ranks)

    @property
    def whole(self) -> bool:
        return all(rank.stopped == "drained" for rank in self.ranks)

    @property
    def unique(self) -> int | None:
        return min(self.tally.unique, self.samples) if self.tally else None

    @property
    def duplicates(self) -> int | None:
        return self.tally.duplicates if self.tally else None

    @property
    def missing(self) -> int | None:
        return self.samples - self.unique if self.unique is not None and self.whole else None

    def counts(self) -> EpochCounts:
        batches, lengths = [len(rank.sizes) for rank in self.ranks], [rank.declared_batches for rank in self.ranks]
        declared = lengths if lengths.count(None) < len(lengths) else None
        return EpochCounts(self.delivered, self.unique, self.duplicates, self.missing, batches, declared)

    def duplicate_findings(self) -> Iterator[Finding]:
        if number := self.tally.duplicates if self.tally else max(self.delivered - self.samples, 0):
            yield self._duplicates(number)

    def missing_findings(self) -> Iterator[Finding]:
        if self.whole and (number := self.missing if self.tally else max(self.samples - self.delivered, 0)):
            yield self._missing(number)

    def unknown_findings(self) -> Iterator[Finding]:
        if self.tally and (len(self.tally.strangers) or self.tally.unique > self.samples):
            yield self._unknown()

    def _named(self, codes: list[int]) -> str:
        assert self.ids
        return f"id{'s' if len(codes) > 1 else ''} {listed(map(self.ids.name, codes))}"

    def _sources(self, is_involved: Callable[[np.ndarray], np.ndarray]) -> str:
        """The ranks, and their workers, that delivered the samples in question."""
        places = []
        for index, (rank, codes) in enumerate(zip(self.ranks, self.codes, strict=True)):
            ends, workers = rank.sizes.cumsum(dtype=np.int64), set[int]()
            for start, chunk in chunks(codes):
                batches = ends.searchsorted(start + np.flatnonzero(is_involved(chunk)), "right")
                workers.update((np.flatnonzero(np.bincount(rank.workers[batches] + 1)) - 1).tolist())
            if workers:
                seen = sorted(workers - {-1})
                places.append(
                    f"rank {index}" + (f" (worker{'s' if len(seen) > 1 else ''} {listed(seen, 8)})" if seen else "")
                )
        return listed(places, 4)

    def _duplicates(self, number: int) -> Finding:
        tally, ranks = self.tally, len(self.ranks)
        workers = max(len(rank.worker_batches or ()) for rank in self.ranks)
        copies = tally.most_copies if tally else round(self.delivered / self.samples)
        message = f"{count(number, 'sample')} of the {self.delivered:,} in epoch {self.number} came again"
        if tally:
            message += (
                f": {self._named(tally.repeated(_EXAMPLES))}, from {self._sources(lambda c: tally.copies(c) > 1)}"
            )
        if number <= self.declared.max_duplicates:
            return Finding("duplicates", "warn", f"{message}. {_DECLARED}, to give all ranks as many. {_EVEN_OUT}")
        unsplit = number >= self.delivered // 4
        by_rank = "Split by rank, with a DistributedSampler or the library's own split by node"
        by_worker = "Split the data set's __iter__ by torch.utils.data.get_worker_info()"
        if any(rank.stopped == "endless" for rank in self.ranks):
            cause = (
                "The loader does not seem to end, so it was stopped. Give it an epoch's length, or use --max-batches"
            )
        elif number < ranks:
            cause = f"It looks like padding to give all ranks as many. If you mean it, {_declare('duplicates', number)}"
        elif unsplit and min(ranks, workers) > 1 and copies > max(ranks, workers):
            cause = f"Every worker of every rank reads the same samples. {by_rank}. {by_worker}"
        elif unsplit and ranks > 1 and copies <= ranks and not self._repeats_within_a_rank():
            cause = f"The ranks read the same samples, or shuffle with different seeds before splitting. {by_rank}"
        elif unsplit and workers > 1 and copies <= workers:
            cause = f"The workers read the same samples, or shuffle with different seeds before splitting. {by_worker}"
        else:
            cause = (
                "Look for sampling with replacement, or shards that overlap. If you mean it, "
                f"{_declare('duplicates', number)}"
            )
        return Finding("duplicates", "fail", f"{message}{_beyond(self.declared.max_duplicates)}. {cause}.")

    def _repeats_within_a_rank(self) -> bool:
        return bool(self.ids and self.codes and Tally(self.codes[:1], self.ids.span).duplicates)

    def _missing(self, number: int) -> Finding:
        ranks = len(self.ranks)
        message = f"{number:,} of {count(self.samples, 'sample')} never came in epoch {self.number}"
        if self.tally and self.ids and self.ids.known:
            message += f": {self._named(self.tally.absent(_EXAMPLES))}"
        message += f". Delivered: {listed((_shares(index, rank) for index, rank in enumerate(self.ranks)), 4)}"
        if number <= self.declared.max_missing:
            return Finding(
                "missing", "warn", f"{message}. {_DECLARED}, to keep batches full or ranks equal. {_EVEN_OUT}"
            )
        size = max(int(rank.sizes.max(initial=0)) for rank in self.ranks)
        readers = sum(len(rank.worker_batches or [0]) for rank in self.ranks)
        if self.duplicates and self.duplicates >= number / 2:
            cause = "Others came twice in their place: give every rank and worker the same seed before splitting"
        elif number < ranks:
            cause = f"It looks like an equal split among the ranks. If you mean it, {_declare('missing', number)}"
        elif number < size * readers and all((rank.sizes == size).all() for rank in self.ranks):
            cause = f"Every batch was full, so it looks like drop_last. If you mean it, {_declare('missing', number)}"
        else:
            cause = (
                "Look for shards that no reader gets, a split made twice, or errors that are skipped; and check "
                "--samples"
            )
        return Finding("missing", "fail", f"{message}{_beyond(self.declared.max_missing)}. {cause}.")

    def _unknown(self) -> Finding:
        assert self.tally and self.ids
        strangers, span = self.tally.strangers, self.ids.span
        if len(strangers):
            examples = self._named(np.unique(strangers[:1000])[:_EXAMPLES].tolist())
            message = (
                f"{count(len(strangers), 'sample')} in epoch {self.number} had ids beyond the {self.samples:,} rows: "
                f"{examples}, from {self._sources(lambda codes: (codes < 0) | (codes >= span))}"
            )
        else:
            message = f"{self.tally.unique:,} distinct ids came in epoch {self.number}, for {self.samples:,} samples"
        return Finding("unknown_ids", "fail", f"{message}. Check --id-key and --samples, and look for padding rows.")


_DECLARED = "The loader declares this"
_EVEN_OUT = "It does not happen where ranks x batch size divides the number of samples."


def _declare(what: str, number: int) -> str:
    return f"say so with feedbench.declare(loader, max_{what}={number})"


def _beyond(declared: int) -> str:
    return f", where the loader declares at most {declared:,}" if declared else ""


def _shares(index: int, rank: RankEpoch) -> str:
    text = f"{int(rank.sizes.sum(dtype=np.int64)):,} on rank {index}"
    if not rank.worker_batches:
        return text
    by_worker = np.bincount(rank.workers + 1, rank.sizes, len(rank.worker_batches) + 1)[1:]
    return f"{text} (by worker {listed((f'{int(n):,}' for n in by_worker), 8)})"
