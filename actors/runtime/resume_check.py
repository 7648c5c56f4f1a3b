"""The stages of `--check-resume`: an unbroken run that saves states on its way, and new processes for each state."""

from collections.abc import Callable
from typing import Any

from feedbench.actors.contracts.observed import Delivered, Restore, Resume, Stop
from feedbench.actors.contracts.record import RankEpoch
from feedbench.actors.contracts.trial import Cell
from feedbench.actors.runtime.messages import Purpose, Saved, ToRestore, ToSave, TrialFailed

Stage = Callable[[Purpose, list[Any], Cell], list[Saved]]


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
    unbroken = [list(passes) for passes in zip(*(each.passes for each in saved), strict=True)]
    restores = []

    def restore(
        stop: Stop, name: str, of: list[Saved], before: list[Delivered], *how: Any, shape: Cell = cell
    ) -> list[Saved]:
        if not all(name in each.states for each in of):
            return []
        changes = {"workers": f"--num-workers {shape.num_workers}"}
        changes["ranks"] = f"--ranks {shape.ranks} --batch-size {shape.batch_size}"
        results, error = [], None
        try:
            results = stage("restore", [ToRestore(each.states[name], *how) for each in of[: shape.ranks]], shape)
        except TrialFailed as failure:
            error = str(failure)
        error = error or next((each.error for each in results if each.error), None)
        passes = [list(passes) for passes in zip(*(each.passes for each in results), strict=True)]
        restores.append(Restore(stop=stop, shape=changes.get(stop, ""), before=before, passes=passes, error=error))
        return [] if error else results

    def rest(done: int) -> list[tuple[int | None, int | None]]:
        return [(None, None if has_end else fewest - done)]

    def so_far(passes: list[Delivered]) -> list[Delivered]:
        return [rank.first(third) for rank in passes]

    before, next_epoch = so_far(unbroken[0]), [(1, None)] if len(unbroken) > 1 else []
    if first := restore("first", "first", saved, before, 0, rest(third) + next_epoch, third):
        restore("second", "second", first, before + so_far([each.passes[0] for each in first]), 0, rest(2 * third))
        if next_epoch:
            restore("later", "later", saved, so_far(unbroken[1]), None, rest(third))
            if saved[0].set_epoch_on in ("sampler", "dataset"):
                restore("later_told", "later", saved, so_far(unbroken[1]), 1, rest(third))
            restore("last_batch", "last_batch", saved, [], 0, rest(0) + next_epoch)
            restore(
                "after_end", "after_end", saved, [], None, next_epoch * (1 if saved[0].set_epoch_on == "loader" else 2)
            )
        for stop, shape in other_shapes(cell).items():
            restore(stop, "first", saved, before, 0, rest(third), shape=shape)
    return Resume(unbroken=unbroken, restores=restores)
