"""The stages of `--check-resume`: an unbroken run that saves states on its way, and new processes for each state."""

from collections.abc import Callable
from typing import Any

from feedbench.actors.contracts.observed import Delivered, Restore, Resume, Stop
from feedbench.actors.contracts.record import RankEpoch
from feedbench.actors.contracts.trial import Cell
from feedbench.actors.runtime.messages import Purpose, Saved, ToRestore, ToSave, TrialFailed

Stage = Callable[[Purpose, list[Any], Cell], list[Saved]]
Passes = list[tuple[int | None, int | None]]


def other_shapes(cell: Cell) -> dict[Stop, Cell]:
    """Fewer ranks keep the global batch, as a run that goes on elsewhere must."""
    shapes: dict[Stop, Cell] = {}
    workers = cell.num_workers // 2 if cell.num_workers > 1 else 2
    shapes["workers"] = cell.model_copy(update={"num_workers": workers})
    if cell.ranks > 1:
        times = next(factor for factor in range(2, cell.ranks + 1) if not cell.ranks % factor)
        shapes["ranks"] = cell.model_copy(update={"ranks": cell.ranks // times, "batch_size": cell.batch_size * times})
    return shapes


def check_resume(stage: Stage, cell: Cell, epoch: list[RankEpoch]) -> Resume:
    """`epoch` is the audit's first, by rank."""
    fewest, has_end = min(len(rank.sizes) for rank in epoch), all(rank.stopped == "drained" for rank in epoch)
    if not (third := fewest // 3):
        return Resume(not_offered="an epoch has fewer than 3 batches, so it cannot be stopped twice")
    saved = stage("unbroken", [ToSave(third, len(rank.sizes) if has_end else fewest, has_end) for rank in epoch], cell)
    if reason := next((each.not_offered for each in saved if each.not_offered), None):
        return Resume(not_offered=reason)
    if error := next((each.error for each in saved if each.error), None):
        return Resume(error=error)
    return Restores(stage, cell, saved, third, None if has_end else fewest).run()


def _by_pass(saved: list[Saved]) -> list[list[Delivered]]:
    return [list(passes) for passes in zip(*(each.passes for each in saved), strict=True)]


class Restores:
    def __init__(self, stage: Stage, cell: Cell, saved: list[Saved], third: int, most_batches: int | None) -> None:
        self._stage, self._cell, self._saved, self._third, self._most = stage, cell, saved, third, most_batches
        self._unbroken, self._restores = _by_pass(saved), list[Restore]()
        self._next_epoch: Passes = [(1, None)] if len(self._unbroken) > 1 else []

    def run(self) -> Resume:
        if first := self._first(epoch=0, was_told=False):
            self._second(first)
            if self._saved[0].set_epoch_on:
                self._restore(Restore(stop="told_afterwards", before=[]), self._saved, "first-0", [(0, self._third)])
            if self._next_epoch:
                self._later_epoch()
                self._at_the_end()
            for stop, shape in other_shapes(self._cell).items():
                flags = (
                    f"--num-workers {shape.num_workers}"
                    if stop == "workers"
                    else f"--ranks {shape.ranks} --batch-size {shape.batch_size}"
                )
                restore = Restore(stop=stop, shape=flags, before=self._so_far(0, 1))
                self._restore(restore, self._saved, "first-0", self._rest(1), shape)
        return Resume(unbroken=self._unbroken, restores=self._restores)

    def _so_far(self, epoch: int, thirds: int) -> list[Delivered]:
        return [rank.first(thirds * self._third) for rank in self._unbroken[epoch]]

    def _rest(self, thirds: int) -> Passes:
        return [(None, self._most and self._most - thirds * self._third)]

    def _first(self, epoch: int, was_told: bool) -> list[Saved]:
        restore = Restore(stop="first", epoch=epoch, was_told=was_told, before=self._so_far(epoch, 1))
        return self._restore(
            restore, self._saved, f"first-{epoch}", self._rest(1) + ([] if epoch else self._next_epoch)
        )

    def _second(self, first: list[Saved]) -> None:
        last = self._restores[-1]
        facts: dict[str, Any] = {"epoch": last.epoch, "was_told": last.was_told}
        before = last.before + [rank.first(self._third) for rank in last.passes[0]]
        self._restore(Restore(stop="second", before=before, **facts), first, "second", self._rest(2))
        if not self._went_on_exactly():
            restore = Restore(stop="further", before=self._so_far(last.epoch, 2), **facts)
            self._restore(restore, self._saved, f"further-{last.epoch}", self._rest(2))

    def _later_epoch(self) -> None:
        first = self._first(epoch=1, was_told=False)
        if not self._went_on_exactly() and self._saved[0].set_epoch_on in ("sampler", "dataset"):
            first = self._first(epoch=1, was_told=True)
        if first:
            self._second(first)

    def _at_the_end(self) -> None:
        """A loader that cannot be told the epoch may need an empty pass to move on."""
        self._restore(
            Restore(stop="last_batch", before=[]), self._saved, "last_batch", self._rest(0) + self._next_epoch
        )
        tries = 1 if self._saved[0].set_epoch_on == "loader" else 2
        self._restore(Restore(stop="after_end", before=[]), self._saved, "after_end", self._next_epoch * tries)

    def _went_on_exactly(self) -> bool:
        last = self._restores[-1]
        pairs = zip(last.passes[0] if last.passes else (), self._unbroken[last.epoch], strict=False)
        return bool(last.passes) and all(rank.is_the_end_of(whole) for rank, whole in pairs)

    def _restore(
        self, restore: Restore, of: list[Saved], state: str, passes: Passes, shape: Cell | None = None
    ) -> list[Saved]:
        """Returns nothing if it failed."""
        if not all(state in each.states for each in of):
            return []
        cell, epoch = shape or self._cell, restore.epoch if restore.was_told else None
        save_after = self._third if restore.stop == "first" else None
        plans = [ToRestore(each.states[state], epoch, passes, save_after) for each in of[: cell.ranks]]
        try:
            results = self._stage("restore", plans, cell)
            error = next((each.error for each in results if each.error), None)
        except TrialFailed as failure:
            results, error = [], str(failure)
        self._restores.append(restore.model_copy(update={"passes": _by_pass(results), "error": error}))
        return [] if error else results
