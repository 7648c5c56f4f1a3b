"""Plain image files, a folder of them for each shard, and beside it a list of its samples."""

from typing import Any

import orjson
import pyarrow as pa

from feedbench.actors.prepare.formats.base import Writer


class FilesWriter(Writer):
    def begin(self) -> None:
        self._rows: list[dict[str, Any]] = []
        (self.folder / f"{self.shard:06d}").mkdir(exist_ok=True)

    def write(self, batch: pa.RecordBatch) -> None:
        for row in batch.to_pylist():
            name = f"{self.shard:06d}/{row['id']:010d}.jpg"  # as in the tar files, whatever the encoding is
            self.new_file(name).write_bytes(row["image"])
            self._rows.append(row | {"image": name})

    def close(self) -> None:
        self.new_file(f"shard-{self.shard:06d}.json").write_bytes(orjson.dumps(self._rows))
