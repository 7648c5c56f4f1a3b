"""This process and all that it started."""

import psutil

from feedbench.actors.metrics.memory import heap_bytes

STRANGERS: set[int] = set()  # children whose time and memory are not the loader's: an imitated store's server


def family() -> list[psutil.Process]:
    return [
        psutil.Process(),
        *(each for each in psutil.Process().children(recursive=True) if each.pid not in STRANGERS),
    ]


def family_heap_bytes() -> int:
    return sum(heap_bytes(process.pid) for process in family())
