"""From a source's row, under whatever names it uses, to the checked fields of a sample."""

import errno
import os
import posixpath
import re
import shlex
from collections.abc import Mapping
from decimal import Decimal
from typing import Any

import numpy as np

from feedbench.actors.contracts import storage
from feedbench.actors.contracts.errors import UsageError
from feedbench.actors.modalities.chat import Chat
from feedbench.actors.modalities.values import (
    ABSENT,
    dig,
    is_chat,
    is_like_a_label,
    is_text,
    leaves,
    looks_like_image,
    token_type_of,
    unwrapped_image,
)
from feedbench.actors.prepare.pieces import (
    FOLDER,
    MAX_SAMPLE_BYTES,
    NO_LABEL,
    TOO_LARGE,
    BadSample,
    FieldSpec,
    NoImage,
    plain,
)
from feedbench.actors.prepare.sources import streams, web, zips

_NO_SUCH_FILE = (errno.ENOENT, errno.ENOTDIR, errno.EISDIR, errno.ENAMETOOLONG, errno.ELOOP)
_WHOLE_NUMBER = re.compile(r"-?\d{1,18}(\.0*)?|-?\d\.\d+[eE]\+0?\d")  # the second is how numpy.savetxt writes them


def read_file(path: str) -> bytes:
    """Only a file that is absent or too large is a bad sample. After any other failure it may well be sound."""
    try:
        remote = storage.is_remote(path) or zips.is_member(path)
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

    def __init__(self, wanted: FieldSpec, chat: Chat | None = None) -> None:
        self._wanted, self._names, self._chat = wanted, wanted.names, chat or Chat()
        self.chat_fields, self.label_fields = set[str](), set[str]()  # that were read

    def _find(self, row: Mapping[str, Any], field: str) -> tuple[str, Any]:
        names = self._names[field]
        for name in names:
            value = row.get(name, ABSENT)
            if value is ABSENT:
                value = next((row[key] for key in row if plain(key) == plain(name)), ABSENT)
            if value is ABSENT and "." in name:
                value = dig(row, name)
            if isinstance(value, BadSample):
                raise BadSample(f"its field {name!r} {value}")
            if value is not ABSENT:
                return name, value
        return names[0], ABSENT

    def text(self, row: Mapping[str, Any], source: str = "") -> bytes:
        name, value = self._find(row, "text")
        try:
            if isinstance(value, str):
                data = value.encode()
            elif isinstance(value, bytes):
                data = value.decode().encode()
            elif is_chat(value):
                self.chat_fields.add(name)
                data = self._chat.render(value, row).encode()
            elif value is ABSENT:
                raise BadSample(f"no field {name!r}. Its fields are {_listed(row)}{self._where_text_is(row)}")
            else:
                inside = self._where_text_is({name: value}) if isinstance(value, Mapping) else ""
                raise BadSample(f"its field {name!r} is {_described(value)}, not text{inside}")
        except UnicodeError as error:
            raise BadSample(f"its field {name!r} is not valid Unicode at character {error.args[2] + 1}") from None
        except ValueError as error:
            raise BadSample(f"its field {name!r} {error}") from None
        if len(data) > MAX_SAMPLE_BYTES:
            raise BadSample(f"its text is {TOO_LARGE}")
        return data

    def _where_text_is(self, row: Mapping[str, Any]) -> str:
        """Only what would work."""
        values, has_images = dict(leaves(row)), "image" in self._names
        values.pop(FOLDER, None)
        if not has_images and any(looks_like_image(unwrapped_image(value)) for value in values.values()):
            return ". It holds an image: use --modality images"
        texts = [name for name, value in values.items() if is_text(value) and name not in self._names.get("image", ())]
        if texts:
            texts.sort(key=lambda name: -len(str(values[name])))
            return (
                f". Text is in {', '.join(map(repr, texts[:10]))}: give one, as in --text-field {shlex.quote(texts[0])}"
            )
        if values.keys() & {"tokens", "input_ids"} and not self._wanted.kind.is_packed:
            return ". It holds tokens: use --modality tokens"
        return ". None of them holds text"

    def tokens(self, row: Mapping[str, Any], vocab_size: int) -> np.ndarray | None:
        """The row's own tokens, where it has those and no text."""
        name, value = self._find(row, "text")
        if value is ABSENT or (is_chat(value) and self._wanted.text_field == "text"):
            name, value = self._find(row, "tokens")
        elif isinstance(value, bytes):
            if name not in self._names["tokens"] and (self._wanted.text_field == "text" or b"\0" not in value):
                return None
        elif not isinstance(value, list | np.ndarray) or is_chat(value):
            return None
        if value is ABSENT:
            return None
        if isinstance(value, bytes) and not len(value) % 2:
            value = np.frombuffer(value, token_type_of(value))
        tokens = np.asarray(value, object if isinstance(value, list) and set(map(type, value)) - {int} else None)
        if tokens.ndim != 1 or tokens.dtype.kind not in "iu":
            raise BadSample(f"its field {name!r} is not a list of token ids")
        if isinstance(mask := row.get("attention_mask"), list | np.ndarray) and len(mask) == len(tokens):
            tokens = tokens[np.asarray(mask) != 0]
        if tokens.size and not 0 <= tokens.min() <= tokens.max() < vocab_size:
            raise BadSample(f"its tokens lie outside the {vocab_size:,} of --tokenizer. Give the one that made them")
        return tokens

    def image(self, row: Mapping[str, Any], source: str) -> bytes:
        from feedbench.actors.modalities import decode

        name, value = self._find(row, "image")
        if isinstance(value := unwrapped_image(value), list):
            raise BadSample(f"its field {name!r} is a list of {len(value)} images, where a sample has one")
        if isinstance(value, str):
            if storage.is_remote(value):
                raise BadSample(f"its field {name!r} is a URL. Download the images first")
            if "\0" in value:
                raise BadSample(f"its field {name!r} is not a file's name")
            value = read_file(beside(source, value))
        if value is ABSENT:
            found = [path for path, each in leaves(row) if looks_like_image(unwrapped_image(each))]
            advice = f". An image is in {found[0]!r}: give --image-field {shlex.quote(found[0])}" if found else ""
            named = repr(name) if self._wanted.image_field else "'image' or 'file_name'"
            kind = NoImage if FOLDER in row and not found else BadSample
            raise kind(f"no field {named}. Its fields are {_listed(row)}{advice}")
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
        """A number or a class's name. Or else its folder, whose class only all the folders together can tell."""
        name = self.label_field(row)
        if name is None:
            folder = "" if self._wanted.label_field == NO_LABEL else row.get(FOLDER, "")
            return FOLDER + folder.encode(errors="replace").decode()
        self.label_fields.add(name)
        value = dig(row, name)
        text = value.decode(errors="replace") if isinstance(value, bytes) else str(value)
        if _WHOLE_NUMBER.fullmatch(text := text.strip()) and (number := Decimal(text)) == int(number):
            return int(number)
        if not text or not isinstance(value, str | bytes | bool):
            raise BadSample(f"its field {name!r} is {_described(value)}, not a class's number or name")
        return text.encode(errors="replace").decode()

    def label_field(self, row: Mapping[str, Any]) -> str | None:
        if self._wanted.ignores_label_fields:
            return None
        name, value = self._find(row, "label")
        if value is not ABSENT:
            return next((key for key in (name, *row) if key in row and plain(key) == plain(name)), name)
        if self._wanted.label_field:
            table = ". A table of labels must be called metadata.csv, and name the images in file_name" * (
                FOLDER in row and len(row) <= 2
            )
            raise BadSample(f"no field {name!r}. Its fields are {_listed(row)}{table}")
        found = [key for key, each in leaves(row) if is_like_a_label(key) and isinstance(each, int | str | bytes)]
        if len(found) > 1:
            raise UsageError(f"the label may be {' or '.join(map(repr, found))}. Choose one with --label-field")
        return next(iter(found), None)


def _listed(row: Mapping[str, Any]) -> str:
    return ", ".join(repr(name) for name in list(row)[:30] if name != FOLDER) or "none"


def _described(value: Any) -> str:
    return "null" if value is None else "empty" if isinstance(value, str) else f"of type {type(value).__name__}"
