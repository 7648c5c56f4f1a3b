"""How much room a prepare needs, and whether the disk has it."""

import os
import shutil
from collections.abc import Collection
from dataclasses import replace

from feedbench.actors.contracts import storage
from feedbench.actors.contracts.errors import UsageError
from feedbench.actors.prepare.pieces import FileRange
from feedbench.actors.prepare.sources import streams
from feedbench.actors.prepare.sources.tables import read_parquet
from feedbench.actors.prepare.spool import ReadConfig, SpoolStats, checked_batches
from feedbench.analysis.text import size
from feedbench.orchestrator.console import say

_TAR_BYTES_FOR_A_FIELD = 900  # a header, and the padding to a whole block
_LOOKED_AT_BYTES = 8 << 20
_BEST_COMPRESSION = 5
_DOUBT = 0.8  # a projection must be so far beyond the free room to be refused on


class Room:
    def __init__(self, work: str, formats: Collection[str], fields: int, compresses: bool = False) -> None:
        self._compresses = compresses
        self._work, self._formats, self._fields, self.is_told = work, formats, fields, False
        self._free: int | None = None
        if not storage.is_remote(work):  # a rerun has some of its work there already
            self._free = shutil.disk_usage(work).free + sum(storage.sizes(work).values())

    def expect(self, sample_bytes: float, samples: float, spooled_bytes: float, is_exact: bool) -> None:
        """Says it the first time. The spools are removed at the end."""
        kept = sample_bytes * len(self._formats)
        kept += samples * self._fields * _TAR_BYTES_FOR_A_FIELD if "webdataset" in self._formats else 0
        least = kept / _BEST_COMPRESSION if self._compresses else kept
        needs = f"{'up to' if self._compresses else 'about'} {size(kept + spooled_bytes)}" + (
            f", of which {size(kept)} stay" if spooled_bytes else ""
        )
        if self._free is not None and (least + spooled_bytes) * (1 if is_exact else _DOUBT) > self._free:
            fewer = "name fewer --formats, " if len(self._formats) > 1 else ""
            raise TooLittleRoom(
                f"this needs {needs}, and {os.path.dirname(self._work)} has {size(self._free)} free. "
                f"Make room, {fewer}take a part with --limit, or change --output-dir."
            )
        if not self.is_told:
            say(f"It needs {needs}" + ("" if self._free is None else f"; {size(self._free)} are free"))
        self.is_told = True


class TooLittleRoom(UsageError):
    pass


def is_one_long_stream(part: FileRange, piece_bytes: int) -> bool:
    """Its first piece would be all of it, and tell of the room too late."""
    return part.size > max(2 * piece_bytes, 4 * _LOOKED_AT_BYTES) and part.reader is not read_parquet and not part.copy


def from_its_beginning(part: FileRange, reading: ReadConfig) -> tuple[SpoolStats, int]:
    """What the first megabytes of a large stream give, and how many those were."""
    spooled = SpoolStats()
    with storage.scratch_folder() as scratch, streams.open_raw(part.path) as source:
        read = (scratch / "first").write_bytes(source.read(_LOOKED_AT_BYTES))
        for _ in checked_batches([replace(part, copy=str(scratch / "first"))], reading, spooled):
            if spooled.bytes > 32 * _LOOKED_AT_BYTES:
                break
    return spooled, read
