"""The first pass: each piece is read once, checked, and spooled as Arrow, so that shards can be cut exactly.

A spool counts in units: samples, or for the tokens modality single tokens, which are cut into samples later.
"""

import os
import re
import time
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from functools import lru_cache
from itertools import chain, islice
from typing import Any

import numpy as np
import pyarrow as pa

from feedbench.actors.contracts import storage
from feedbench.actors.contracts.errors import UsageError
from feedbench.actors.contracts.manifest import TokenizerInfo
from feedbench.actors.contracts.secrets import redact
from feedbench.actors.modalities.chat import Chat
from feedbench.actors.prepare.arrays import from_bytes, from_numbers
from feedbench.actors.prepare.pieces import TOO_LARGE, BadSample, FieldSpec, FileRange, NoImage, Place, ReadTask
from feedbench.actors.prepare.rows import Fields
from feedbench.actors.prepare.sources import json_array
from feedbench.actors.prepare.sources.streams import cause_of
from feedbench.actors.prepare.sources.tables import read_arrow, read_parquet

_LONG_DOCUMENT_CHARS = 1 << 20
_MOST_OTHER_FILES, _LOOKED_AHEAD = 10_000, 100
_BETWEEN_WORDS = re.compile(r"(?<=\S) (?=\w)")


@dataclass(frozen=True)
class ReadConfig:
    """How pieces are read."""

    wanted: FieldSpec
    skip_bad: bool
    tokenizer: TokenizerInfo | None
    tokenizer_json: bytes | None
    chat: Chat | None = None
    batch_bytes: int = 1 << 30  # the most of a spool's batch
    strays: frozenset[str] = frozenset()  # the labels of pictures that lie in no class's folder
    threads: bool = False  # whether there are too few pieces to keep the cores busy otherwise


@dataclass
class Bad:
    part: int
    place: Place
    cause: str
    units_before: int
    whole_file: bool = False  # reading failed, so skipping would lose sound samples, or an unknown number
    no_image: bool = False
    has_sound_neighbours: bool = True  # or else skipping would seem to leave nothing

    def at(self, part: FileRange, lines_before: int) -> str | None:
        if not isinstance(self.place, int):
            return self.place
        unit = "row" if part.reader in (read_parquet, read_arrow) or part.extra is not None else "line"
        unit = "item" if part.reader is json_array.read else unit
        return f"{unit} {lines_before + self.place}"

    def message(self, part: FileRange, lines_before: int) -> str:
        place = redact(part.path), self.at(part, lines_before)
        return f"{', '.join(filter(None, place))}: {self.cause.rstrip('.')}."

    def error(self, part: FileRange, lines_before: int = 0) -> UsageError:
        message = self.message(part, lines_before)
        if self.whole_file:
            names_its_file = self.cause.startswith("cannot read ")
            return UsageError(f"{self.cause.rstrip('.')}." if names_its_file else f"cannot read {message}")
        if not self.has_sound_neighbours:
            return UsageError(message)
        return UsageError(f"{message}\nMend it, or pass --on-bad-sample skip to list such samples and go on.")


@dataclass
class SpoolStats:
    batch_units: list[int] = field(default_factory=list)
    bytes: int = 0
    seconds: float = 0
    lines: list[int] = field(default_factory=list)  # of each part
    began: int | None = None  # of the first part
    ended: int | None = None  # of the last
    bad: list[Bad] = field(default_factory=list)
    first_use: dict[str, int] = field(default_factory=dict)  # of each label, in units
    label_counts: dict[str, int] = field(default_factory=dict)
    named_labels: bool = False
    label_fields: set[str] = field(default_factory=set)
    chat_fields: set[str] = field(default_factory=set)

    @property
    def units(self) -> int:
        return sum(self.batch_units)

    def note_label(self, label: int | str, unit: int, times: int = 1) -> None:
        self.first_use.setdefault(key := str(label), unit)
        self.label_counts[key] = self.label_counts.get(key, 0) + times
        self.named_labels |= isinstance(label, str)


