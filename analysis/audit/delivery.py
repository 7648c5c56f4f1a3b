"""All that a trial's ranks noted, and what several checks conclude from it."""

from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from feedbench.actors.contracts.declaration import Declaration
from feedbench.actors.contracts.observed import Resume, Setup
from feedbench.actors.contracts.record import RankEpoch, RankRecord
from feedbench.analysis.audit.fields import EPOCHS_COMPARED, distinct
from feedbench.analysis.audit.hidden import alike_in_a_field
from feedbench.analysis.audit.identity import Identity, is_whole
from feedbench.analysis.audit.ids import Ids
from feedbench.analysis.audit.overlap import Alike, Overlap

_MANY_REPEATS = 0.3


@dataclass
class Delivery:
    ranks: list[RankRecord]
    epochs: list[list[RankEpoch]]  # by epoch, then by rank
    identity: Identity
    ids: Ids | None
    declared: Declaration
    shuffle: bool  # whether the loader was asked to
    stored_shuffled: bool
    batch_size: int | None
    resume: Resume | None
    notes: list[str] = field(default_factory=list)

    @property
    def samples(self) -> int | None:
        return self.identity.samples

    @property
    def every(self) -> list[RankEpoch]:
        return [rank for epoch in self.epochs for rank in epoch]

    @property
    def setup(self) -> Setup | None:
        return self.ranks[0].setup

    @property
    def is_watched(self) -> bool:
        return bool(self.ranks[0].help and self.ranks[0].help.watched)

    @property
    def workers(self) -> int:
        return max(len(rank.worker_batches or ()) for rank in self.epochs[0])

    @property
    def means_to_shuffle(self) -> bool:
        return self.shuffle if self.declared.shuffles is None else self.declared.shuffles

    def codes(self, number: int) -> list[np.ndarray]:
        return [self.ids.codes(keys) for keys in self.identity.keys[number]] if self.ids else []

    @cached_property
    def compared(self) -> list[int]:
        """The first few whole epochs, or else cut ones."""
        whole = [number for number, epoch in enumerate(self.epochs) if is_whole(epoch)]
        return (whole or list(range(len(self.epochs))))[:EPOCHS_COMPARED]

    @property
    def has_two_whole_epochs(self) -> bool:
        return len(self.compared) > 1 and is_whole(self.epochs[self.compared[0]])

    @cached_property
    def overlap(self) -> Overlap:
        assert self.ids
        epochs = [self.epochs[number] for number in self.compared]
        pool = self.samples or (sum(rank.samples for rank in epochs[0]) if is_whole(epochs[0]) else None)
        return Overlap(epochs, [self.codes(number) for number in self.compared], pool, self.ids.in_stored_order)

    @property
    def replaces(self) -> bool:
        """By what it declares, or by its settings."""
        return self.declared.replacement or bool(self.setup and self.setup.replacement)

    @cached_property
    def alike(self) -> Alike:
        if not self.ids:
            return alike_in_a_field(self.epochs[0])
        return self.overlap.alike(in_every_epoch=self.replaces or self.overlap.is_drawn_with_replacement())

    @cached_property
    def keeps_its_order(self) -> bool:
        first, *later = (self.identity.keys[number] for number in self.compared)
        return all(np.array_equal(a, b) for epoch in later for a, b in zip(first, epoch, strict=True))

    @cached_property
    def repeated_share(self) -> float:
        keys = self.identity.keys[self.compared[0]]
        return 1 - distinct(*keys) / max(sum(map(len, keys)), 1)

    @cached_property
    def repeats_are_the_datas(self) -> bool:
        """Equal contents are taken for different samples, unless the way in which they come shows a fault."""
        if self.identity.basis != "contents" or not self.repeated_share or self.replaces or self.declared.mixture:
            return False
        if distinct(*self.identity.keys[self.compared[0]]) == self.samples or self.alike or self.overlap.seeds_differ():
            return False
        if not self.has_two_whole_epochs:
            return True
        epoch = self.epochs[self.compared[0]]
        delivered, size = sum(rank.samples for rank in epoch), max(int(rank.sizes.max(initial=0)) for rank in epoch)
        leeway = len(epoch) * max(self.workers, 1) * size  # for padding and drop_last, which may fall on other samples
        leeway = min(leeway, abs(delivered - self.samples)) if self.samples else leeway
        return self.overlap.epochs_differ_by <= 2 * leeway

    @cached_property
    def hidden_because(self) -> str:
        """Why the samples cannot be told apart, if so."""
        if (
            self.repeats_are_the_datas
            and self.repeated_share > _MANY_REPEATS
            and (not self.has_two_whole_epochs or self.keeps_its_order or self.overlap.is_drawn_with_replacement())
        ):
            return (
                f"the batches have no ids, and {self.repeated_share:.0%} of their contents come again, which may "
                "be the data's doing or the loader's: add an id field"
            )
        return self.identity.hidden_because
