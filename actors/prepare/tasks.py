"""What Ray runs for prepare. A finished task leaves its result behind, so a rerun skips its work."""

from collections.abc import Callable
from typing import Any, TypeVar

from pydantic import TypeAdapter

from actors.contracts import storage
from actors.prepare.pieces import Piece
from actors.prepare.shards import Shard, Writing, write_shard
from actors.prepare.spool import Reading, Spooled, spool_piece

T = TypeVar("T")
_SPOOLED = TypeAdapter(Spooled)
_WRITTEN = TypeAdapter(dict[Any, Any])


def spool_path(work: str, index: int) -> str:
    return f"{work}/spool/{index}.arrow"


def read_piece(work: str, index: int, piece: Piece, reading: Reading, most_units: int | None) -> Spooled:
    return _once(
        f"{work}/done/piece-{index}.json",
        _SPOOLED,
        lambda: spool_piece(piece, reading, spool_path(work, index), most_units),
        # A failure may be the network's, so it is never remembered.
        lambda spooled: not any(bad.whole_file or not reading.skip_bad for bad in spooled.bad),
    )


def make_shard(work: str, shard: Shard, writing: Writing) -> dict[Any, Any]:
    marker = f"{work}/done/shard-{shard.index}.json"
    return _once(marker, _WRITTEN, lambda: write_shard(shard, writing), lambda written: True)


def _once(marker: str, adapter: TypeAdapter[T], work: Callable[[], T], is_final: Callable[[T], bool]) -> T:
    if storage.exists(marker):
        return adapter.validate_json(storage.read(marker))
    result = work()
    if is_final(result):
        storage.write(marker, adapter.dump_json(result))
    return result