class _Samples:
    """Collects checked samples into record batches."""

    batch_bytes = 4 << 20

    def __init__(self, reading: ReadConfig, spooled: SpoolStats) -> None:
        self.fields = Fields(reading.wanted, reading.chat)
        self._spooled, self._strays = spooled, reading.strays
        self._names = list(reading.wanted.names)
        self._rows: list[Any] = []
        self.held_bytes = 0
        self.units = 0
        self.schema = pa.schema(
            {name: pa.string() if name in ("text", "label") else pa.binary() for name in self._names}
        )
        self._readers = [getattr(self.fields, name) for name in self._names if name != "label"]

    def add(self, row: Mapping[str, Any], source: str) -> None:
        sample = [read(row, source) for read in self._readers]
        if len(sample) < len(self._names):
            if (label := self.fields.label(row)) in self._strays:
                return
            self._spooled.note_label(label, self.units)
            sample.append(str(label).encode())
        self._rows.append(sample)
        self.held_bytes += sum(map(len, sample)) + 64
        self.units += 1

    def take(self) -> pa.RecordBatch:
        columns = list(zip(*self._rows, strict=True)) or [()] * len(self._names)
        arrays = list(map(from_bytes, columns, self.schema.types))
        self._rows, self.held_bytes = [], 0
        return pa.record_batch(arrays, self.schema)


class _Tokens:
    """Collects documents, and gives them as one run of tokens with an end-of-text token after each."""

    batch_bytes = 1 << 19

    def __init__(self, reading: ReadConfig) -> None:
        assert reading.tokenizer and reading.tokenizer_json
        os.environ["TOKENIZERS_PARALLELISM"] = str(reading.threads).lower()
        self._info = reading.tokenizer
        self._tokenizer, self._byte_pairs = _load(reading.tokenizer_json)
        self.fields = Fields(reading.wanted, reading.chat)
        self._documents: list[str | np.ndarray] = []
        self._type = np.dtype(self._info.token_type)
        self.held_bytes = 0
        self.units = 0  # known only for what has been taken
        self.schema = pa.schema({"tokens": pa.from_numpy_dtype(self._type)})

    def add(self, row: Mapping[str, Any], source: str) -> None:
        tokens = self.fields.tokens(row, self._info.vocab_size)
        document = self.fields.text(row).decode() if tokens is None else tokens
        self._documents.append(document)
        self.held_bytes += len(document) + 16

    def take(self) -> pa.RecordBatch:
        short = [doc for doc in self._documents if isinstance(doc, str) and len(doc) <= _LONG_DOCUMENT_CHARS]
        encoded = iter(self._encode(short))
        runs: list[Any] = [np.empty(0, self._type)]
        end = np.array([self._info.end_of_text], self._type)
        for document in self._documents:
            if not isinstance(document, str):
                runs.append(document.astype(self._type))
            elif len(document) <= _LONG_DOCUMENT_CHARS:
                runs += next(encoded), end
            else:  # the tokenizer holds some hundred bytes for each token
                runs += chain.from_iterable(self._encode([stretch]) for stretch in _stretches(document))
                runs.append(end)
        self._documents, self.held_bytes = [], 0
        tokens = np.concatenate(runs)
        self.units += len(tokens)
        return pa.record_batch([from_numbers(tokens)], self.schema)

    def _encode(self, texts: list[str]) -> list[np.ndarray]:
        found = list(map(self._byte_pairs.whole, texts))
        left = [text for text, tokens in zip(texts, found, strict=True) if tokens is None]
        encodings = iter(self._tokenizer.encode_batch_fast(left, add_special_tokens=False))
        return [np.array(next(encodings).ids if tokens is None else tokens, self._type) for tokens in found]


@lru_cache(1)  # a worker reads many pieces
def _load(tokenizer_json: bytes) -> tuple[Any, Any]:
    from tokenizers import Tokenizer

    from feedbench.actors.modalities.byte_pairs import BytePairs

    return (tokenizer := Tokenizer.from_buffer(tokenizer_json)), BytePairs(tokenizer)


