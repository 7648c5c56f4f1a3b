"""From a source's row, under whatever names it uses, to the checked fields of a sample."""

import errno
import os
import posixpath
import re
from collections.abc import Mapping
from decimal import Decimal
from typing import Any

import numpy as np

from feedbench.actors.contracts import storage
from feedbench.actors.prepare.pieces import MAX_SAMPLE_BYTES, TOO_LARGE, BadSample, FieldSpec, plain
from feedbench.actors.prepare.sources import streams, web

_ABSENT = object()
_NO_SUCH_FILE = (errno.ENOENT, errno.ENOTDIR, errno.EISDIR, errno.ENAMETOOLONG, errno.ELOOP)
_WHOLE_NUMBER = re.compile(r"-?\d{1,18}(\.0*)?|-?\d\.\d+[eE]\+0?\d")  # the second is how numpy.savetxt writes them


class ClassName(str):
    """A folder's name. It is a name even where it is made of digits."""


def read_file(path: str) -> bytes:
    """Only a file that is absent or too large is a bad sample. After any other failure it may well be sound."""
    try:
        remote = storage.is_remote(path)
        with streams.open_raw(path) if remote else open(path, "rb", buffering=0) as file:
            size = getattr(file, "size", None) if remote else os.fstat(file.fileno()).st_size
            if (size or 0) > MAX_SAMPLE_BYTES:
                raise BadSample(TOO_LARGE)
            content = file.read(MAX_SAMPLE_BYTES + 1) if size is None else file.read()
    except OSError as error:
        if isinstance(error, FileNotFoundError) or error.errno in _NO_SUCH_FILE:
            raise BadSample(f"cannot read {base_name(path)}: {streams.cause_of(error)}") from error
        raise streams.cannot_read(path, error) from error
    if len(content) > MAX_SAMPLE_BYTES:
        raise BadSample(TOO_LARGE)
    return content


def base_name(path: str) -> str:
    return web.file_name(path) if web.is_web(path) else posixpath.basename(path)


def beside(source: str, name: str) -> str:
    """Where a file lies that `source` names. A store does not resolve ./ and ../ as a disk does."""
    name = name.replace("\\", "/")
    if name.startswith("/") or not storage.is_remote(source):
        return posixpath.join(posixpath.dirname(source), name)
    if web.is_web(source):
        return web.beside(source, name)
    folder = posixpath.dirname(source)
    while name.startswith(("./", "../")):
        step, _, name = name.partition("/")
        folder = posixpath.dirname(folder) if step == ".." and folder.count("/") > 2 else folder
    return f"{folder}/{name}"


class Fields:
    """Each method is named for the field of a row that it returns, or raises BadSample with the cause."""

    def __init__(self, wanted: FieldSpec) -> None:
        self._names = wanted.names

    def _find(self, row: Mapping[str, Any], field: str) -> tuple[str, Any]:
        names = self._names[field]
        for name in names:
            value = row.get(name, _ABSENT)
            if value is _ABSENT:
                value = next((row[key] for key in row if plain(key) == plain(name)), _ABSENT)
            if isinstance(value, BadSample):
                raise BadSample(f"its field {name!r} {value}")
            if value is not _ABSENT:
                return name, value
        return names[0], _ABSENT

    def text(self, row: Mapping[str, Any], source: str = "") -> bytes:
        name, value = self._find(row, "text")
        try:
            if isinstance(value, str):
                data = value.encode()
            elif isinstance(value, bytes):
                data = value.decode().encode()
            elif value is _ABSENT:
                raise BadSample(f"no field {name!r}. Its fields are {_listed(row)}; choose one with --text-field")
            else:
                raise BadSample(f"its field {name!r} is {_described(value)}, not text")
        except UnicodeError as error:
            raise BadSample(f"its field {name!r} is not valid Unicode at character {error.args[2] + 1}") from None
        if len(data) > MAX_SAMPLE_BYTES:
            raise BadSample(f"its text is {TOO_LARGE}")
        return data

    def tokens(self, row: Mapping[str, Any], vocab_size: int) -> np.ndarray | None:
        """The row's own tokens, where it has those and no text."""
        if self._find(row, "text")[1] is not _ABSENT:
            return None
        name, value = self._find(row, "tokens")
        if value is _ABSENT:
            return None
        tokens = np.asarray(value, object if isinstance(value, list) and set(map(type, value)) - {int} else None)
        if tokens.ndim != 1 or tokens.dtype.kind not in "iu":
            raise BadSample(f"its field {name!r} is not a list of token ids")
        if tokens.size and not 0 <= tokens.min() <= tokens.max() < vocab_size:
            raise BadSample(f"its tokens lie outside the {vocab_size:,} of --tokenizer. Give the one that made them")
        return tokens

    def image(self, row: Mapping[str, Any], source: str) -> bytes:
        from feedbench.actors.modalities import decode

        name, value = self._find(row, "image")
        if isinstance(value, Mapping):  # how Hugging Face stores an image
            value = value.get("bytes") or value.get("path")
        if isinstance(value, str):
            if storage.is_remote(value):
                raise BadSample(f"its field {name!r} is a URL. Download the images first")
            if "\0" in value:
                raise BadSample(f"its field {name!r} is not a file's name")
            value = read_file(beside(source, value))
        if value is _ABSENT:
            raise BadSample(f"no field 'image' or 'file_name'. Its fields are {_listed(row)}")
        if not isinstance(value, bytes):
            raise BadSample(f"its field {name!r} is {_described(value)}, not an image")
        if len(value) > MAX_SAMPLE_BYTES:
            raise BadSample(f"its image is {TOO_LARGE}")
        try:
            decode.check(value)
        except Exception as error:  # Pillow's decoders raise many types
            raise BadSample(f"the image cannot be decoded: {error}" if value else "the image file is empty") from error
        return value

    def label(self, row: Mapping[str, Any]) -> int | str:
        """A number, or a class's name. Data without labels is all of class 0."""
        name, value = self._find(row, "label")
        if value is _ABSENT:
            return 0
        if isinstance(value, ClassName):
            return value.encode(errors="replace").decode()
        text = value.decode(errors="replace") if isinstance(value, bytes) else str(value)
        if _WHOLE_NUMBER.fullmatch(text := text.strip()) and (number := Decimal(text)) == int(number):
            return int(number)
        if not text or not isinstance(value, str | bytes | bool):
            raise BadSample(f"its field {name!r} is {_described(value)}, not a class's number or name")
        return text.encode(errors="replace").decode()


def _listed(row: Mapping[str, Any]) -> str:
    return ", ".join(map(repr, list(row)[:30])) or "none"


def _described(value: Any) -> str:
    return "null" if value is None else "empty" if isinstance(value, str) else f"of type {type(value).__name__}"
