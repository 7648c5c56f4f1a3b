"""An epoch's order, any part of which can be computed without the rest.

A true permutation reads a cold disk one row at a time. So rows are grouped into blocks that storage reads at full
speed, each window of the epoch takes one block from each of many equal slices of the data, and rows are shuffled within
their window. A batch then draws on the whole data set, and the index is one number for each block.
"""

from typing import NamedTuple

import numpy as np

_DISK_BLOCK_BYTES, _MOST_DISK_BLOCK_ROWS, _DISK_BLOCKS_IN_A_WINDOW = 256 << 10, 1024, 256


class Blocks(NamedTuple):
    firsts: np.ndarray  # each one's first row, and then the end
    in_a_window: int


def blocks_on_a_disk(rows: int, size: int) -> Blocks:
    block_rows = int(np.clip(_DISK_BLOCK_BYTES * rows // size, 1, _MOST_DISK_BLOCK_ROWS))
    return Blocks(np.append(np.arange(0, rows, block_rows), rows), _DISK_BLOCKS_IN_A_WINDOW)


def ranges(starts: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    """Each start and the numbers after it, end to end."""
    return np.repeat(starts - (lengths.cumsum() - lengths), lengths) + np.arange(lengths.sum())


class Order:
    def __init__(self, blocks: Blocks, seed: int, epoch: int, shuffle: bool) -> None:
        self._firsts, self._shuffle, self._key = blocks.firsts, shuffle, [seed, epoch]
        count, width = len(blocks.firsts) - 1, blocks.in_a_window
        windows = -(-count // width)
        numbers = np.arange(windows * width)
        if shuffle:
            self._blocks = np.random.default_rng(self._key).permuted(numbers.reshape(width, windows), axis=1).T
        else:
            self._blocks = numbers.reshape(windows, width)
        self._sizes = np.pad(np.diff(blocks.firsts), (0, len(numbers) - count))
        self.starts = np.append(0, self._sizes[self._blocks].sum(axis=1).cumsum())  # of each window, in the epoch

    def blocks_of(self, window: int) -> np.ndarray:
        blocks = self._blocks[window]
        return blocks[self._sizes[blocks] > 0]

    def rows_of(self, window: int) -> tuple[np.ndarray, np.ndarray]:
        """Its rows as they are stored, and the order in which to take those."""
        blocks = self.blocks_of(window)
        rows = ranges(self._firsts[blocks], self._sizes[blocks])
        turns = np.arange(len(rows))
        if self._shuffle:
            np.random.default_rng([*self._key, 1 + window]).shuffle(turns)
        return rows, turns
