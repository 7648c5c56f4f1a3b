"""A sample's values as sources store them: below other fields, in a list of one, or as a conversation's turns."""

import io
import re
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

ABSENT = object()
_LIKE_A_LABEL = re.compile(r"(^|[_ .-])(labels?|class|category|target)([_ .-]?(id|idx|index|name))?$", re.IGNORECASE)
_IMAGE_MAGIC = re.compile(
    rb"\xff\xd8\xff|\x89PNG|GIF8|II\*\0|MM\0\*|RIFF.{4}WEBP|BM.{4}\0{4}|.{4}ftypavi[fs]|P[56]\s\d+\s\d+\s\d+\s",
    re.DOTALL,
)


def dig(row: Any, path: str) -> Any:
    """`doc.body` is the field of that very name, or else `body` within `doc`. A number is a place in a list."""
    if isinstance(row, Mapping) and path in row:
        return row[path]
    first, _, rest = path.partition(".")
    if isinstance(row, list | tuple) and first.isdecimal() and int(first) < len(row):
        inner = row[int(first)]
    else:
        inner = row.get(first, ABSENT) if isinstance(row, Mapping) else ABSENT
    return dig(inner, rest) if rest and inner is not ABSENT else inner


def leaves(row: Mapping[str, Any], depth: int = 4) -> Iterator[tuple[str, Any]]:
    """Each value with its path. An image as Hugging Face stores it is one value."""
    for name, value in row.items():
        if isinstance(value, Mapping) and depth and "bytes" not in value:
            yield from ((f"{name}.{path}", inner) for path, inner in leaves(value, depth - 1))
        else:
            yield name, value


def unwrapped_image(value: Any) -> Any:
    """A file's bytes or name, if the value holds just one."""
    if isinstance(value, list) and len(value) == 1:
        value = value[0]
    return value.get("bytes") or value.get("path") if isinstance(value, Mapping) else value


def as_png(image: Any) -> bytes:
    """Of a PIL image that was stored as raw pixels."""
    (image.convert("RGB") if image.mode == "CMYK" else image).save(file := io.BytesIO(), "PNG", compress_level=1)
    return file.getvalue()


def looks_like_image(first_bytes: Any) -> bool:
    return isinstance(first_bytes, bytes) and bool(_IMAGE_MAGIC.match(first_bytes))


def is_like_a_label(name: str) -> bool:
    return bool(_LIKE_A_LABEL.search(name.strip()))


def is_chat(value: Any) -> bool:
    first = value[0] if isinstance(value, list) and value else None
    return isinstance(first, Mapping) and ("role" in first or "from" in first)


def token_type_of(packed: bytes) -> str:
    """Of token ids that are stored as bare bytes: the widest type in which all are such ids."""
    for kind in ("int64", "int32"):
        if not len(packed) % np.dtype(kind).itemsize and (np.frombuffer(packed, kind) >> 20 == 0).all():
            return kind
    return "uint16"


def is_text(value: Any) -> bool:
    if isinstance(value, bytes):
        return b"\0" not in value and value.decode(errors="replace").encode() == value
    return isinstance(value, str) or is_chat(value)
