"""CSV and TSV with a header row."""

import codecs
import csv
import io
import re
from collections import deque
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from functools import partial
from itertools import islice

from feedbench.actors.contracts.errors import UsageError
from feedbench.actors.prepare.pieces import (
    MAX_SAMPLE_BYTES,
    TOO_LARGE,
    BadSample,
    FieldSpec,
    File,
    FileRange,
    Rows,
    plain,
)
from feedbench.actors.prepare.sources import streams
from feedbench.actors.prepare.sources.jsonl import NOT_UTF8, refuse_wide_text

_DELIMITERS = ",\t;|"
_HEADER_WITHIN_LINES = 20
_GUESS_WITHIN_BYTES = 256 << 10


def split(file: File, piece_bytes: int) -> list[FileRange]:
    return streams.byte_ranges(read, file, piece_bytes)


class _Lines:
    """Counts the lines and their bytes, and takes back those that a stray quote swallowed."""

    def __init__(self, stream: io.BufferedReader, at: int) -> None:
        if not at:
            refuse_wide_text(stream.peek(4))
            at = len(stream.read(3)) if stream.peek(3).startswith(codecs.BOM_UTF8) else 0
        text = io.TextIOWrapper(stream, "utf-8", "surrogateescape", newline="")
        self._source = iter(lambda: text.readline(MAX_SAMPLE_BYTES + 1), "")
        self._returned: deque[str] = deque()
        self.taken: list[str] = []
        self.number, self.at = 0, at

    def __iter__(self) -> Iterator[str]:
        return self

    def __next__(self) -> str:
        line = self._returned.popleft() if self._returned else next(self._source)
        self.taken.append(line)
        self.number += 1
        self.at += _size(line)
        if len(line) > MAX_SAMPLE_BYTES:
            raise csv.Error(f"a line is {TOO_LARGE}")
        return line

    def take(self, count: int) -> list[str]:
        """So many lines, or those before one that is too large."""
        self.taken = []
        with suppress(csv.Error):
            return list(islice(self, count))
        *before, large = self.taken
        if not "".join(before).strip():
            raise UsageError(f"line {self.number} is {TOO_LARGE}")
        self.take_back([large])
        return before

    def skip_rest(self, line: str) -> None:
        """Of a line that was too large to be read whole."""
        while line and not line.endswith(("\n", "\r")):
            line = next(self._source, "")
            self.at += _size(line)

    def take_back(self, lines: list[str]) -> None:
        self._returned.extendleft(reversed(lines))
        self.number -= len(lines)
        self.at -= sum(map(_size, lines))


def _size(line: str) -> int:
    return len(line) if line.isascii() else len(line.encode(errors="surrogateescape"))


def _row_start(location: str, delimiter: str, offset: int) -> int:
    """A cell may hold line breaks, so the break to trust is the one that ends a row in which a quote has closed."""
    with streams.open_stream(location, offset) as stream:
        window = stream.read(_GUESS_WITHIN_BYTES)
    between = re.escape(delimiter).encode()
    closing = rb'[^"\r\n%b](?:"")*+"' % between
    other_cells = rb'(?:%b(?:"(?:[^"]++|"")*+"|[^\r\n%b]*+))*+' % (between, between)
    end = re.search(closing + other_cells + rb"\r?\n", window) or re.search(rb"\n|\r(?!\n)", window)
    return offset + (end.end() if end else len(window))


def read(part: FileRange, wanted: FieldSpec) -> Rows:
    csv.field_size_limit(MAX_SAMPLE_BYTES)
    with ExitStack() as stack:
        lines = _Lines(stack.enter_context(streams.open_stream(part.location)), 0)
        top = lines.take(_HEADER_WITHIN_LINES)
        while top and not "".join(top).strip():
            top = lines.take(_HEADER_WITHIN_LINES)
        if not top:
            return
        at, delimiter, header = _find_header(top, wanted, ".tsv" in part.path.lower())
        lines.take_back(top[at + 1 :])
        start, stop = part.guessed(partial(_row_start, part.location, delimiter))
        if start:
            lines = _Lines(stack.enter_context(streams.open_stream(part.location, start)), start)
        spaced = len(header) > 1 and all(name == f" {name.strip()}" for name in header[1:])  # typed as "id, text"
        header = [name.lstrip(" ") for name in header] if spaced else header
        records = csv.reader(lines, delimiter=delimiter, strict=True, skipinitialspace=spaced)
        while lines.at < stop:
            lines.taken, number = [], lines.number + 1
            try:
                cells = next(records)
            except StopIteration:
                break
            except csv.Error as error:
                lines.take_back(lines.taken[1:])
                if len(lines.taken[0]) > MAX_SAMPLE_BYTES:
                    yield number, BadSample(f"the line is {TOO_LARGE}")
                    lines.skip_rest(lines.taken[0])
                    continue
                if delimiter != "\t":
                    yield number, BadSample(f"a quote is out of place, or the row is too large: {error}")
                    continue
                cells = lines.taken[0].rstrip("\r\n").split("\t")  # most TSV has no quoting: a quote is just text
            if any(cell.strip() for cell in cells) and not _is_header(cells, header):
                yield number, _row(header, cells, delimiter)
        part.lines, part.ended = lines.number, lines.at


def _is_header(cells: list[str], header: list[str]) -> bool:
    """Joined files repeat their header, each with its byte order mark."""
    return cells[1:] == header[1:] and cells[0].removeprefix("\ufeff") in (header[0], f'"{header[0]}"')


def _find_header(top: list[str], wanted: FieldSpec, tabs_first: bool) -> tuple[int, str, list[str]]:
    """The first line that names the column we need. Titles may stand above it."""
    needed = [plain(name) for name in next(iter(wanted.names.values()))]
    for at, line in enumerate(top):
        for delimiter in ("\t" if tabs_first else "") + _DELIMITERS:
            cells = next(csv.reader([line], delimiter=delimiter), [])
            names = [plain(cell) for cell in cells]
            if found := next((name for name in needed if name in names), None):
                if names.count(found) > 1:
                    raise UsageError(f"its header has two columns named {found!r}. Rename one")
                return at, delimiter, cells
    first = next(line for line in top if line.strip()).strip()
    raise UsageError(
        f"no header names a column {needed[0]!r}. The first row is {first[:200]!r}. "
        "Add a header row, or name the text column with --text-field"
    )


def _row(header: list[str], cells: list[str], delimiter: str) -> dict[str, str] | BadSample:
    if any(cells[len(header) :]) or any(header[len(cells) :]):
        return BadSample(
            f"{len(cells)} cells, where the header has {len(header)}. "
            f"Put cells that hold {delimiter!r} or a line break in quotes"
        )
    try:
        "".join(cells).encode()
    except UnicodeEncodeError:
        return BadSample(NOT_UTF8)
    return dict(zip(header, cells, strict=False))
