"""This process and all that it started."""

import psutil

from feedbench.actors.metrics.memory import heap_bytes


def family() -> list[psutil.Process]:
    return [psutil.Process(), *psutil.Process().children(recursive=True)]


def family_heap_bytes() -> int:
    return sum(heap_bytes(process.pid) for process in family())
