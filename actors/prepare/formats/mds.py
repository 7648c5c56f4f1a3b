"""MosaicML's MDS, version 2. Importing its own writer imports torch, and that writer holds a whole shard in memory.

The columns are described in JSON before the samples. They stand in order of name, and only those of varying size state
their size.
"""

import json
from typing import Any

import pyarrow as pa

from feedbench.actors.contracts.errors import UsageError
from feedbench.actors.prepare.formats.base import Writer
from feedbench.actors.prepare.formats.indexed import MOST_BYTES, IndexedFile


def _encoding(kind: pa.DataType) -> tuple[str, int | None]:
    if pa.types.is_fixed_size_list(kind):
        return f"ndarray:{kind.value_type}:{kind.list_size}", kind.list_size * kind.value_type.byte_width
    return {pa.int64(): ("int", 8), pa.string(): ("str", None), pa.binary(): ("bytes", None)}[kind]


class MdsWriter(Writer):
    _layout: dict[str, Any] | None = None

    def _begin(self, schema: pa.Schema) -> dict[str, Any]:
        names = sorted(schema.names)
        encodings, sizes = zip(*(_encoding(schema.field(name).type) for name in names), strict=True)
        layout = {
            "column_encodings": encodings,
            "column_names": names,
            "column_sizes": sizes,
            "compression": "zstd" if self.compresses else None,
            "format": "mds",
            "hashes": [],
            "size_limit": None,
            "version": 2,
        }
        path = self.new_file(f"shard.{self.shard:05d}.mds")
        self._file = IndexedFile(path, self.samples, json.dumps(layout).encode())
        return layout

    def write(self, batch: pa.RecordBatch) -> None:
        layout = self._layout = self._layout or self._begin(batch.schema)
        self._file.write([batch[name] for name in layout["column_names"]], [not n for n in layout["column_sizes"]])
        if self._file.size >= MOST_BYTES:
            raise UsageError("an MDS shard cannot pass 4 GiB. Ask for more --shards, or a smaller --shard-size.")

    def close(self) -> dict[str, Any]:
        assert self._layout
        raw = {"basename": self._file.name, "bytes": self._file.close(), "hashes": {}}
        zipped = None
        if self.compresses:
            path = self.compress_last_file(f"{self._file.name}.zstd")
            zipped = {"basename": path.name, "bytes": path.stat().st_size, "hashes": {}}
        return {**self._layout, "raw_data": raw, "samples": self.samples, "zip_data": zipped}

    @staticmethod
    def index(shards: list[Any]) -> dict[str, Any]:
        return {"shards": shards, "version": 2}
