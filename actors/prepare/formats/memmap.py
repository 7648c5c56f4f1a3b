"""Packed tokens and nothing else, in one file that NumPy can map."""

import pyarrow as pa

from feedbench.actors.contracts.names import MEMMAP_FILE
from feedbench.actors.prepare.arrays import to_numbers
from feedbench.actors.prepare.formats.base import Writer


class MemmapWriter(Writer):
    joined_as = MEMMAP_FILE

    def begin(self) -> None:
        self._file = self.new_file(f"part-{self.shard:06d}.bin").open("wb")

    def write(self, batch: pa.RecordBatch) -> None:
        self._file.write(to_numbers(batch["tokens"]).data)

    def close(self) -> None:
        self._file.close()
