"""Every use of a library's private parts, in one module for each library. setup.cfg caps each at its tested version."""

import pkgutil
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import metadata
from typing import Any

from feedbench.actors.contracts.errors import UsageError


def changed(distribution: str, part: str) -> UsageError:
    version = next((found.version for found in metadata.distributions(name=distribution)), "(not installed)")
    return UsageError(
        f"feedbench uses {part}, which {distribution} {version} does not have. "
        f"Install the version of {distribution} that feedbench requires."
    )


def private(distribution: str, path: str) -> Any:
    """What `module:name.name` names."""
    try:
        return pkgutil.resolve_name(path)
    except (ImportError, AttributeError) as error:
        raise changed(distribution, path) from error


def part_of(distribution: str, owner: Any, name: str) -> Any:
    if not hasattr(owner, name):
        raise changed(distribution, f"{getattr(owner, '__name__', type(owner).__name__)}.{name}")
    return getattr(owner, name)


def replace(distribution: str, owner: Any, name: str, value: Any) -> Any:
    """Returns what was there. Setting a name that the library no longer reads would silently do nothing."""
    before = part_of(distribution, owner, name)
    setattr(owner, name, value)
    return before


@contextmanager
def replaced(distribution: str, owner: Any, name: str, value: Any) -> Iterator[None]:
    before = replace(distribution, owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, before)
