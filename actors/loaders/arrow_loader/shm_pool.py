"""Large arrays cross from a worker in shared memory that is used again once the loop has let go of it.

Torch makes a new segment for each batch. Handing it over and faulting in its pages cost more than decoding a small
image. Here a segment is handed over once, and after that only named.
"""

import os
import weakref
from typing import Any

import numpy as np
import psutil
import torch

from feedbench.actors.compat import torch as torch_compat

_FLAG_BYTES = 64  # the first byte says whether the segment is lent out; the rest keeps the content aligned

Place = tuple[int, str, int]  # a worker's process, a column, a slot


class ShmSegments(dict[Place, torch.Tensor]):
    """In the loop's process: the segments of one loader's workers."""

    def forget_ended_workers(self) -> None:
        for place in list(self):
            if not psutil.pid_exists(place[0]):
                self.pop(place, None)


_segments_by_loader: weakref.WeakValueDictionary[str, ShmSegments] = weakref.WeakValueDictionary()


def segments_of(loader: str) -> ShmSegments:
    """The loader must hold it for as long as its batches arrive."""
    return _segments_by_loader.setdefault(loader, ShmSegments())


class ShmPool:
    """Lives in one worker, for one column."""

    def __init__(self, loader: str, column: str, slots: int) -> None:
        self._loader, self._column = loader, column
        self._slots = [np.zeros(1, np.uint8)] * slots
        self._turn = 0

    def send(self, array: np.ndarray) -> Any:
        """What becomes a tensor when it is unpickled."""
        size, segment = _FLAG_BYTES + array.nbytes, None
        free = [slot for slot, memory in enumerate(self._slots) if not memory[0]]
        slot = next((slot for slot in free if len(self._slots[slot]) >= size), None)
        if slot is None:  # if the loop holds them all, the one that is replaced lives on there
            self._turn += 1
            slot = free[0] if free else self._turn % len(self._slots)
            segment = torch.empty(0, dtype=torch.uint8).set_(torch_compat.new_shared_storage(size))
            self._slots[slot] = segment.numpy()
        self._slots[slot][0] = 1
        np.ndarray(array.shape, array.dtype, self._slots[slot], _FLAG_BYTES)[...] = array
        return _Lent(self._loader, (os.getpid(), self._column, slot), segment, array.shape, array.dtype.str)


class _Lent:
    def __init__(self, *description: Any) -> None:
        self._description = description

    def __reduce__(self) -> tuple[Any, ...]:
        return _borrow, self._description


def _borrow(loader: str, place: Place, new: torch.Tensor | None, shape: tuple[int, ...], kind: str) -> torch.Tensor:
    """Every view of the tensor keeps `memory` alive, so it is given back only when the last of them has gone."""
    segments = segments_of(loader)
    if new is not None:
        segments.forget_ended_workers()
        segments[place] = new
    memory = (segment := segments[place]).numpy()
    weakref.finalize(memory, _give_back, segment, os.getpid()).atexit = False
    return torch.from_numpy(np.ndarray(shape, kind, memory, _FLAG_BYTES))


def _give_back(segment: torch.Tensor, borrower: int) -> None:
    if os.getpid() == borrower:  # not in a process that was forked while the batch was held
        segment.numpy()[0] = 0
