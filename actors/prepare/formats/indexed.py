"""What MDS and LitData share: a count, the samples' offsets and the end's, then the samples. All is little-endian."""

from pathlib import Path

import numpy as np
import pyarrow as pa

from feedbench.actors.prepare.formats.base import raw_values, rows_of, write_interleaved

MOST_BYTES = 1 << 32


class IndexedFile:
    def __init__(self, path: Path, samples: int, preface: bytes = b"") -> None:
        self.name, self.samples = path.name, samples
        self._file = path.open("wb", buffering=0)
        self._file.seek(4 * (samples + 2))
        write_interleaved(self._file, [[preface]])
        self._sizes = [np.array([self.size])]

    @property
    def size(self) -> int:
        return self._file.tell()

    def write(self, columns: list[pa.Array], sized: list[bool]) -> None:
        """A sample is the sizes of the columns that are `sized`, then every column's value."""
        values, sizes = zip(*map(raw_values, columns), strict=True)
        stated = [size for size, is_stated in zip(sizes, sized, strict=True) if is_stated]
        heads = [rows_of(np.stack(stated, axis=1).astype("<u4"))] if stated else []
        write_interleaved(self._file, [*heads, *values])
        self._sizes.append(np.sum(sizes, axis=0) + 4 * len(stated))

    def close(self) -> int:
        """Returns the file's size."""
        with self._file:
            size = self.size
            self._file.seek(0)
            offsets = np.append(self.samples, np.concatenate(self._sizes).cumsum())
            write_interleaved(self._file, [[offsets.astype("<u4").tobytes()]])
        return size
