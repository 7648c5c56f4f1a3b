"""JSON Lines: one object on each line."""

import codecs
import io
import json
from collections.abc import Iterator
from typing import IO, Any

import orjson

from feedbench.actors.contracts.errors import UsageError
from feedbench.actors.prepare.pieces import MAX_SAMPLE_BYTES, TOO_LARGE, BadSample, FieldSpec, File, FileRange, Rows
from feedbench.actors.prepare.sources import json_array, streams

NOT_UTF8 = "not UTF-8 text. Save the file as UTF-8"


def split(file: File, piece_bytes: int) -> list[FileRange]:
    """A line belongs to the range in which it begins."""
    parts = streams.byte_ranges(read, file, piece_bytes)
    is_array = len(parts) > 1 and json_array.is_array(streams.head(file.path))
    return json_array.split(file, piece_bytes) if is_array else parts


def lines_of(part: FileRange, stream: io.BufferedReader) -> Iterator[bytes | BadSample]:
    """`stream` is at the byte before the part's start, if there is one."""
    at, stop = max(part.start - 1, 0), float("inf") if part.stop is None else part.stop
    if part.start:
        at += _finish_line(stream)
    else:
        refuse_wide_text(stream.peek(4))
    while at < stop and (line := stream.readline(MAX_SAMPLE_BYTES + 1)):
        at += len(line)
        part.lines += 1
        if len(line) > MAX_SAMPLE_BYTES:
            yield BadSample(f"the line is {TOO_LARGE}")
            at += 0 if line.endswith(b"\n") else _finish_line(stream)
        else:
            yield line


def read(part: FileRange, wanted: FieldSpec) -> Rows:
    with streams.open_stream(part.location, max(part.start - 1, 0)) as stream:
        if not part.start and json_array.is_array(stream.peek(512)):
            yield from json_array.items(part, stream)
            return
        for line in lines_of(part, stream):
            if isinstance(line, BadSample):
                yield part.lines, line
                continue
            try:
                row = orjson.loads(line)
            except orjson.JSONDecodeError:
                yield from _unusual_line(part, line)
            else:
                yield part.lines, row if type(row) is dict else _not_an_object(row)


def refuse_wide_text(first_bytes: bytes) -> None:
    if first_bytes.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        raise UsageError(f"it is UTF-16, {NOT_UTF8}")


def _finish_line(stream: IO[bytes]) -> int:
    skipped = 0
    while chunk := stream.readline(1 << 20):
        skipped += len(chunk)
        if chunk.endswith(b"\n"):
            break
    return skipped


def _unusual_line(part: FileRange, line: bytes) -> Rows:
    """Strict JSON forbids what real corpora hold: NaN, half an emoji in some other field, a byte order mark."""
    try:
        text = line.decode("utf-8-sig")
    except UnicodeDecodeError as error:
        yield part.lines, BadSample(f"byte {error.start + 1} is {NOT_UTF8}")
        return
    if part.lines == 1 and not part.start and text.strip() in ("[", "{"):
        raise UsageError("it is one JSON document, and no array of objects. Take its rows out, as jq -c '.data[]' does")
    for record in filter(str.strip, text.rstrip("\x1a").split("\r")):
        try:
            row = json.loads(record, strict=False)
        except (ValueError, RecursionError) as error:
            cause = f"{error.msg} at column {error.colno}" if isinstance(error, json.JSONDecodeError) else error
            yield part.lines, BadSample(f"not valid JSON: {cause}")
        else:
            yield part.lines, row if type(row) is dict else _not_an_object(row)


def _not_an_object(row: Any) -> BadSample:
    return BadSample(f"a JSON {'array' if isinstance(row, list) else 'value'}, where each line must hold one object")
