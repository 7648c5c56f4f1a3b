"""Text files: a sample on each line, or in a folder one in each file."""

import codecs

from feedbench.actors.contracts.errors import UsageError
from feedbench.actors.prepare.pieces import MAX_SAMPLE_BYTES, TOO_LARGE, BadSample, FieldSpec, File, FileRange, Rows
from feedbench.actors.prepare.sources import streams
from feedbench.actors.prepare.sources.jsonl import NOT_UTF8, lines_of, refuse_wide_text


def split_lines(file: File, piece_bytes: int) -> list[FileRange]:
    return streams.byte_ranges(read_lines, file, piece_bytes)


def split_whole(file: File, piece_bytes: int) -> list[FileRange]:
    return [FileRange(read_whole, file.path, file.size)]


def _row(content: bytes, wanted: FieldSpec) -> dict[str, str] | BadSample:
    try:
        return {wanted.text_field: content.removeprefix(codecs.BOM_UTF8).decode()}
    except UnicodeDecodeError as error:
        return BadSample(f"byte {error.start + 1} is {NOT_UTF8}")


def read_lines(part: FileRange, wanted: FieldSpec) -> Rows:
    """Only a newline or a carriage return ends a line. A blank one is no sample."""
    with streams.open_stream(part.location, max(part.start - 1, 0)) as stream:
        for line in lines_of(part, stream):
            if isinstance(line, BadSample):
                yield part.lines, line
                continue
            for text in line.rstrip(b"\r\n\x1a").split(b"\r"):
                if text.removeprefix(codecs.BOM_UTF8).strip():
                    yield part.lines, _row(text, wanted)


def read_whole(part: FileRange, wanted: FieldSpec) -> Rows:
    with streams.open_stream(part.location) as stream:
        content = stream.read(MAX_SAMPLE_BYTES + 1)
    try:
        refuse_wide_text(content)
    except UsageError as error:
        yield None, BadSample(str(error))
        return
    if len(content) > MAX_SAMPLE_BYTES:
        yield None, BadSample(f"it is {TOO_LARGE}. A file that is itself named in --input is read by line")
    else:
        yield None, _row(content.replace(b"\r\n", b"\n").replace(b"\r", b"\n"), wanted)
