"""One epoch's count: how many samples came, came again or never came, and which."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from feedbench.actors.contracts.record import RankEpoch
from feedbench.analysis.audit.delivery import Delivery
from feedbench.analysis.audit.identity import is_whole
from feedbench.analysis.audit.ids import Tally, chunks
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


class Coverage:
    """Where samples cannot be told apart there is no tally, and only the total can be checked."""

    def __init__(self, delivery: Delivery, number: int) -> None:
        self.number, self.ranks, self.samples, self.ids = (
            number,
            delivery.epochs[number],
            delivery.samples,
            delivery.ids,
        )
        self._basis, self._is_hidden = delivery.identity.basis, bool(delivery.hidden_because)
        self.delivered, self.whole = sum(rank.samples for rank in self.ranks), is_whole(self.ranks)
        self.size = max(int(rank.sizes.max(initial=0)) for rank in self.ranks)
        self.codes = delivery.codes(number)
        stand_ins = [rank.inside.stand_ins if rank.inside else None for rank in self.ranks]
        self.stand_ins = sum(len(places) for places in stand_ins if places is not None)
        self.nones = sum(rank.inside.nones for rank in self.ranks if rank.inside)
        self.own_codes = self.codes
        if self.stand_ins and self._basis == "indices":  # those indices were asked for, and not delivered
            pairs = zip(self.codes, stand_ins, strict=True)
            self.own_codes = [codes if places is None else np.delete(codes, places) for codes, places in pairs]
        self.tally = Tally(self.own_codes, self.ids.span) if self.ids and not delivery.repeats_are_the_datas else None
        if self.tally:
            self.unique = min(self.tally.unique, self.samples or self.delivered)
            self.duplicates = self.tally.duplicates + self.delivered - self.tally.delivered
        else:
            self.unique = min(self.delivered, self.samples or self.delivered)
            self.duplicates = self.delivered - self.unique
        self.missing = self.samples - self.unique if self.samples and self.whole else 0

    def counts(self) -> EpochCounts:
        batches, lengths = [len(rank.sizes) for rank in self.ranks], [rank.declared_batches for rank in self.ranks]
        declared = lengths if lengths.count(None) < len(lengths) else None
        if self._is_hidden:
            return EpochCounts(self.delivered, None, None, None, batches, declared)
        missing = self.missing if self.samples and self.whole else None
        return EpochCounts(self.delivered, self.unique, self.duplicates, missing, batches, declared)

    def named(self, codes: list[int]) -> str:
        assert self.ids
        one, several = ("index", "indices") if self._basis == "indices" else ("id", "ids")
        return f"{several if len(codes) > 1 else one} {listed(map(self.ids.name, codes))}"

    def named_stretch(self, stretch: tuple[int, int]) -> str:
        assert self.ids
        return (
            f"{'indices' if self._basis == 'indices' else 'ids'} "
            f"{' to '.join(str(self.ids.name(end)) for end in stretch)}"
        )

    def sources(self, is_involved: Callable[[np.ndarray], np.ndarray]) -> str:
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

    def what_came_again(self) -> str:
        tally, said = self.tally, f"{count(self.duplicates, 'sample')} of the {self.delivered:,} in epoch {self.number}"
        if not tally:
            return f"{self.delivered:,} samples came in epoch {self.number}, for a data set of {self.samples:,}"
        if not tally.duplicates:
            return f"{said} came again"
        which = ", byte for byte" if self._basis == "contents" else f" ({self.named(tally.repeated(_EXAMPLES))})"
        return f"{said} came again{which}, from {self.sources(lambda codes: tally.copies(codes) > 1)}"

    def what_never_came(self) -> str:
        said = f"{self.missing:,} of {count(self.samples or 0, 'sample')} never came in epoch {self.number}"
        if self.tally and self.ids and self.ids.known:
            stretch = self.tally.stretch(lambda counts: counts == 0)
            length = stretch[1] - stretch[0] + 1 if stretch else 0
            if stretch and self.missing > _EXAMPLES and 0.9 * length <= self.missing:
                said += f": one run of {self.named_stretch(stretch)}"
                said += f", but for {length - self.missing:,}" if length > self.missing else ""
            else:
                said += f" ({self.named(self.tally.absent(_EXAMPLES))})"
        return f"{said}. Delivered: {listed((_shares(index, rank) for index, rank in enumerate(self.ranks)), 4)}"

    def what_is_unknown(self) -> str | None:
        tally, ids = self.tally, self.ids
        if not (tally and ids and self.samples):
            return None
        if len(tally.strangers):
            examples = self.named(np.unique(tally.strangers[:1000])[:_EXAMPLES].tolist())
            return (
                f"{count(len(tally.strangers), 'sample')} in epoch {self.number} lay beyond the {self.samples:,} rows: "
                f"{examples}, from {self.sources(lambda codes: (codes < 0) | (codes >= ids.span))}"
            )
        if tally.unique > self.samples:
            return f"{tally.unique:,} different samples came in epoch {self.number}, for a data set of {self.samples:,}"
        return None


def _shares(index: int, rank: RankEpoch) -> str:
    text = f"{rank.samples:,} on rank {index}"
    if not rank.worker_batches:
        return text
    by_worker = np.bincount(rank.workers + 1, rank.sizes, len(rank.worker_batches) + 1)[1:]
    return f"{text} (by worker {listed((f'{int(n):,}' for n in by_worker), 8)})"
