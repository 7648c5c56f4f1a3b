"""Which samples --limit takes, where they are not simply the first."""

import random
from dataclasses import replace
from itertools import groupby, islice

from feedbench.actors.prepare.pieces import FileRange
from feedbench.actors.prepare.sources import hub, web

ENOUGH_BYTES = 1 << 30  # of input to draw from


def spread_first[T](files: list[T], limit: int, seed: int) -> list[T]:
    """One from each of `limit` equal stretches of a listing, so that every folder has its share; then the rest."""
    if limit >= len(files):
        return files
    rng = random.Random(seed)
    chosen = {rng.randrange(n * len(files) // limit, (n + 1) * len(files) // limit) for n in range(limit)}
    others = [file for index, file in enumerate(files) if index not in chosen]
    rng.shuffle(others)
    return [files[index] for index in sorted(chosen)] + others


def lists_rows(parts: list[FileRange]) -> bool:
    """As the parts of an image folder on the Hub do."""
    return all(part.reader is hub.read and isinstance(part.extra, list) for part in parts)


def spread_rows_first(parts: list[FileRange], limit: int, seed: int) -> list[FileRange]:
    rows = iter(spread_first([row for part in parts for row in part.extra], limit, seed))
    return [replace(part, extra=list(islice(rows, len(part.extra)))) for part in parts]


def can_draw(parts: list[FileRange]) -> bool:
    """From the Hub or the web, a limit fetches no more than it needs."""
    return not any(part.reader is hub.read or web.is_web(part.path) for part in parts)


def files_in_random_order(parts: list[FileRange], seed: int) -> list[FileRange]:
    files = [list(each) for _, each in groupby(parts, lambda part: part.path)]
    random.Random(seed).shuffle(files)
    return [part for file in files for part in file]
