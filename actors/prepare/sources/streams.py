"""Opening a source file, wherever it lies and however it is compressed."""

import io
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from typing import IO, Any

import zstandard
from isal import igzip

from feedbench.actors.contracts import storage
from feedbench.actors.contracts.errors import UsageError
from feedbench.actors.contracts.secrets import redact
from feedbench.actors.prepare.pieces import File, FileRange, Reader, parts_between
from feedbench.actors.prepare.sources import zips
from feedbench.actors.prepare.sources.web import Download, NotOnServer, is_web

_GZIP, _ZSTD = b"\x1f\x8b", b"\x28\xb5\x2f\xfd"
_BUFFER_BYTES = 1 << 20


def open_raw(path: str) -> IO[bytes]:
    if zips.is_member(path):
        return zips.open_member(path)
    # Not every web server serves ranges, so a web file is one stream.
    return io.BufferedReader(Download(path), 1 << 16) if is_web(path) else storage.open_stream(path)


def cause_of(error: Exception) -> str:
    if isinstance(error, UsageError):
        return str(error)
    if isinstance(error, FileNotFoundError) and not isinstance(error, NotOnServer):
        return "no such file"
    return storage.explain(error).rstrip(".")


def cannot_read(path: str, error: Exception) -> UsageError:
    return UsageError(f"cannot read {redact(str(path))}: {cause_of(error)}.")


def head(path: str) -> bytes:
    with open_raw(path) as raw:
        return raw.read(512)


def _is_a_stream(path: str) -> bool:
    return is_web(path) or zips.is_member(path)


def read(path: str) -> bytes:
    with open_raw(path) as raw:
        return raw.read()


def can_enter(path: str) -> bool:
    """Whether a file can be read from its middle."""
    return not _is_a_stream(path) and not head(path).startswith((_GZIP, _ZSTD))


def byte_ranges(reader: Reader, file: File, piece_bytes: int) -> list[FileRange]:
    if file.size <= piece_bytes or not can_enter(file.path):
        return [FileRange(reader, file.path, file.size)]
    starts = range(0, file.size, piece_bytes)
    return parts_between(reader, file.path, starts, [min(piece_bytes, file.size - start) for start in starts])


class _Raw(io.RawIOBase):
    """Lets io.BufferedReader, with its fast readline and peek, stand on anything that has read()."""

    def __init__(self, source: Any) -> None:
        self._source = source

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        data = self._source.read(len(buffer))
        buffer[: len(data)] = data
        return len(data)


class _Zstd:
    """zstandard's own stream reader takes a file that ends early for a whole one."""

    def __init__(self, source: IO[bytes]) -> None:
        self._source = source
        self._frame: Any = None
        self._unread = b""
        self._ready = io.BytesIO()

    def read(self, size: int) -> bytes:
        while not (data := self._ready.read(size)):
            packed = self._unread or self._source.read(1 << 12)  # small, since 4 KiB can unpack to 128 MiB
            if not packed:
                if self._frame:
                    raise EOFError("the compressed file ends early")
                return b""
            self._frame = self._frame or zstandard.ZstdDecompressor(max_window_size=1 << 31).decompressobj()
            self._ready, self._unread = io.BytesIO(self._frame.decompress(packed)), b""
            if self._frame.eof:
                self._unread, self._frame = self._frame.unused_data, None
        return data


@contextmanager
def open_stream(path: str, start: int = 0) -> Iterator[io.BufferedReader]:
    """A file's content from a byte on. From its beginning it is unpacked, whatever its name says."""
    with open_raw(path) as raw:
        if start:
            raw.seek(start)
        stream = raw if isinstance(raw, io.BufferedReader) else io.BufferedReader(_Raw(raw), _BUFFER_BYTES)
        magic = b"" if start else stream.peek(4)
        if magic.startswith(_GZIP):
            stream = io.BufferedReader(_Raw(igzip.IGzipFile(fileobj=stream)), _BUFFER_BYTES)
        elif magic.startswith(_ZSTD):
            stream = io.BufferedReader(_Raw(_Zstd(stream)), _BUFFER_BYTES)
        yield stream


@contextmanager
def open_seekable(path: str) -> Iterator[IO[bytes]]:
    with open_raw(path) as raw:
        if not _is_a_stream(path):
            yield raw
            return
        with tempfile.TemporaryFile() as copy:
            shutil.copyfileobj(raw, copy, _BUFFER_BYTES)
            copy.seek(0)
            yield copy
