"""NumPy arrays as fields of a record."""

from typing import Annotated, Any

import numpy as np
from pydantic import PlainSerializer, PlainValidator, SerializationInfo, ValidationInfo


def _stash(array: np.ndarray, info: SerializationInfo) -> tuple[str, int, int]:
    assert info.context is not None
    arrays, start = info.context.get(array.dtype.name, ([], 0))
    arrays.append(array)
    info.context[array.dtype.name] = arrays, start + len(array)
    return array.dtype.name, start, start + len(array)


def _fetch(value: Any, info: ValidationInfo) -> np.ndarray:
    return value if isinstance(value, np.ndarray) else (info.context or {})[value[0]][value[1] : value[2]]


# In a trial's JSON file an array is [member, start, stop] of the .npz file beside it, which has a member for each type.
Array = Annotated[np.ndarray, PlainValidator(_fetch), PlainSerializer(_stash)]
