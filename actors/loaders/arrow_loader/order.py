"""An epoch's order, any part of which can be computed without the rest.

A true permutation reads a cold disk one row at a time. So rows are grouped into blocks that a disk reads at full speed,
each window of the epoch takes one block from each of many equal slices of the data, and rows are shuffled within their
window. A batch then draws on the whole data set, and the index is one number for each block.
"""

import numpy as np

BLOCKS_PER_WINDOW = 256


class Order:
    def __init__(self, rows: int, block_rows: int, seed: int, epoch: int, shuffle: bool) -> None:
        self._rows, self._block_rows, self._shuffle = rows, block_rows, shuffle
        self._key = [seed, epoch]
        blocks = -(-rows // block_rows)
        self.windows = -(-blocks // BLOCKS_PER_WINDOW)
        numbers = np.arange(self.windows * BLOCKS_PER_WINDOW)
        rng = np.random.default_rng(self._key)
        if shuffle:
            self._blocks = rng.permuted(numbers.reshape(BLOCKS_PER_WINDOW, self.windows), axis=1).T
        else:
            self._blocks = numbers.reshape(self.windows, BLOCKS_PER_WINDOW)
        sizes = np.clip(rows - self._blocks * block_rows, 0, block_rows).sum(axis=1)
        self._starts = np.append(0, sizes.cumsum())
        self._window, self._window_rows = -1, np.empty(0, np.int64)

    def window_at(self, position: int) -> int:
        return int(self._starts.searchsorted(position, "right")) - 1

    def spans(self, window: int) -> list[tuple[int, int]]:
        """The first row and the end of each of a window's blocks."""
        firsts = (self._blocks[window] * self._block_rows).tolist()
        return [(first, min(first + self._block_rows, self._rows)) for first in firsts if first < self._rows]

    def rows_of(self, window: int) -> np.ndarray:
        if window != self._window:
            rows = (self._blocks[window, :, None] * self._block_rows + np.arange(self._block_rows)).ravel()
            self._window, self._window_rows = window, rows[rows < self._rows]
            if self._shuffle:
                np.random.default_rng([*self._key, 1 + window]).shuffle(self._window_rows)
        return self._window_rows

    def between(self, start: int, stop: int) -> np.ndarray:
        """The rows at these positions of the epoch. Positions past its end wrap around."""
        parts = []
        while start < stop:
            position = start % self._rows
            window = self.window_at(position)
            first = position - self._starts[window]
            parts.append(self.rows_of(window)[first : first + stop - start])
            start += len(parts[-1])
        return parts[0] if len(parts) == 1 else np.concatenate(parts)
