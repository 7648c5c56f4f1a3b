"""The unit of reading: a part of the input that one task turns into samples."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

from actors.contracts.names import Modality

MAX_SAMPLE_BYTES = 128 << 20
TOO_LARGE = f"larger than the limit of {MAX_SAMPLE_BYTES >> 20} MiB for one sample"


class BadSample(Exception):
    """One sample cannot be used. The message is the cause; whoever catches it knows the place."""


# Where in its file a row stands: a line, a row's or a member's name, or nothing for a whole file.
Place = int | str | None
Rows = Iterator[tuple[Place, Mapping[str, Any] | BadSample]]


class File(NamedTuple):
    path: str
    size: int
    stamp: str  # changes when the content does


@dataclass(frozen=True)
class Wanted:
    """What a reader needs to know to skip fields that no sample will use."""

    modality: Modality
    text_field: str = "text"

    @property
    def names(self) -> dict[str, tuple[str, ...]]:
        """For each field of a sample, the names that sources give it, best first."""
        text = ("text", "txt", "caption") if self.text_field == "text" else (self.text_field,)
        image = ("image", "jpg", "jpeg", "png", "webp", "img", "gif", "bmp", "tif", "tiff", "file_name", "filepath")
        match self.modality:
            case "text":
                return {"text": text}
            case "tokens":
                return {"text": text, "tokens": ("tokens", "input_ids", "npy")}
            case "images":
                return {"image": image, "label": ("label", "cls", "class", "labels")}
            case "image+text":
                return {"image": image, "text": text}

    def columns(self, present: list[str]) -> list[str]:
        """The columns worth reading. Where none fits, all of them, so that the error can name them."""
        known = {plain(name) for names in self.names.values() for name in names}
        required = self.names["text"] if self.modality == "image+text" else known
        if not any(plain(name) in map(plain, required) for name in present):
            return present
        return [name for name in present if plain(name) in known]


def plain(name: str) -> str:
    """A field's name without the capitals and spaces that people type."""
    return name.strip().lower()


class Reader(Protocol):
    def __call__(self, part: "Part", wanted: Wanted) -> Rows: ...


@dataclass
class Part:
    """A file, or a range of one, with the function that reads it."""

    reader: Reader
    path: str
    size: int
    start: int = 0  # in the reader's own unit: bytes, row groups
    stop: int | None = None
    extra: Any = None
    lines: int = field(default=0, compare=False)  # how many it turned out to hold, to number those of the next part


Piece = list[Part]


def gather(parts: list[Part], piece_bytes: int) -> list[Piece]:
    """Group neighbouring small parts, so that thousands of files don't make thousands of tasks."""
    most_parts = 1000
    pieces: list[Piece] = []
    filled = piece_bytes
    for part in parts:
        if filled + part.size > piece_bytes or not pieces or len(pieces[-1]) == most_parts:
            pieces.append([])
            filled = 0
        pieces[-1].append(part)
        filled += part.size
    return pieces
