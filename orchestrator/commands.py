"""What each command does with its arguments, what it prints, and its exit status."""

import errno
import json
import os
import sys
from collections.abc import Callable, Iterable
from contextlib import redirect_stdout
from dataclasses import dataclass, field
from typing import Any

from rich.console import Console, RenderableType
from rich.measure import Measurement
from rich.text import Text

from actors.contracts.errors import UsageError
from analysis import table
from analysis.results import Results
from analysis.text import printable
from orchestrator import api
from orchestrator.console import console, say
from orchestrator.dry_run import dry_run
from orchestrator.job import Job
from orchestrator.run import Interrupted
from orchestrator.run_folder import REPORT_FILE

_INTERRUPTED = 130


@dataclass
class Answer:
    shown: Iterable[RenderableType] = ()
    document: dict[str, Any] = field(default_factory=dict)
    status: int = 0


def dispatch(arguments: dict[str, Any]) -> int:
    command, as_json = arguments.pop("command"), arguments.pop("json", False)
    try:
        with redirect_stdout(sys.stderr):  # whatever a library prints
            answer = _COMMANDS[command](command, arguments)
    except UsageError as error:
        say(f"error: {error}", "red")
        return 2
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT, errno.EACCES, errno.EROFS):
            raise  # not the disk's doing, so the traceback is what will help
        say(f"error: {error}", "red")
        return 1
    except KeyboardInterrupt as interrupt:
        kept = interrupt.results if isinstance(interrupt, Interrupted) else None
        say(
            "Stopped. " + ("The finished trials are kept; add --resume to go on." if kept else "Run it again to go on.")
        )
        answer = _of_results(kept) if kept else Answer(document={"cells": []})
        answer.status = _INTERRUPTED
    _show(answer.shown, console if as_json else Console(markup=False, highlight=False, emoji=False))
    if as_json:
        print(json.dumps(answer.document, indent=1, allow_nan=False))
    return answer.status


def _show(parts: Iterable[RenderableType], where: Console) -> None:
    """A table is never squeezed: a number that is folded or cut short would be misread."""
    width = where.width if where.is_terminal or "COLUMNS" in os.environ else 120
    for part in parts:
        needed = Measurement.get(where, where.options.update_width(1000), part).maximum
        where.width = max(width, needed) if hasattr(part, "columns") else width
        where.print(part, soft_wrap=isinstance(part, Text) and part.no_wrap is True)


def _of_results(results: Results) -> Answer:
    where = Text(printable(f"\nRecord and {REPORT_FILE}: {results.folder}"), "dim", no_wrap=True)
    return Answer(["", table.table(results), *table.remarks(results), where], results.as_json())


def _prepare(command: str, arguments: dict[str, Any]) -> Answer:
    api.prepare(**arguments)
    return Answer()


def _grid(command: Any, arguments: dict[str, Any]) -> Answer:
    job = Job.load(arguments.pop("job"), arguments)
    if job.dry_run:
        return Answer(*dry_run(job, command))
    results = api.execute(job, command)
    answer = _of_results(results)
    failed = any(result.error for result in results.results)
    if command == "audit":
        failed |= any(r.verdict == "fail" or (job.strict and r.findings) for r in results.results)
    answer.status = int(failed)
    return answer


def _report(command: str, arguments: dict[str, Any]) -> Answer:
    return _of_results(api.report(arguments.pop("dir"), **arguments))


def _compare(command: str, arguments: dict[str, Any]) -> Answer:
    changes = api.compare(**arguments)
    return Answer(table.comparison(changes), changes.as_json(), int(changes.regressed))


_COMMANDS: dict[str, Callable[[Any, dict[str, Any]], Answer]] = {
    "prepare": _prepare,
    "run": _grid,
    "audit": _grid,
    "report": _report,
    "tune": _grid,
    "compare": _compare,
}
