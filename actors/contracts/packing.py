"""In a record's JSON an array is [member, start, stop] of an .npz file, which has a member for each type."""

import io
from typing import Any

import numpy as np


def stash(array: np.ndarray, members: dict[str, Any]) -> tuple[str, int, int]:
    arrays, start = members.get(array.dtype.name, ([], 0))
    arrays.append(array)
    members[array.dtype.name] = arrays, start + len(array)
    return array.dtype.name, start, start + len(array)


def packed(members: dict[str, Any], **others: Any) -> bytes:
    arrays: dict[str, Any] = {name: np.concatenate(parts) for name, (parts, _) in members.items()} | others
    np.savez(file := io.BytesIO(), **arrays)
    return file.getvalue()
