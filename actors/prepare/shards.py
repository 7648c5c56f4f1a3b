"""The second pass: each shard is written in every format at once."""

import shutil
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cache
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from feedbench.actors.contracts import storage
from feedbench.actors.contracts.checksums import FileSum, sum_file
from feedbench.actors.contracts.layout import Layout
from feedbench.actors.contracts.names import Format
from feedbench.actors.prepare.arrays import from_numbers, to_numbers
from feedbench.actors.prepare.formats import WRITERS
from feedbench.actors.prepare.recode import Changes, Recoder

SHUFFLED_BYTES = 64 << 20  # of a shard at a time
_BATCH_BYTES = 4 << 20
_CUTS_ON_A_MAP = 8


class SpoolSlice(NamedTuple):
    """Some units of one record batch of one spool."""

    spool: str
    batch: int
    start: int
    stop: int


@dataclass(frozen=True)
class Shard:
    index: int
    first_id: int
    samples: int
    cuts: list[SpoolSlice]


@dataclass(frozen=True)
class Writing:
    """How shards are written."""

    folder: str
    formats: list[Format]
    seq_len: int | None
    numbers: dict[str, int]  # by the label in the spool, where that is not the number itself
    shards: int
    seed: int | None = None  # to shuffle a shard's samples with
    layout: Layout = field(default_factory=Layout)


@dataclass(frozen=True)
class Written:
    indexes: dict[Format, Any]  # what each format's index needs to know of the shard
    files: dict[str, FileSum]  # by path below the data set's folder
    label_counts: dict[int, int]
    changes: Changes
    seconds: float
    format_seconds: dict[Format, float]  # the parts of that


def write_shard(shard: Shard, batches: Iterator[pa.RecordBatch], writing: Writing) -> Written:
    began, compresses = time.perf_counter(), writing.layout.compression != "none"
    recoder = Recoder(writing.layout, shard.index, writing.shards)
    samples = _samples(shard, batches, writing)
    if writing.layout.recodes:
        samples = (part for batch in samples for part in recoder.batches(batch))
    with storage.writable(writing.folder) as folder:
        for name in writing.formats:
            (folder / name).mkdir(exist_ok=True)
        writers = {
            name: WRITERS[name](folder / name, shard.index, shard.samples, writing.shards, compresses)
            for name in writing.formats
        }
        labels, seconds = Counter[int](), dict.fromkeys(writers, 0.0)

        @contextmanager
        def timed(name: Format) -> Iterator[None]:
            start = time.perf_counter()
            yield
            seconds[name] += time.perf_counter() - start

        for batch in samples:
            labels.update(to_numbers(batch["label"]).tolist() if "label" in batch.schema.names else ())
            for name, writer in writers.items():
                with timed(name):
                    writer.write(batch)
        indexes, files = dict[Format, Any](), dict[str, FileSum]()
        for name, writer in writers.items():
            with timed(name):
                indexes[name] = writer.close()
                # Read back from the page cache: hashing while writing would take a call for each field of each sample.
                files |= {str(path.relative_to(folder)): sum_file(str(path)) for path in writer.files}
    return Written(indexes, files, labels, recoder.changes, time.perf_counter() - began, seconds)


def join_files(folder: str, parts: list[str], name: str) -> FileSum:
    """On a local disk. Each part goes once it is copied, so this needs room for one more of them."""
    with storage.naming(folder), open(f"{folder}/{name}", "wb") as whole:
        for part in parts:
            with open(f"{folder}/{part}", "rb") as file:
                shutil.copyfileobj(file, whole, _BATCH_BYTES)
            storage.remove_files(folder, [part])
    return sum_file(f"{folder}/{name}")


def spooled_batches(cuts: list[SpoolSlice]) -> Iterator[pa.RecordBatch]:
    @cache
    def spool(location: str) -> Any:
        if storage.is_remote(location):
            return pa.ipc.open_file(storage.filesystem(location).open(location, cache_type="none"))
        return pa.ipc.open_file(pa.memory_map(location))

    for number, cut in enumerate(cuts):
        if number % _CUTS_ON_A_MAP == 0:  # a map's pages count as our memory, and come 2 MB at a time
            spool.cache_clear()
        batch = spool(cut.spool).get_batch(cut.batch).slice(cut.start, cut.stop - cut.start)
        yield batch if batch.nbytes > _BATCH_BYTES // 4 else pa.concat_batches([batch])  # a copy lets the map go


def _packed(runs: Iterator[pa.RecordBatch], seq_len: int) -> Iterator[pa.RecordBatch]:
    """Rows of `seq_len` tokens, some megabytes at a time."""
    held: list[np.ndarray] = []
    count = 0
    for run in runs:
        held.append(to_numbers(run.column(0)))
        count += len(run)
        if count >= max(seq_len, 2 << 20):
            tokens = np.concatenate(held)
            count %= seq_len
            held = [tokens[len(tokens) - count :]]
            yield _rows_of(tokens[: len(tokens) - count], seq_len)
    if count:
        yield _rows_of(np.concatenate(held), seq_len)


def _rows_of(tokens: np.ndarray, seq_len: int) -> pa.RecordBatch:
    return pa.record_batch({"tokens": pa.FixedSizeListArray.from_arrays(from_numbers(tokens), seq_len)})


def _shuffled(batches: Iterator[pa.RecordBatch], rng: np.random.Generator) -> Iterator[pa.RecordBatch]:
    while True:
        held, size = [], 0
        while size < SHUFFLED_BYTES and (batch := next(batches, None)):
            held.append(batch)
            size += batch.nbytes
        if not held:
            return
        whole = pa.concat_batches(held)
        del held
        order, rows = rng.permutation(len(whole)), max(len(whole) * _BATCH_BYTES // max(size, 1), 1)
        for start in range(0, len(whole), rows):
            yield whole.take(from_numbers(order[start : start + rows]))


def _samples(shard: Shard, batches: Iterator[pa.RecordBatch], writing: Writing) -> Iterator[pa.RecordBatch]:
    """The shard's samples with their ids, in the types that every format stores."""
    numbers, next_id = writing.numbers, shard.first_id
    batches = _packed(batches, writing.seq_len) if writing.seq_len else batches
    if writing.seed is not None:
        batches = _shuffled(batches, np.random.default_rng([writing.seed, shard.index]))
    for batch in batches:
        columns = {"id": from_numbers(np.arange(next_id, next_id + len(batch)))}
        for name, column in zip(batch.schema.names, batch.columns, strict=True):
            if name == "label":
                labels = [numbers[x] if numbers else int(x) for x in column.to_pylist()]
                columns[name] = from_numbers(np.array(labels, np.int64))
            else:
                columns[name] = column
        next_id += len(batch)
        yield pa.record_batch(columns)
