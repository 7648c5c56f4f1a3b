"""What a loader may say that it means to do."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import TypeVar

T = TypeVar("T")


@dataclass(frozen=True)
class Declaration:
    shuffles: bool | None = None
    max_missing: int = 0
    max_duplicates: int = 0
    replacement: bool = False
    mixture: dict[str, float] = field(default_factory=dict)  # each source's share; they add up to 1
    source_field: str | None = None
    source_ranges: dict[str, tuple[int, int]] = field(default_factory=dict)


_ATTRIBUTE = "_feedbench_declaration"
_WITHOUT_ATTRIBUTES: list[tuple[object, Declaration]] = []  # lists and generators take none


def declare(
    loader: T,
    shuffles: bool | None = None,
    max_missing: int = 0,
    max_duplicates: int = 0,
    *,
    replacement: bool = False,
    mixture: Mapping[str, float] | Mapping[int, float] | None = None,
    sources: str | int | Mapping[str, range] | Mapping[int, range] | None = None,
) -> T:
    """State what a loader means to do in one epoch, over all ranks together. Returns the loader.

    `mixture` has each source's weight. `sources` tells a sample's source: the key of the batch's field that names it,
    or each source's range of ids. A ConcatDataset needs neither, since its parts are the sources, in order.
    """
    if min(max_missing, max_duplicates) < 0:
        raise ValueError("max_missing and max_duplicates count samples, so neither can be negative")
    weights = {str(name): float(weight) for name, weight in (mixture or {}).items()}
    total = sum(weights.values())
    if (mixture is not None or sources is not None) and not (0 < total < math.inf and min(weights.values()) >= 0):
        raise ValueError("mixture must give each source a weight of 0 or more, such as {'web': 0.7, 'code': 0.3}")
    ranges = {}
    if isinstance(sources, Mapping):
        ranges = {str(name): (ids.start, ids.stop) for name, ids in sources.items() if _is_stretch(ids)}
        if ranges.keys() != weights.keys():
            raise ValueError(f"sources must give a range(start, stop) of ids for each of {', '.join(weights)}")
    declaration = Declaration(
        None if shuffles is None else bool(shuffles),
        int(max_missing),
        int(max_duplicates),
        bool(replacement),
        {name: weight / total for name, weight in weights.items()},
        None if sources is None or ranges else str(sources),
        ranges,
    )
    try:
        setattr(loader, _ATTRIBUTE, declaration)
    except AttributeError:
        _WITHOUT_ATTRIBUTES.append((loader, declaration))
    return loader


def _is_stretch(ids: object) -> bool:
    return isinstance(ids, range) and ids.step == 1 and len(ids) > 0


def declaration_of(loader: object) -> Declaration:
    for owner in (loader, getattr(loader, "dataset", None)):
        if isinstance(found := getattr(owner, _ATTRIBUTE, None), Declaration):
            return found
    return next((found for owner, found in reversed(_WITHOUT_ATTRIBUTES) if owner is loader), Declaration())
