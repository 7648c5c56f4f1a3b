"""Whether a user's loader does the work of the transform that the built-in loaders do."""

import mmap
from collections.abc import Callable
from functools import wraps
from typing import Any


def notice_use(kind: type) -> Callable[[], bool]:
    """Of a class of pipeline, here or in a forked worker. To send one to another process counts as using it."""
    used = mmap.mmap(-1, 1)

    def noticing(method: Any) -> Any:
        @wraps(method)
        def noticed(*arguments: Any, **named: Any) -> Any:
            used[0] = 1
            return method(*arguments, **named)

        return noticed

    for name in ("transform", "arrays", "__reduce_ex__"):
        setattr(kind, name, noticing(getattr(kind, name)))
    return lambda: bool(used[0])
