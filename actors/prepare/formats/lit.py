"""LitData's chunks, by its own writer: the layout that it reads fastest changes from release to release."""

import json
import tempfile
from pathlib import Path
from typing import Any

import pyarrow as pa

from actors.prepare.arrays import to_numbers
from actors.prepare.formats.base import Writer

_CHUNK_BYTES = 96 << 20  # above the default size of a shard, so that a shard is one chunk


class LitDataWriter(Writer):
    def __init__(self, folder: Path, shard: int, samples: int) -> None:
        from litdata.streaming.serializers import StringSerializer
        from litdata.streaming.writer import BinaryWriter

        class AlwaysText(StringSerializer):
            """LitData would store a first sample that happens to name a file as that file's content."""

            def can_serialize(self, data: Any) -> bool:
                return isinstance(data, str)

        super().__init__(folder, shard, samples)
        self._scratch = tempfile.TemporaryDirectory(dir=folder.parent, prefix=".litdata-")
        self._writer = BinaryWriter(self._scratch.name, chunk_bytes=_CHUNK_BYTES, serializers={"str": AlwaysText()})
        self._written = 0

    def write(self, batch: pa.RecordBatch) -> None:
        columns = [
            to_numbers(column).reshape(len(batch), -1) if name == "tokens" else column.to_pylist()
            for name, column in zip(batch.schema.names, batch.columns, strict=True)
        ]
        for values in zip(*columns, strict=True):
            self._writer.add_item(self._written, dict(zip(batch.schema.names, values, strict=True)))
            self._written += 1

    def close(self) -> dict[str, Any]:
        self._writer.done()
        with self._scratch as scratch:
            index = json.loads(next(Path(scratch).glob("*.json")).read_bytes())
            for number, chunk in enumerate(index["chunks"]):
                name = f"chunk-{self.shard}-{number}.bin"
                Path(scratch, chunk["filename"]).replace(self.folder / name)
                chunk["filename"] = name
        return index

    @staticmethod
    def index(shards: list[Any]) -> dict[str, Any]:
        return {"chunks": [chunk for shard in shards for chunk in shard["chunks"]], "config": shards[0]["config"]}
