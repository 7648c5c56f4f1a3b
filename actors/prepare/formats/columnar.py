"""Parquet and Arrow. Neither is compressed, so that no format has a codec to pay for that the others lack."""

from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from feedbench.actors.contracts.names import SHARD_COUNT
from feedbench.actors.prepare.formats.base import Writer


class _ColumnarWriter(Writer):
    _writer: Any = None

    def open(self, schema: pa.Schema) -> Any:
        raise NotImplementedError

    def write(self, batch: pa.RecordBatch) -> None:
        self._writer = self._writer or self.open(batch.schema)
        self._writer.write_batch(batch)

    def close(self) -> None:
        self._writer.close()


class ParquetWriter(_ColumnarWriter):
    def open(self, schema: pa.Schema) -> Any:
        path = self.new_file(f"shard-{self.shard:06d}.parquet")
        return pq.ParquetWriter(path, schema, compression="none", use_dictionary=False, write_statistics=["id"])


class ArrowWriter(_ColumnarWriter):
    def open(self, schema: pa.Schema) -> Any:
        path = self.new_file(f"shard-{self.shard:06d}.arrow")
        return pa.ipc.new_file(str(path), schema.with_metadata({SHARD_COUNT: str(self.shards)}))
