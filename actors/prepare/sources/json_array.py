"""One JSON array of rows, read an item at a time."""

import codecs
import io
import json
import math
import re
from functools import partial
from typing import Any

from feedbench.actors.contracts.errors import UsageError
from feedbench.actors.prepare.pieces import MAX_SAMPLE_BYTES, TOO_LARGE, BadSample, FieldSpec, File, FileRange, Rows
from feedbench.actors.prepare.sources import streams

_OPENING = re.compile(rb'(?:\xef\xbb\xbf)?\s*\[\s*(?=[{"\]])(?:{\s*("(?:[^"\\]|\\.)*"))?')
_NOT_BLANK = re.compile(r"\S")
_CHUNK_BYTES, _GUESS_WITHIN_BYTES = 1 << 20, 4 << 20
_END = -1  # as a start: no item is left
_LONGEST_CUT_WORD = 16  # such as `fals` or half an escape, at the end of what has been read
_decode = json.JSONDecoder(strict=False).raw_decode


def is_array(first_bytes: bytes) -> bool:
    return bool(_OPENING.match(first_bytes))


def split(file: File, piece_bytes: int) -> list[FileRange]:
    return streams.byte_ranges(read, file, piece_bytes)


def _item_start(location: str, offset: int) -> int:
    """An object after another that begins as the first does. No string can hold that, though an inner list might."""
    opening = _OPENING.match(streams.head(location))
    first_key = re.escape(opening[1]) if opening and opening[1] else b'"'
    with streams.open_stream(location, offset) as stream:
        found = re.search(rb"}\s*,\s*(?={\s*%b)" % first_key, stream.read(_GUESS_WITHIN_BYTES))
    return offset + (found.end() if found else 0)


class _Text:
    """The part of a file that has been read and not yet parsed."""

    def __init__(self, stream: io.BufferedReader, start: int, stop: float) -> None:
        self._stream, self._read_to, self._stop = stream, start, stop
        self._decoder = codecs.getincrementaldecoder("utf-8")("surrogateescape")
        self.text, self.at, self._stop_at = "", 0, 0 if start >= stop else math.inf

    def more(self) -> bool:
        size = max(_CHUNK_BYTES, len(self.text) - self.at)
        data = self._stream.read(int(min(size, self._stop - self._read_to)) if self._read_to < self._stop else size)
        self._read_to += len(data)
        self.text, self._stop_at = self.text[self.at :] + self._decoder.decode(data), self._stop_at - self.at
        self.at = 0
        if self._read_to == self._stop:
            self._stop_at = len(self.text)
        return bool(data)

    @property
    def is_past_stop(self) -> bool:
        return self.at >= self._stop_at

    def byte(self) -> int:
        unread = self.text[self.at :].encode(errors="surrogateescape") + self._decoder.getstate()[0]
        return self._read_to - len(unread)

    def skip_to_next(self) -> tuple[bool, str]:
        """Whether there was a comma, and the letter after it."""
        has_comma = self._next_letter() == ","
        self.at += has_comma
        return has_comma, self._next_letter()

    def _next_letter(self) -> str:
        while not (found := _NOT_BLANK.search(self.text, self.at)):
            self.at = len(self.text)
            if not self.more():
                return ""
        self.at = found.start()
        return found[0]

    def item(self) -> Any:
        while True:
            try:
                value, end = _decode(self.text, self.at)
                length = end - self.at
                is_a_cut_number = isinstance(value, int | float) and end > len(self.text) - _LONGEST_CUT_WORD
                if not (is_a_cut_number and self.more()):
                    self.at += length
                    return value
            except json.JSONDecodeError as error:
                if error.pos < len(self.text) - _LONGEST_CUT_WORD and not error.msg.startswith("Unterminated"):
                    raise ValueError(error.msg.removesuffix(" at")) from None
                if len(self.text) - self.at > MAX_SAMPLE_BYTES:
                    raise ValueError(f"it is {TOO_LARGE}") from None
                if not self.more():
                    raise ValueError("the file ends within it") from None


def read(part: FileRange, wanted: FieldSpec) -> Rows:
    start, stop = part.guessed(partial(_item_start, part.location))
    part.ended = _END
    if start != _END:
        with streams.open_stream(part.location, start) as stream:
            yield from items(part, stream, start, stop)


def items(part: FileRange, stream: io.BufferedReader, start: int = 0, stop: float = math.inf) -> Rows:
    if not start:
        start = len(stream.read(stream.peek(512).index(b"[") + 1))
    text, is_first = _Text(stream, start, stop), True
    while True:
        has_comma, letter = text.skip_to_next()
        if letter == "]":
            text.at += 1
            if text.skip_to_next()[1] not in ("", "\x1a"):
                raise UsageError(f"there is more after the end of its JSON array, at byte {text.byte() + 1:,}")
            return
        if not letter:
            raise UsageError("its JSON array has no end, so the file was cut short")
        if text.is_past_stop and (has_comma or is_first):
            part.ended = text.byte()
            return
        try:
            if not has_comma and not is_first:
                raise ValueError("no comma comes before it")
            row = text.item()
        except (ValueError, RecursionError) as error:
            raise UsageError(f"the item at byte {text.byte() + 1:,} is not valid JSON: {error}") from None
        part.lines, is_first = part.lines + 1, False
        row = {"text": row} if isinstance(row, str) else row
        place = part.lines if part.reader is read else f"item {part.lines}"  # or it would be called a line
        yield place, row if isinstance(row, dict) else BadSample("the item is neither an object nor a text")
