"""Seeing a data set give another sample than the one that it was asked for, as many do when a file is unreadable."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from types import FrameType
from typing import Any

from torch.utils.data import Dataset

AS_ASKED, AFTER_AN_ERROR, REPLACED = range(3)
_SEEDS = frozenset(("get_worker_info", "initial_seed", "manual_seed", "seed"))


@dataclass
class _Read:
    dataset: Any
    index: Any
    caught: bool = False
    inner: tuple[Any, ...] = ()  # what it got from itself under another index


class ReadTracer:
    """Follows the calls of __getitem__ while one batch is fetched."""

    def __init__(self) -> None:
        self.outcomes: list[int] = []  # of each outermost call
        self.asks_for_its_worker = False
        self._reads: list[_Read] = []

    @contextmanager
    def tracing(self, most_reads: int | None = None) -> Iterator[None]:
        before, self._most_reads = sys.gettrace(), most_reads
        sys.settrace(self._on_call)
        try:
            yield
        finally:
            sys.settrace(before)

    def _on_call(self, frame: FrameType, event: str, _: Any) -> Any:
        name = frame.f_code.co_name
        if name == "__getitem__" and frame.f_code.co_argcount >= 2:
            dataset, index = _arguments(frame)
            if not self._reads or issubclass(type(dataset), Dataset) or dataset is self._reads[-1].dataset:
                if not self._reads:
                    if len(self.outcomes) == self._most_reads:
                        return sys.settrace(None)
                    self.outcomes.append(AS_ASKED)
                self._reads.append(_Read(dataset, index))
                frame.f_trace_lines = False
                return self._in_read
        elif name in _SEEDS and self._reads:
            self.asks_for_its_worker = True
        return None

    def _in_read(self, frame: FrameType, event: str, value: Any) -> Any:
        read = self._reads[-1]
        if event == "exception" and value[0] is not StopIteration:
            read.caught = True
        elif event == "return":
            self._reads.pop()
            tried_another = read.caught and _differ(_arguments(frame)[1], read.index)
            if tried_another or (read.inner and value is read.inner[0]):
                self.outcomes[-1] = REPLACED
            elif read.caught:
                self.outcomes[-1] = max(self.outcomes[-1], AFTER_AN_ERROR)
            if self._reads and (outer := self._reads[-1]).dataset is read.dataset and _differ(outer.index, read.index):
                outer.inner = (value,)
        return self._in_read


def _arguments(frame: FrameType) -> list[Any]:
    return [frame.f_locals.get(name) for name in frame.f_code.co_varnames[:2]]


def _differ(a: Any, b: Any) -> bool:
    return all(hasattr(each, "__index__") and not getattr(each, "ndim", 0) for each in (a, b)) and bool(a != b)
