"""WebDataset shards: neighbouring members with one stem make a sample."""

import io
import json
import posixpath
import tarfile
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import partial
from itertools import chain, groupby, islice
from typing import IO, Any

import numpy as np

from feedbench.actors.contracts.errors import UsageError
from feedbench.actors.prepare.pieces import (
    FOLDER,
    MAX_SAMPLE_BYTES,
    TOO_LARGE,
    BadSample,
    FieldSpec,
    File,
    FileRange,
    Rows,
)
from feedbench.actors.prepare.rows import base_name
from feedbench.actors.prepare.sources import streams
from feedbench.actors.prepare.sources.folders import IMAGE_ENDINGS
from feedbench.actors.prepare.sources.listing import is_litter

_GUESS_WITHIN = 32 << 20
_LONG_HEADERS = (b"L", b"K", b"x", b"X", b"g")  # their content is a name or attributes, which tarfile reads whole
_END = -1  # as a start: no sample is left


class _WholeMember(tarfile.TarInfo):
    """tarfile takes a file that is cut at or in a header for one that ends there."""

    @classmethod
    def fromtarfile(cls, tar: Any) -> Any:
        at = tar.fileobj.tell()
        try:
            return super().fromtarfile(tar)
        except tarfile.HeaderError as error:
            if type(error).__name__ == "EOFHeaderError":  # a block of zeros, which is the proper end
                raise
            if tar.fileobj.tell() < at + tarfile.BLOCKSIZE:
                raise EOFError("the tar file ends early") from None
            raise ValueError(f"the tar file is damaged: {error}") from None

    def _proc_member(self, tar: Any) -> Any:
        """tarfile's place for a subclass to step in."""
        if self.size > MAX_SAMPLE_BYTES and self.type in _LONG_HEADERS:
            raise ValueError(f"the tar file has a header that is {TOO_LARGE}")
        return super()._proc_member(tar)  # type: ignore[misc]


def split(file: File, piece_bytes: int) -> list[FileRange]:
    return streams.byte_ranges(read, file, piece_bytes)


def _stem_and_kind(member: tarfile.TarInfo) -> tuple[str, str]:
    folder, name = posixpath.split(member.name)
    stem, _, kind = name.partition(".")
    return posixpath.join(folder, stem), kind.lower()


def _open(stream: IO[bytes]) -> tarfile.TarFile:
    return tarfile.open(None, "r|", stream, bufsize=1 << 16, tarinfo=_WholeMember)


def open_leafing(file: IO[bytes]) -> tarfile.TarFile:
    """It seeks past the members' contents, unless they are compressed."""
    return tarfile.open(None, "r:*", file, tarinfo=_WholeMember)


def _samples(tar: tarfile.TarFile) -> Iterator[tuple[str, Iterator[tarfile.TarInfo]]]:
    files = (m for m in iter(tar.next, None) if m.isfile() and not any(map(is_litter, m.name.split("/"))))
    return groupby(files, lambda member: _stem_and_kind(member)[0])


def _is_a_picture_alone(member: tarfile.TarInfo, wanted: FieldSpec) -> bool:
    """In an archive of folders, cat.1.jpg and cat.2.jpg are two samples, and not two fields of one."""
    kind = _stem_and_kind(member)[1]
    return wanted.modality == "images" and not wanted.image_field and f".{kind.rpartition('.')[2]}" in IMAGE_ENDINGS


def _sample_start(location: str, offset: int) -> int:
    """The third sample after the next header: the first may have begun earlier, and its first member lost its name."""
    at = offset + -offset % tarfile.BLOCKSIZE
    with streams.open_stream(location, at) as stream:
        while (block := stream.read(tarfile.BLOCKSIZE)) and block[257:262] != b"ustar" and at < offset + _GUESS_WITHIN:
            at += tarfile.BLOCKSIZE
    with suppress(Exception), streams.open_stream(location, at) as stream, _open(stream) as tar:
        return at + next(next(islice(_samples(tar), 2, None))[1]).offset
    return offset


def read(part: FileRange, wanted: FieldSpec) -> Rows:
    start, stop = part.guessed(partial(_sample_start, part.location))
    part.ended = _END
    if start == _END:
        return
    with streams.open_stream(part.location, start) as stream, _open(stream) as tar:
        for stem, members in _samples(tar):
            first = next(members)
            if start + first.offset >= stop:
                part.ended = start + first.offset
                return
            if _is_a_picture_alone(first, wanted) and _stem_and_kind(first)[1] not in wanted.names["image"]:
                rows = _pictures(chain([first], members), tar, wanted)
            else:
                rows = iter([(f"member {stem}", _row(chain([first], members), tar, wanted))])
            for place, row in rows:
                if wanted.label_field == "folder" and isinstance(row, dict):  # a tar with no folders is one itself
                    row[FOLDER] = row[FOLDER] or base_name(part.path).partition(".")[0]
                yield place, row
            tar.members.clear()  # type: ignore[attr-defined]


def _pictures(members: Iterator[tarfile.TarInfo], tar: Any, wanted: FieldSpec) -> Rows:
    for member in members:
        if _is_a_picture_alone(member, wanted):
            yield f"member {member.name}", _row([member], tar, wanted, "image")
        elif _stem_and_kind(member)[1] in ("cls", "json"):
            raise UsageError(f"beside {member.name} lie images of several kinds. Name one with --image-field")


def _row(
    members: Iterable[tarfile.TarInfo], tar: Any, wanted: FieldSpec, name: str | None = None
) -> dict[str, Any] | BadSample:
    row: dict[str, Any] = {}
    try:
        for member in members:
            kind = name or _stem_and_kind(member)[1]
            if member.size > MAX_SAMPLE_BYTES:
                raise BadSample(f"its .{kind} is {TOO_LARGE}")
            add_member(row, kind, tar.extractfile(member).read())
            if wanted.modality == "images":
                row[FOLDER] = posixpath.dirname(posixpath.normpath(f"/{member.name}")).strip("/")
    except BadSample as bad:
        return bad
    return row


def add_member(row: dict[str, Any], kind: str, content: bytes) -> None:
    """The fields of a .json become the sample's own."""
    try:
        if kind == "json":
            fields = json.loads(content)
            row.update((fields if isinstance(fields, dict) else {kind: fields}) | row)
        elif kind == "npy":
            row[kind] = np.load(io.BytesIO(content), allow_pickle=False)
        else:
            row[kind] = content
    except ValueError as error:
        raise BadSample(f"its .{kind} cannot be read: {error}") from error
