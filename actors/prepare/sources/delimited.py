"""CSV and TSV with a header row."""

import csv
import io
from collections import deque
from collections.abc import Iterator
from itertools import islice

from actors.contracts.errors import UsageError
from actors.prepare.pieces import MAX_SAMPLE_BYTES, BadSample, File, Part, Rows, Wanted, plain
from actors.prepare.sources import streams
from actors.prepare.sources.jsonl import NOT_UTF8, refuse_wide_text

_DELIMITERS = ",\t;|"
_HEADER_WITHIN_LINES = 20


def split(file: File, piece_bytes: int) -> list[Part]:
    """One part: a cell may hold line breaks, so no later byte is known to begin a row."""
    return [Part(read, file.path, file.size)]


class _Lines:
    """Numbers the lines, and takes back those that a stray quote swallowed."""

    def __init__(self, text: io.TextIOWrapper) -> None:
        self._source = iter(lambda: text.readline(MAX_SAMPLE_BYTES + 1), "")
        self._returned: deque[str] = deque()
        self.taken: list[str] = []
        self.number = 0

    def __iter__(self) -> Iterator[str]:
        return self

    def __next__(self) -> str:
        line = self._returned.popleft() if self._returned else next(self._source)
        self.taken.append(line)
        self.number += 1
        return line

    def take_back(self, lines: list[str]) -> None:
        self._returned.extendleft(reversed(lines))
        self.number -= len(lines)


def read(part: Part, wanted: Wanted) -> Rows:
    csv.field_size_limit(MAX_SAMPLE_BYTES)
    with streams.open_stream(part.path) as stream:
        refuse_wide_text(stream.peek(4))
        lines = _Lines(io.TextIOWrapper(stream, "utf-8-sig", "surrogateescape", newline=""))
        top = list(islice(lines, _HEADER_WITHIN_LINES))
        if not "".join(top).strip():
            return
        at, delimiter, header = _find_header(top, wanted, ".tsv" in part.path.lower())
        lines.take_back(top[at + 1 :])
        spaced = len(header) > 1 and all(name == f" {name.strip()}" for name in header[1:])  # typed as "id, text"
        header = [name.lstrip(" ") for name in header] if spaced else header
        records = csv.reader(lines, delimiter=delimiter, strict=True, skipinitialspace=spaced)
        while True:
            lines.taken, number = [], lines.number + 1
            try:
                cells = next(records)
            except StopIteration:
                return
            except csv.Error as error:
                lines.take_back(lines.taken[1:])
                if delimiter != "\t" or len(lines.taken[0]) > MAX_SAMPLE_BYTES:
                    yield number, BadSample(f"a quote is out of place, or the row is too large: {error}")
                    continue
                cells = lines.taken[0].rstrip("\r\n").split("\t")  # most TSV has no quoting: a quote is just text
            if any(cell.strip() for cell in cells) and cells != header:  # joined files repeat their header
                yield number, _row(header, cells, delimiter)


def _find_header(top: list[str], wanted: Wanted, tabs_first: bool) -> tuple[int, str, list[str]]:
    """The first line that names the column we need. Titles may stand above it."""
    needed = [plain(name) for name in next(iter(wanted.names.values()))]
    for at, line in enumerate(top):
        for delimiter in "\t" * tabs_first + _DELIMITERS:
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
