"""Large arrays cross from a worker in shared memory that is used again once the loop has let go of it.

Torch makes a new segment for each batch, and faulting in its pages costs more than decoding a small image.
"""

import os
import weakref
from typing import Any

import numpy as np
import torch

_FLAG_BYTES = 64  # the first byte says whether the segment is lent out; the rest keeps the content aligned


class Lender:
    """Lives in one worker."""

    def __init__(self, most: int) -> None:
        self._most = most
        self._segments: list[tuple[torch.Tensor, np.ndarray]] = []

    def send(self, array: np.ndarray) -> Any:
        """What becomes a tensor when it is unpickled."""
        size = _FLAG_BYTES + array.nbytes
        free = [index for index, (_, memory) in enumerate(self._segments) if not memory[0]]
        fitting = next((index for index in free if len(self._segments[index][1]) >= size), None)
        if fitting is None:
            if len(self._segments) >= self._most:  # one that the loop still holds lives on there
                del self._segments[free[0] if free else 0]
            segment = torch.empty(0, dtype=torch.uint8).set_(torch.UntypedStorage._new_shared(size))
            self._segments.append((segment, segment.numpy()))
        segment, memory = self._segments[-1 if fitting is None else fitting]
        memory[0] = 1
        np.ndarray(array.shape, array.dtype, memory, _FLAG_BYTES)[...] = array
        return _Lent(segment, array.shape, array.dtype)


class _Lent:
    def __init__(self, *description: Any) -> None:
        self._description = description

    def __reduce__(self) -> tuple[Any, ...]:
        return _borrow, self._description


def _borrow(segment: torch.Tensor, shape: tuple[int, ...], kind: np.dtype) -> torch.Tensor:
    """Every view of the tensor keeps `memory` alive, so it is given back only when the last of them has gone."""
    memory = segment.numpy()
    weakref.finalize(memory, _give_back, segment, os.getpid()).atexit = False
    return torch.from_numpy(np.ndarray(shape, kind, memory, _FLAG_BYTES))


def _give_back(segment: torch.Tensor, borrower: int) -> None:
    if os.getpid() == borrower:  # not in a process that was forked while the batch was held
        segment.numpy()[0] = 0
