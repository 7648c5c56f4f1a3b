"""NumPy arrays as fields of a record."""

from typing import Annotated, Any

import numpy as np
from pydantic import PlainSerializer, PlainValidator, SerializationInfo, ValidationInfo

from feedbench.actors.contracts.packing import stash


def _stash(array: np.ndarray, info: SerializationInfo) -> tuple[str, int, int]:
    assert info.context is not None
    return stash(array, info.context)


def _fetch(value: Any, info: ValidationInfo) -> np.ndarray:
    return value if isinstance(value, np.ndarray) else (info.context or {})[value[0]][value[1] : value[2]]


Array = Annotated[np.ndarray, PlainValidator(_fetch), PlainSerializer(_stash)]
