"""LitData's chunks. Its own writer imports torch and copies each sample four times; a test holds us to its layout."""

import json
from pathlib import Path
from typing import Any

import pyarrow as pa

from feedbench.actors.prepare.formats.base import Writer
from feedbench.actors.prepare.formats.indexed import IndexedFile

CHUNK_BYTES = 96 << 20  # above the default size of a shard, so that a shard is one chunk
_ROWS_IN_BATCH, _ARROW_MARK = 256, b"LDARW01\0"
_ARRAY_CODES = {pa.int32(): 2, pa.uint16(): 5}
_UNUSED = ("chunk_size", "compression", "compression_batch_size", "compression_level", "encryption", "ipc_compression")


def _config(schema: pa.Schema) -> dict[str, Any]:
    plain = {pa.int64(): "int", pa.string(): "str", pa.binary(): "bytes"}
    leaf: dict[str, Any] = {"type": None, "context": None, "children_spec": []}
    tree = {"type": "builtins.dict", "context": json.dumps(schema.names), "children_spec": [leaf] * len(schema)}
    return {
        **dict.fromkeys(_UNUSED),
        "chunk_bytes": CHUNK_BYTES,
        "data_format": [plain.get(kind) or f"no_header_numpy:{_ARRAY_CODES[kind.value_type]}" for kind in schema.types],
        "data_spec": json.dumps([1, tree]),
        "item_loader": "PyTreeLoader",
        "types": {field.name: plain.get(field.type, "json") for field in schema},
    }


def _write_rows(path: Path, table: pa.Table) -> int:
    """How it stores samples that hold arrays."""
    file = IndexedFile(path, len(table))
    for batch in table.to_batches():
        file.write(batch.columns, [True] * batch.num_columns)
    return file.close()


def _write_columns(path: Path, table: pa.Table) -> int:
    """How it stores all others: offsets that point at nothing, an Arrow file, that file's size, and a mark."""
    start = 4 * (len(table) + 2)
    with path.open("wb") as file:
        file.write(len(table).to_bytes(4, "little") + start.to_bytes(4, "little") * (len(table) + 1))
        with pa.ipc.new_file(file, table.schema) as arrow:
            for first in range(0, len(table), _ROWS_IN_BATCH):
                arrow.write_table(table.slice(first, _ROWS_IN_BATCH).combine_chunks())
        file.write((file.tell() - start).to_bytes(4, "little") + _ARROW_MARK)
        return file.tell()


class LitDataWriter(Writer):
    """A chunk begins with its number of samples, so its batches are held until that is known."""

    def begin(self) -> None:
        self._held: list[pa.RecordBatch] = []
        self._held_bytes = 0
        self._index: dict[str, Any] = {"chunks": []}

    def write(self, batch: pa.RecordBatch) -> None:
        if self._held and self._held_bytes + batch.nbytes > CHUNK_BYTES:
            self._write_chunk()
        self._held.append(batch)
        self._held_bytes += batch.nbytes

    def _write_chunk(self) -> None:
        chunks = self._index["chunks"]
        path, table = self.new_file(f"chunk-{self.shard}-{len(chunks)}.bin"), pa.Table.from_batches(self._held)
        size = (_write_rows if "tokens" in table.schema.names else _write_columns)(path, table)
        if self.compresses:
            path = self.compress_last_file(f"{path.stem}.zstd.bin")
        chunks.append({"chunk_bytes": size, "chunk_size": len(table), "dim": None, "filename": path.name})
        self._index["config"] = _config(table.schema) | ({"compression": "zstd"} if self.compresses else {})
        self._held, self._held_bytes = [], 0

    def close(self) -> dict[str, Any]:
        self._write_chunk()
        return self._index

    @staticmethod
    def index(shards: list[Any]) -> dict[str, Any]:
        return {"chunks": [chunk for shard in shards for chunk in shard["chunks"]], "config": shards[0]["config"]}