def _stretches(document: str) -> Iterator[str]:
    """A long document in stretches that end between words, where tokenizers split anyway."""
    start = 0
    while start < len(document):
        earliest, latest = start + _LONG_DOCUMENT_CHARS, start + 2 * _LONG_DOCUMENT_CHARS
        gap = _BETWEEN_WORDS.search(document, earliest, latest)
        stop = gap.start() if gap else latest
        yield document[start:stop]
        start = stop


def _rows(piece: ReadTask, wanted: FieldSpec) -> Iterator[tuple[int, Place, Mapping[str, Any] | Exception]]:
    for index, part in enumerate(piece):
        part.lines = 0
        try:
            for place, row in part.reader(part, wanted):
                yield index, place, row
        except Exception as error:  # whatever a parser, a decompressor or a server raises about this file
            yield index, None, UsageError(cause_of(error))
            return


def _collector(reading: ReadConfig, spooled: SpoolStats) -> _Samples | _Tokens:
    return _Tokens(reading) if reading.wanted.kind.is_packed else _Samples(reading, spooled)


def _has_a_sound_one(rows: Iterator[tuple[int, Place, Any]], piece: ReadTask, reading: ReadConfig) -> bool:
    collector = _collector(reading, SpoolStats())
    for index, _, row in islice(rows, _LOOKED_AHEAD):
        if not isinstance(row, Exception):
            with suppress(BadSample, UsageError):
                collector.add(row, piece[index].path)
                return True
    return False


def checked_batches(
    piece: ReadTask, reading: ReadConfig, spooled: SpoolStats, most_units: int | None = None
) -> Iterator[pa.RecordBatch]:
    """A piece's samples, until a bad one stops it or there are enough. All else that is found goes into `spooled`."""
    collector = _collector(reading, spooled)
    batch_bytes = min(collector.batch_bytes, reading.batch_bytes)

    def flush() -> Iterator[pa.RecordBatch]:
        if batch := collector.take():
            spooled.batch_units.append(len(batch))
            spooled.bytes += batch.get_total_buffer_size()
            yield batch

    rows = _rows(piece, reading.wanted)
    for index, place, row in rows:
        try:
            if isinstance(row, Exception):
                raise row
            collector.add(row, piece[index].path)
        except (BadSample, UsageError) as error:
            whole_file = isinstance(error, UsageError)
            if most_units:  # whether it lies within the limit hangs on an exact count
                yield from flush()
            spooled.bad.append(bad := Bad(index, _storable(place), _storable(str(error)), collector.units, whole_file))
            bad.no_image = isinstance(error, NoImage) and len(spooled.bad) <= _MOST_OTHER_FILES
            if whole_file or not (reading.skip_bad or bad.no_image):
                is_the_first = not (collector.units or collector.held_bytes or piece[index].start)
                if is_the_first and not whole_file and TOO_LARGE not in bad.cause:  # which may have no end
                    bad.has_sound_neighbours = _has_a_sound_one(rows, piece, reading)
                break
        if collector.held_bytes >= batch_bytes:
            yield from flush()
        if most_units and collector.units >= most_units:
            break
    yield from flush()
    spooled.label_fields, spooled.chat_fields = collector.fields.label_fields, collector.fields.chat_fields
    spooled.lines, spooled.began, spooled.ended = [part.lines for part in piece], piece[0].began, piece[-1].ended


def spool_piece(piece: ReadTask, reading: ReadConfig, location: str, most_units: int | None) -> SpoolStats:
    """Read a piece into the Arrow file at `location`."""
    spooled, began = SpoolStats(), time.perf_counter()
    folder, _, name = location.rpartition("/")
    batches = checked_batches(piece, reading, spooled, most_units)
    if first := next(batches, None):
        with storage.writable(folder) as local, pa.ipc.new_file(str(local / name), first.schema) as writer:
            for batch in chain([first], batches):
                writer.write_batch(batch)
    spooled.seconds = time.perf_counter() - began
    return spooled


def _storable(text: Any) -> Any:
    """A file's name may hold bytes that are no text."""
    return text.encode(errors="backslashreplace").decode() if isinstance(text, str) else text
