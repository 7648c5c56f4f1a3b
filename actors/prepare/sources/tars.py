"""WebDataset shards: neighbouring members with one stem make a sample."""

import io
import json
import posixpath
import tarfile
from itertools import groupby
from typing import Any

import numpy as np

from actors.prepare.pieces import MAX_SAMPLE_BYTES, TOO_LARGE, BadSample, File, Part, Rows, Wanted
from actors.prepare.sources import streams
from actors.prepare.sources.listing import is_litter


class _WholeMember(tarfile.TarInfo):
    """tarfile takes a file that is cut at or in a header for one that ends there."""

    @classmethod
    def frombuf(cls, buf: Any, encoding: str, errors: str) -> Any:
        if len(buf) < tarfile.BLOCKSIZE:
            raise EOFError("the tar file ends early")
        try:
            return super().frombuf(buf, encoding, errors)
        except tarfile.HeaderError as error:
            if any(buf):  # all zeros is the proper end
                raise ValueError(f"the tar file is damaged: {error}") from None
            raise


def split(file: File, piece_bytes: int) -> list[Part]:
    return [Part(read, file.path, file.size)]


def _stem_and_kind(member: tarfile.TarInfo) -> tuple[str, str]:
    folder, name = posixpath.split(member.name)
    stem, _, kind = name.partition(".")
    return posixpath.join(folder, stem), kind.lower()


def read(part: Part, wanted: Wanted) -> Rows:
    with streams.open_stream(part.path) as stream, tarfile.open(None, "r|", stream, tarinfo=_WholeMember) as tar:
        files = (m for m in iter(tar.next, None) if m.isfile() and not any(map(is_litter, m.name.split("/"))))
        for stem, members in groupby(files, lambda member: _stem_and_kind(member)[0]):
            try:
                row: dict[str, Any] = {}
                for member in members:
                    _add(row, member, tar)
            except BadSample as bad:
                yield f"member {stem}", bad
            else:
                yield f"member {stem}", row
            tar.members.clear()  # type: ignore[attr-defined]


def _add(row: dict[str, Any], member: tarfile.TarInfo, tar: Any) -> None:
    kind = _stem_and_kind(member)[1]
    if member.size > MAX_SAMPLE_BYTES:
        raise BadSample(f"its .{kind} is {TOO_LARGE}")
    content = tar.extractfile(member).read()
    try:
        if kind == "json":
            fields = json.loads(content)
            row.update((fields if isinstance(fields, dict) else {}) | row)
        elif kind == "npy":
            row[kind] = np.load(io.BytesIO(content), allow_pickle=False)
        else:
            row[kind] = content
    except ValueError as error:
        raise BadSample(f"its .{kind} cannot be read: {error}") from error
