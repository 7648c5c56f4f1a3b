"""feedbench: which data loader, with which settings, keeps your GPUs fed, and does it deliver the right samples?

Each name is imported when it is first used, so that a loader which only calls `declare` pays for nothing else.
"""

import importlib
import importlib.util
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from actors.contracts.context import LoaderContext, declare
    from actors.contracts.errors import UsageError
    from actors.loaders.exact.loader import ArrowLoader
    from analysis.results import Results
    from orchestrator.api import audit, compare, load_results, prepare, report, run, tune
    from orchestrator.doctor import doctor
    from orchestrator.testing import DeliveryError, assert_delivery

__all__ = [
    "ArrowLoader",
    "DeliveryError",
    "LoaderContext",
    "Results",
    "UsageError",
    "assert_delivery",
    "audit",
    "compare",
    "declare",
    "doctor",
    "load_results",
    "main",
    "prepare",
    "report",
    "run",
    "tune",
]
_HOMES = {
    "ArrowLoader": "actors.loaders.exact.loader",
    "LoaderContext": "actors.contracts.context",
    "declare": "actors.contracts.context",
    "UsageError": "actors.contracts.errors",
    "doctor": "orchestrator.doctor",
    "DeliveryError": "orchestrator.testing",
    "assert_delivery": "orchestrator.testing",
}
_ours: dict[str, ModuleType] = {}  # our `analysis` package and its modules, while the name is the user's


def _load_package(name: str) -> None:
    if name not in sys.modules:
        spec = importlib.util.spec_from_file_location(name, Path(__file__).with_name(name) / "__init__.py")
        assert spec
        sys.modules[name] = importlib.util.module_from_spec(spec)  # each of the three holds only a docstring


def _take_analysis() -> dict[str, ModuleType]:
    return {name: sys.modules.pop(name) for name in list(sys.modules) if name.partition(".")[0] == "analysis"}


@contextmanager
def _our_packages() -> Iterator[None]:
    """Inside the block, our three packages are those beside this file, whatever the working folder holds.

    Many users have an analysis.py. If it would be found before ours, we borrow the name and give it back.
    """
    _load_package("actors")
    _load_package("orchestrator")
    found = sys.modules.get("analysis") or importlib.util.find_spec("analysis")
    origin = getattr(found, "__file__", None) or getattr(found, "origin", None)
    if origin and Path(origin).parent.resolve() == Path(__file__).with_name("analysis").resolve():
        yield
        return
    theirs = _take_analysis()
    sys.modules.update(_ours)
    try:
        _load_package("analysis")
        yield
    finally:
        _ours.update(_take_analysis())
        sys.modules.update(theirs)


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module 'feedbench' has no attribute {name!r}")
    with _our_packages():
        value = getattr(importlib.import_module(_HOMES.get(name, "orchestrator.api")), name)
    return value if isinstance(value, type) or name == "declare" else _our_packages()(value)


@_our_packages()
def main(arguments: Sequence[str] | None = None) -> int:
    """The command line. Returns its exit status."""
    try:
        from orchestrator import cli

        parsed = cli.parse(arguments)
        from orchestrator import commands

        return commands.dispatch(parsed, sys.argv[1:] if arguments is None else arguments)
    except KeyboardInterrupt:
        return 130


if __name__ == "__main__":
    sys.exit(main())
