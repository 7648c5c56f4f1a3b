"""ArrayRecord, for Grain. A record is the id and the size of each field, as int64, and then the fields' bytes."""

import numpy as np
import pyarrow as pa

from feedbench.actors.prepare.arrays import to_numbers
from feedbench.actors.prepare.formats.base import Writer, raw_values, rows_of


class RecordsWriter(Writer):
    def begin(self) -> None:
        from array_record.python.array_record_module import ArrayRecordWriter

        path = self.new_file(f"shard-{self.shard:06d}.array_record")
        options = f"group_size:1,{'zstd:3' if self.compresses else 'uncompressed'}"  # larger groups slow random reads
        self._writer = ArrayRecordWriter(str(path), options)

    def write(self, batch: pa.RecordBatch) -> None:
        values, sizes = zip(*map(raw_values, batch.columns[1:]), strict=True)
        heads = rows_of(np.stack([to_numbers(batch["id"]), *sizes], axis=1).astype("<i8"))
        for parts in zip(heads, *values, strict=True):
            self._writer.write(b"".join(parts))

    def close(self) -> None:
        self._writer.close()
