"""feedbench: which data loader, with which settings, keeps your GPUs fed, and does it deliver the right samples?

Each name is imported when it is first used, so that a loader which only calls `declare` pays for nothing else.
"""

import gc
import importlib
import sys
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from feedbench.actors.contracts.context import LoaderContext
    from feedbench.actors.contracts.declaration import declare
    from feedbench.actors.contracts.errors import UsageError
    from feedbench.actors.loaders.arrow_loader.loader import ArrowLoader
    from feedbench.analysis.results import Results
    from feedbench.orchestrator.api import audit, compare, load_results, prepare, report, run, tune
    from feedbench.orchestrator.doctor.checkup import doctor
    from feedbench.orchestrator.testing import DeliveryError, assert_delivery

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
    "ArrowLoader": "feedbench.actors.loaders.arrow_loader.loader",
    "LoaderContext": "feedbench.actors.contracts.context",
    "declare": "feedbench.actors.contracts.declaration",
    "UsageError": "feedbench.actors.contracts.errors",
    "doctor": "feedbench.orchestrator.doctor.checkup",
    "DeliveryError": "feedbench.orchestrator.testing",
    "assert_delivery": "feedbench.orchestrator.testing",
}


def __getattr__(name: str) -> Any:
    if name in ("helpers", "transforms"):
        return importlib.import_module(f"feedbench.{name}")
    if name not in __all__:
        raise AttributeError(f"module 'feedbench' has no attribute {name!r}")
    return getattr(importlib.import_module(_HOMES.get(name, "feedbench.orchestrator.api")), name)


def __dir__() -> list[str]:
    return [*__all__, "helpers", "transforms"]


def main(arguments: Sequence[str] | None = None) -> int:
    """The command line. Returns its exit status."""
    try:
        from feedbench.orchestrator.cli import parser

        parsed = parser.parse(arguments)
        from feedbench.orchestrator.cli import commands

        return commands.dispatch(parsed, sys.argv[1:] if arguments is None else arguments)
    except KeyboardInterrupt:
        return 130
    finally:
        if arguments is None:  # Python is about to end, and would first search all of Ray's modules for garbage
            gc.freeze()
