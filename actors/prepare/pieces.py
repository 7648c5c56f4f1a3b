"""The unit of reading: a part of the input that one task turns into samples."""

import math
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any, NamedTuple, Protocol

from feedbench.actors.contracts.modality import FIELDS, MODALITIES, Modality, ModalityName
from feedbench.actors.modalities.values import is_like_a_label

MAX_SAMPLE_BYTES = 128 << 20
TOO_LARGE = f"larger than the limit of {MAX_SAMPLE_BYTES >> 20} MiB for one sample"
NO_LABEL, LABEL_BY_FOLDER = "none", re.compile(r"folder(?::([1-9]\d?))?")  # as --label-field
FOLDER = "\0"  # a row's key for the folder that it lies in, and the first letter of a label that is such a folder


class BadSample(Exception):
    """One sample cannot be used. The message is the cause; whoever catches it knows the place."""


class NoImage(BadSample):
    """In an archive of class folders, this is a file of another kind, and no sample."""


# Where in its file a row stands: a line, a row's or a member's name, or nothing for a whole file.
Place = int | str | None
Rows = Iterator[tuple[Place, Mapping[str, Any] | BadSample]]


class File(NamedTuple):
    path: str
    size: int
    stamp: str  # changes when the content does


@dataclass(frozen=True)
class FieldSpec:
    """What a reader needs to know to skip fields that no sample will use."""

    modality: ModalityName
    text_field: str = "text"
    label_field: str | None = None
    image_field: str | None = None
    reads_all: bool = False

    @property
    def kind(self) -> Modality:
        return MODALITIES[self.modality]

    @property
    def names(self) -> dict[str, tuple[str, ...]]:
        """For each field of a sample, the names that sources give it, best first."""
        names = {field: FIELDS[field].aliases for field in self.kind.source_fields}
        given = {"text": self.text_field != "text" and self.text_field, "image": self.image_field}
        given["label"] = not self.ignores_label_fields and self.label_field
        return {field: (name,) if isinstance(name := given.get(field), str) else each for field, each in names.items()}

    @property
    def ignores_label_fields(self) -> bool:
        return bool(LABEL_BY_FOLDER.fullmatch(self.label_field or "")) or self.label_field == NO_LABEL

    def columns(self, present: list[str]) -> list[str]:
        """The columns worth reading. Where none fits, all of them, so that the error can name them."""
        found = {
            field: [name for name in present if plain(name) in _tops(names)] for field, names in self.names.items()
        }
        required = [
            field for field in found if field != "label" or (self.label_field and not self.ignores_label_fields)
        ]
        if self.reads_all or not (any if self.kind.is_packed else all)(found[field] for field in required):
            return present
        known = {name for names in found.values() for name in names} | (
            {"tools", "system", "attention_mask"} if "text" in found else set()
        )
        return [name for name in present if name in known or ("label" in found and is_like_a_label(name))]


def _tops(names: tuple[str, ...]) -> set[str]:
    return {plain(top) for name in names for top in (name, name.partition(".")[0])}


def plain(name: str) -> str:
    """A field's name without the capitals and spaces that people type: "File Name" is file_name."""
    return name.strip().lower().replace(" ", "_")


class Reader(Protocol):
    def __call__(self, part: "FileRange", wanted: FieldSpec) -> Rows: ...


@dataclass
class FileRange:
    """A file, or a range of one, with the function that reads it."""

    reader: Reader
    path: str
    size: int
    start: int = 0  # in the reader's own unit: bytes, row groups
    stop: int | None = None
    extra: Any = None
    copy: str | None = None  # where the content lies unpacked, if it is read from there
    continues: bool = False  # whether its lines are numbered on from those of the part before
    exact: bool = False  # whether a sample is known to begin at `start`
    # What reading it showed: how many lines it holds, and for `guessed` parts the bytes that were really read.
    lines: int = field(default=0, compare=False)
    began: int | None = field(default=None, compare=False)
    ended: int | None = field(default=None, compare=False)

    @property
    def location(self) -> str:
        return self.copy or self.path

    def guessed(self, guess: Callable[[int], int]) -> tuple[int, float]:
        """Where to begin and stop, in a format whose samples cannot be told for certain from the middle of a file.

        `guess` gives a byte, from an offset on, at which a sample seems to begin. The reader sets `ended` to where the
        next one truly does. If the next part began elsewhere, the driver has it read again from there.
        """
        self.began = self.start if self.exact or not self.start else guess(self.start)
        return self.began, math.inf if self.stop is None else guess(self.stop)


def parts_between(reader: Reader, path: str, starts: Sequence[int], sizes: Sequence[int]) -> list[FileRange]:
    return [
        FileRange(reader, path, size, start, stop, continues=number > 0)
        for number, (start, stop, size) in enumerate(zip(starts, [*starts[1:], None], sizes, strict=True))
    ]


def runs(sizes: Sequence[int], piece_bytes: int) -> tuple[list[int], list[int]]:
    """Joins neighbours into runs of up to `piece_bytes`. Gives each run's first index, and its size."""
    firsts, totals = [0], [0]
    for index, size in enumerate(sizes):
        if totals[-1] and totals[-1] + size > piece_bytes:
            firsts.append(index)
            totals.append(0)
        totals[-1] += size
    return firsts, totals


ReadTask = list[FileRange]


def gather(parts: list[FileRange], piece_bytes: int) -> list[ReadTask]:
    """Group neighbouring small parts, so that thousands of files don't make thousands of tasks."""
    least = piece_bytes // 1000  # opening a file costs something, however small it is
    firsts, _ = runs([max(part.size, least, 1) for part in parts], piece_bytes)
    return [parts[first:stop] for first, stop in pairwise([*firsts, len(parts)]) if first < stop]
