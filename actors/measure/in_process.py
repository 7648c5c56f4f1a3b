"""Auditing a finished loader in the process that has it."""

from typing import Any

from feedbench.actors.compat import cpython
from feedbench.actors.contracts.declaration import declaration_of
from feedbench.actors.contracts.record import RankRecord
from feedbench.actors.measure.afterwards import afterwards, file_offsets
from feedbench.actors.measure.loop import Loop
from feedbench.actors.probe.probe import Probe
from feedbench.actors.probe.shard_count import count_shards


def record_here(
    loader: Any, samples: int | None, epochs: int = 2, id_key: str = "id", max_batches: int | None = None
) -> RankRecord:
    loop, offsets = Loop(probe := Probe(id_key, "thorough"), samples), file_offsets()
    try:
        with cpython.forking():
            noted = [loop.epoch(loader, number, max_batches) for number in range(epochs)]
            further = afterwards(loader, loop, noted, offsets)
    finally:
        if probe.watch.note_taker:
            probe.watch.note_taker.close()
    return RankRecord(
        rank=0,
        node=0,
        declaration=declaration_of(loader),
        shards=count_shards(probe.watch.dataset, rank=0, ranks=1),
        setup=probe.setup,
        id_key=id_key,
        epochs=noted,
        **further,
    )
