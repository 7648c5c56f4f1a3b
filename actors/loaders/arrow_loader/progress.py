"""Where each pass over a loader begins, and which place a checkpoint holds.

Every pass counts its own batches, so none can disturb another. One that has taken a single batch may be a peek,
`next(iter(loader))`, so it uses up its epoch only when it takes a second or runs to its end.
"""

import warnings
from dataclasses import dataclass

from feedbench.actors.contracts.errors import UsageError
from feedbench.actors.loaders.arrow_loader.share import Deal

MOST_PEEKS = 8  # more in a row are a loop that trains on them

Place = tuple[int, int, tuple[Deal, ...]]  # the epoch, how many of its batches are done, and its earlier deals


@dataclass(eq=False)
class Pass:
    epoch: int
    done: int
    earlier: tuple[Deal, ...]  # how its epoch was divided before it was restored on these ranks
    began: int  # times are ticks of the Progress's clock
    moved: int = 0
    is_open: bool = True


class Progress:
    def __init__(self, shuffle: bool, ranks: int) -> None:
        self._shuffle, self._ranks = shuffle, ranks
        self._clock = self._chosen_at = self._restored_at = 0
        self._next_epoch = 0
        self._restored: dict[int, tuple[int, tuple[Deal, ...]]] = {}  # the place, by epoch, until a loop takes them up
        self._loop: Pass | None = None  # of the passes that are no peeks, the one that moved last
        self._others: list[Pass] = []  # the loops that it interrupted
        self._peek: Pass | None = None  # since the loop last moved
        self._peeks = 0

    def _tick(self) -> int:
        self._clock += 1
        return self._clock

    def _next_place(self) -> Place:
        return self._next_epoch, *self._restored.get(self._next_epoch, (0, ()))

    def choose(self, epoch: int) -> None:
        self._next_epoch, self._chosen_at = epoch, self._tick()
        self._others, self._peek, self._peeks = [], None, 0

    def restore(self, epoch: int, done: int, earlier: tuple[Deal, ...]) -> None:
        self.choose(epoch)
        self._restored, self._restored_at, self._loop = {epoch: (done, earlier)}, self._clock, None

    def begin(self) -> Pass:
        if self._shuffle and self._peeks >= MOST_PEEKS:
            if self._ranks > 1 or any(
                self._next_place()[1:]
            ):  # moving on might leave the other ranks, or lose the place
                raise UsageError(
                    f"next(iter(loader)) has given the same batch {MOST_PEEKS} times. "
                    "Keep one iterator and call next() on that, or call set_epoch() before each pass."
                )
            self._next_epoch += 1
        if self._next_epoch < (saved := min(self._restored, default=0)):
            warnings.warn(
                f"the state was saved in epoch {saved}, and set_epoch({self._next_epoch}) repeats an earlier one. "
                'To resume, begin the loop at state["epoch"].',
                stacklevel=3,
            )
        return Pass(*self._next_place(), began=self._tick())

    def start(self, one: Pass) -> None:
        """Of passes that were opened together, as by zip(loader, loader), each takes an epoch of its own."""
        ahead = [other.epoch for other in (self._loop, self._peek) if other and other.moved > one.began]
        if ahead and max(ahead) >= one.epoch:
            one.epoch, one.done, one.earlier = max(ahead) + 1, 0, ()

    def check(self, one: Pass) -> None:
        if one.began < self._restored_at:
            raise UsageError("load_state_dict() was called during this pass. Begin a new loop to go on from the state.")

    def count_batch(self, one: Pass) -> None:
        one.done += 1
        if one is self._loop and not self._peek and not self._restored:
            self._clock = one.moved = self._clock + 1
        elif one.moved:
            self._follow(one)
            self._restored = {}
        else:
            one.moved = self._tick()
            self._peeks += 1
            # A peek during a loop's first step must not stand in for that loop.
            if not (self._peek and self._peek.is_open and self._peek.epoch == one.epoch):
                self._peek = one

    def finish(self, one: Pass) -> None:
        if one.moved:
            self._restored = {}
        self._follow(one)
        one.epoch, one.done, one.earlier, one.is_open = one.epoch + 1, 0, (), False

    def _follow(self, one: Pass) -> None:
        if one is not self._loop:
            loops = [*self._others, self._loop] if self._loop and self._loop.moved > self._chosen_at else self._others
            self._loop, self._others = one, [other for other in loops if other.is_open and other is not one]
            if one.began > self._chosen_at:
                self._next_epoch = max(self._next_epoch, one.epoch + 1)
        one.moved, self._peek, self._peeks = self._tick(), None, 0

    def place(self) -> Place:
        loop, peek = self._loop, self._peek
        if loop and any(other.is_open and (other.moved > loop.began or not loop.is_open) for other in self._others):
            raise UsageError(
                "two passes over this loader overlap, and a state holds the place of one. "
                "Give the other a loader of its own, or delete its iterator if it is no longer used."
            )
        if loop:
            is_latest = loop.moved > self._chosen_at
            peek_is_open = peek is not None and peek.is_open
            if (loop.is_open and (is_latest or not peek_is_open)) or (is_latest and loop.done and not peek_is_open):
                return loop.epoch, loop.done, loop.earlier
        if not peek:
            return self._next_place()
        if not peek.is_open:
            warnings.warn(
                "the last pass took one batch, which this state counts as done. If it was only a peek, "
                "call state_dict() before it, or set_epoch() after it.",
                stacklevel=3,
            )
        return peek.epoch, peek.done, peek.earlier
