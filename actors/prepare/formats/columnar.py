"""Parquet and Arrow."""

from itertools import pairwise
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from feedbench.actors.contracts.names import ARROW_INDEX, SHARD_COUNT
from feedbench.actors.prepare.formats.base import Writer

_RECORD_BATCH_BYTES = 1 << 20  # ArrowLoader fetches one with each request to an object store


class ParquetWriter(Writer):
    _writer: Any = None

    def write(self, batch: pa.RecordBatch) -> None:
        self._writer = self._writer or pq.ParquetWriter(
            self.new_file(f"shard-{self.shard:06d}.parquet"),
            batch.schema,
            compression="zstd" if self.compresses else "none",
            use_dictionary=False,
            write_statistics=["id"],
        )
        self._writer.write_batch(batch)

    def close(self) -> None:
        self._writer.close()


class ArrowWriter(Writer):
    """The index gives each record batch's offset, bytes and rows, so that a reader need not ask every shard."""

    index_name = ARROW_INDEX
    _writer: Any = None

    def begin(self) -> None:
        self._file = pa.OSFile(str(self.new_file(f"shard-{self.shard:06d}.arrow")), "wb")
        self._blocks: list[tuple[int, int, int]] = []

    def write(self, batch: pa.RecordBatch) -> None:
        self._schema = batch.schema
        self._writer = self._writer or pa.ipc.new_file(
            self._file, batch.schema.with_metadata({SHARD_COUNT: str(self.shards)})
        )
        parts = min(max(round(batch.nbytes / _RECORD_BATCH_BYTES), 1), len(batch))
        for start, stop in pairwise(np.linspace(0, len(batch), parts + 1).round().astype(int).tolist()):
            self._writer.write_batch(part := batch.slice(start, stop - start))
            size = pa.ipc.get_record_batch_size(part)
            self._blocks.append((self._file.tell() - size, size, len(part)))

    def close(self) -> dict[str, Any]:
        with self._file:
            self._writer.close()
        return {"schema": self._schema.serialize().hex().decode(), "name": self.files[0].name, "blocks": self._blocks}

    @staticmethod
    def index(shards: list[Any]) -> dict[str, Any]:
        return {"schema": shards[0]["schema"], "blocks": {shard["name"]: shard["blocks"] for shard in shards}}
