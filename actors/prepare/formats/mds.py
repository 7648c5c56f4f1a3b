"""MosaicML's MDS, version 2. Importing its own writer imports torch, and that writer holds a whole shard in memory.

A shard is: the number of samples, their offsets and the end's, the columns as JSON, the samples. A sample is the sizes
of its columns of varying size, then every column in order of name. Numbers are little-endian.
"""

import json
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from actors.contracts.errors import UsageError
from actors.prepare.formats.base import Writer, raw_values, rows_of, write_interleaved


def _encoding(kind: pa.DataType) -> tuple[str, int | None]:
    if pa.types.is_fixed_size_list(kind):
        return f"ndarray:{kind.value_type}:{kind.list_size}", kind.list_size * kind.value_type.byte_width
    return {pa.int64(): ("int", 8), pa.string(): ("str", None), pa.binary(): ("bytes", None)}[kind]


class MdsWriter(Writer):
    def __init__(self, folder: Path, shard: int, samples: int) -> None:
        super().__init__(folder, shard, samples)
        self._name = f"shard.{shard:05d}.mds"
        self._file = (folder / self._name).open("wb", buffering=0)
        self._layout: dict[str, Any] = {}
        self._sizes: list[np.ndarray] = []

    def _begin(self, schema: pa.Schema) -> None:
        names = sorted(schema.names)
        encodings, sizes = zip(*(_encoding(schema.field(name).type) for name in names), strict=True)
        self._layout = {
            "column_encodings": encodings,
            "column_names": names,
            "column_sizes": sizes,
            "compression": None,
            "format": "mds",
            "hashes": [],
            "size_limit": None,
            "version": 2,
        }
        self._file.seek(4 * (self.samples + 2))
        write_interleaved(self._file, [[json.dumps(self._layout).encode()]])
        self._sizes.append(np.array([self._file.tell()]))

    def write(self, batch: pa.RecordBatch) -> None:
        if not self._layout:
            self._begin(batch.schema)
        values, sizes = zip(*(raw_values(batch[name]) for name in self._layout["column_names"]), strict=True)
        varying = [size for size, fixed in zip(sizes, self._layout["column_sizes"], strict=True) if fixed is None]
        heads = [rows_of(np.stack(varying, axis=1).astype("<u4"))] if varying else []
        write_interleaved(self._file, [*heads, *values])
        self._sizes.append(np.sum(sizes, axis=0) + 4 * len(varying))
        if self._file.tell() >= 1 << 32:
            raise UsageError("an MDS shard cannot pass 4 GiB. Ask for more --shards, or a smaller --shard-size.")

    def close(self) -> dict[str, Any]:
        with self._file:
            raw = {"basename": self._name, "bytes": self._file.tell(), "hashes": {}}
            self._file.seek(0)
            offsets = np.append(self.samples, np.concatenate(self._sizes).cumsum())
            write_interleaved(self._file, [[offsets.astype("<u4").tobytes()]])
        return {**self._layout, "raw_data": raw, "samples": self.samples, "zip_data": None}

    @staticmethod
    def index(shards: list[Any]) -> dict[str, Any]:
        return {"shards": shards, "version": 2}
