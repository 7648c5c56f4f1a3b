"""The objects that a data set can reach: its attributes, its transforms, and what their code names."""

import random
import sys
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from itertools import islice
from logging import Logger
from types import FunctionType, GeneratorType, MethodType, ModuleType
from typing import Any

import numpy as np
import torch

_MOST_OBJECTS, _MOST_ITEMS, _DEEPEST = 3000, 32, 9
_LEAVES = (str, bytes, int, float, type, ModuleType, Logger, np.ndarray, torch.Tensor, random.Random)


def reachable(**roots: Any) -> Iterator[tuple[str, Any]]:
    """Each with the way to it, the nearest first."""
    waiting, seen = deque((name, root, 0) for name, root in roots.items()), dict[int, Any]()
    while waiting and len(seen) < _MOST_OBJECTS:
        path, value, depth = waiting.popleft()
        if type(value) is not int:  # equal numbers are one object
            if id(value) in seen:
                continue
            seen[id(value)] = value
        yield path, value
        if depth < _DEEPEST and not issubclass(type(value), _LEAVES):
            with suppress(Exception):  # a proxy may raise anything
                waiting += [(path + step, child, depth + 1) for step, child in _children(value)]


def _children(value: Any) -> Iterator[tuple[str, Any]]:
    if isinstance(value, list | tuple | dict):
        items = value.items() if isinstance(value, dict) else enumerate(value)
        yield from ((f"[{key!r:.30}]", item) for key, item in islice(items, _MOST_ITEMS))
    elif isinstance(value, FunctionType):
        code = value.__code__
        for name, cell in zip(code.co_freevars, value.__closure__ or (), strict=True):
            yield f".{name}", cell.cell_contents
        yield "", (value.__defaults__, value.__kwdefaults__)
        if not code.co_filename.startswith((sys.prefix, sys.base_prefix, "<frozen")):
            yield from ((f".{name}", value.__globals__[name]) for name in code.co_names if name in value.__globals__)
    elif isinstance(value, MethodType):
        yield from (("", value.__self__), ("", value.__func__))
    elif isinstance(value, partial):
        yield from (("", value.func), ("", value.args), ("", value.keywords))
    elif isinstance(value, GeneratorType):
        yield from ((f".{name}", item) for name, item in (value.gi_frame.f_locals if value.gi_frame else {}).items())
    else:
        yield from ((f".{name}", item) for name, item in list(getattr(value, "__dict__", {}).items()))
        for kind in type(value).__mro__:
            if not str(getattr(sys.modules.get(kind.__module__), "__file__", "")).startswith(sys.prefix):
                members = vars(kind).items() if kind.__module__ != "builtins" else ()
                yield from ((f".{name}", item) for name, item in members if not callable(item) or _is_code(item))


def _is_code(member: Any) -> bool:
    return isinstance(member, FunctionType) or hasattr(member, "__dict__")


def epoch_counters(**roots: Any) -> dict[str, int]:
    """The whole numbers with epoch in their name, those in shared memory too."""
    found: dict[str, int] = {}
    for path, value in reachable(**roots):
        if "epoch" in path.rpartition(".")[2].lower() and not callable(value):
            with suppress(Exception):
                found.setdefault(path, int(getattr(value, "value", value)) % (1 << 62))  # before its class's
    return found
