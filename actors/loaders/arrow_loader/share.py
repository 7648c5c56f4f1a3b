"""A rank's share of an epoch, and where in memory the rows of each of its batches lie."""

from bisect import bisect_right
from itertools import accumulate, pairwise
from typing import Any, NamedTuple, Protocol

import numpy as np

from feedbench.actors.loaders.arrow_loader.order import Blocks, Order
from feedbench.actors.loaders.arrow_loader.rows import Column, Located
from feedbench.actors.loaders.partition import rank_sizes, stretches

Stretch = tuple[int, int]  # of positions in an epoch's order


class Deal(NamedTuple):
    """How what was left of an epoch was divided, and how far the ranks came with that."""

    world_size: int
    batch_size: int
    batches_done: int


class Settings(NamedTuple):
    samples: int
    batch_size: int
    world_size: int
    seed: int
    shuffle: bool
    drop_last: bool


class Window(Protocol):
    """Blocks that are on their way into memory, and stay there while this is held."""

    def locate(self, rows: np.ndarray) -> Located:
        """`rows` are all of its own, as they are stored."""


class Store(Protocol):
    rows: int
    blocks: Blocks
    columns: dict[str, Column]
    is_remote: bool

    def request(self, blocks: np.ndarray) -> Window: ...


def _part(whole: list[Stretch], start: int, stop: int) -> list[Stretch]:
    found = stretches([end - first for first, end in whole], np.arange(len(whole)), start, stop)
    return [(whole[index][0] + first, whole[index][0] + end) for index, first, end in found]


def positions(settings: Settings, rank: int, epoch: int, earlier: tuple[Deal, ...]) -> list[Stretch]:
    """Those that this rank is to deliver, of what the earlier deals left."""
    total = samples = settings.samples
    deals = [*earlier, Deal(settings.world_size, settings.batch_size, 0)]
    left_out = samples - sum(rank_sizes(samples, *deals[0][:2], settings.drop_last))
    # Unshuffled, each epoch begins with what the last left out. Shuffled, that changes by itself.
    first = 0 if settings.shuffle else -epoch * left_out % samples
    left = [(first, samples), (0, first)]
    for ranks, size, done in earlier:
        ends = list(accumulate(rank_sizes(total, ranks, size, settings.drop_last), initial=0))
        rests = [(start + done * size, stop) for start, stop in pairwise(ends)]
        has_ended = all(start >= stop for start, stop in rests)
        left = [] if has_ended else [each for rest in (*rests, (ends[-1], total)) for each in _part(left, *rest)]
        total = sum(stop - start for start, stop in left)
    sizes = rank_sizes(total, settings.world_size, settings.batch_size, settings.drop_last)
    return _part(left, sum(sizes[:rank]), sum(sizes[: rank + 1]))


def count_batches(settings: Settings, earlier: tuple[Deal, ...]) -> int:
    """On each rank."""
    return -(-sum(stop - start for start, stop in positions(settings, 0, 0, earlier)) // settings.batch_size)


class Share:
    """Nothing but its number decides a batch, so any process can make any of them."""

    def __init__(self, store: Store, settings: Settings, rank: int, epoch: int, earlier: tuple[Deal, ...]) -> None:
        self._store, self._size = store, settings.batch_size
        self._order = Order(store.blocks, settings.seed, epoch, settings.shuffle)
        sizes = np.diff(self._order.starts)
        self._pieces = [
            piece
            for stretch in positions(settings, rank, epoch, earlier)
            for piece in stretches(sizes.tolist(), np.arange(len(sizes)), *stretch)
        ]
        self._starts = list(accumulate((stop - start for _, start, stop in self._pieces), initial=0))
        self._requested: dict[int, Window] = {}
        self._first = self._end = 0  # of the piece that is located
        self._located: list[tuple[str, Any, np.ndarray]] = []
        self.windows: list[Window] = []  # in which the last batch lies

    def __len__(self) -> int:
        return -(-self._starts[-1] // self._size)

    def locate(self, number: int) -> Located:
        start, stop = number * self._size, min((number + 1) * self._size, self._starts[-1])
        parts, self.windows = [], []
        while start < stop:
            if not self._first <= start < self._end:
                self._go_to(bisect_right(self._starts, start) - 1)
            some = slice(start - self._first, stop - self._first)
            parts.append({name: places[some] for name, _, places in self._located})
            self.windows.append(self._window)
            start = self._end
        return (
            parts[0] if len(parts) == 1 else {name: np.concatenate([each[name] for each in parts]) for name in parts[0]}
        )

    def columns(self, number: int) -> dict[str, Any]:
        start = number * self._size
        if self._first <= start <= self._end - self._size:  # on packed tokens, each microsecond here is 4% of the time
            some = slice(start - self._first, start - self._first + self._size)
            return {name: read(places[some]) for name, read, places in self._located}
        return read_rows(self._store, self.locate(number))

    def _go_to(self, piece: int) -> None:
        window, start, stop = self._pieces[piece]
        self._requested = {
            each: self._requested.get(each) or self._store.request(self._order.blocks_of(each))
            for each in dict.fromkeys(coming[0] for coming in self._pieces[piece : piece + 2])
        }
        rows, turns = self._order.rows_of(window)
        located = self._requested[window].locate(rows)
        self._located = [
            (name, self._store.columns[name].read, places.take(turns[start:stop], 0))
            for name, places in located.items()
        ]
        self._window, self._first, self._end = self._requested[window], self._starts[piece], self._starts[piece + 1]


def read_rows(store: Store, located: Located) -> dict[str, Any]:
    return {name: store.columns[name].read(places) for name, places in located.items()}
