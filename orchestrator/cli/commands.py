"""What each command does with its arguments, what it prints, and its exit status.

Each imports its own code, so that `doctor` runs where the other commands' libraries are missing.
"""

import errno
import json
import os
import sys
from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack, redirect_stdout
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from rich.console import Console, RenderableType
from rich.measure import Measurement
from rich.text import Text

from feedbench.actors.contracts.errors import UsageError
from feedbench.actors.contracts.storage import WriteError
from feedbench.analysis.report import table, watched
from feedbench.analysis.results import Results
from feedbench.analysis.text import printable
from feedbench.analysis.watch.results import WatchResults
from feedbench.orchestrator.config.job_file import load_job
from feedbench.orchestrator.console import PlainConsole, console, say
from feedbench.orchestrator.sweep.run_folder import REPORT_FILE
from feedbench.orchestrator.sweep.stopping import Interrupted, sigterm_as_ctrl_c

_INTERRUPTED = 130
_OF_THE_DISK = (errno.ENOSPC, errno.EDQUOT, errno.EACCES, errno.EROFS, errno.EIO, errno.ESTALE)


@dataclass
class Answer:
    shown: Iterable[RenderableType] = ()
    document: dict[str, Any] = field(default_factory=dict)
    status: int = 0


@dataclass
class Call:
    command: Any
    arguments: dict[str, Any]
    words: Sequence[str]  # as they were typed
    stack: ExitStack  # closes once the answer is shown


def dispatch(arguments: dict[str, Any], words: Sequence[str]) -> int:
    command, as_json = arguments.pop("command"), arguments.pop("json", False)
    out = PlainConsole()
    out.file = sys.stdout
    with sigterm_as_ctrl_c(), redirect_stdout(sys.stderr), ExitStack() as stack:  # libraries print, too
        try:
            if command == "watch":
                return _watch(arguments, partial(_give, out=out, as_json=as_json), as_json)
            answer = _COMMANDS[command](Call(command, arguments, words, stack))
        except UsageError as error:
            say(f"error: {error}", "red")
            return 2
        except OSError as error:
            if not isinstance(error, WriteError) and error.errno not in _OF_THE_DISK:
                raise  # not the disk's doing, so the traceback is what will help
            say(f"error: {error}", "red")
            return 1
        except KeyboardInterrupt as interrupt:
            kept = interrupt.results if isinstance(interrupt, Interrupted) else None
            again = "With --force it begins anew." if arguments.get("force") else "Run it again to go on."
            say(f"Stopped. {'The finished trials are kept.' if kept else again}")
            answer = _of_results(kept) if kept else Answer(document={"cells": []})
            answer.status = _INTERRUPTED
        _give(answer, out, as_json)
        return answer.status


def _give(answer: Answer, out: Console, as_json: bool) -> None:
    _show(answer.shown, console if as_json else out)
    if as_json:
        out.out(json.dumps(answer.document, indent=1, allow_nan=False))


def _show(parts: Iterable[RenderableType], where: Console) -> None:
    """A table is never squeezed: a number that is folded or cut short would be misread."""
    width = where.width if where.is_terminal or "COLUMNS" in os.environ else 80
    for part in parts:
        needed = Measurement.get(where, where.options.update_width(1000), part).maximum
        where.width = max(width, needed) if hasattr(part, "columns") else width
        where.print(part, soft_wrap=isinstance(part, Text) and part.no_wrap is True)


def _of_results(results: Results) -> Answer:
    where = Text(printable(f"\nRecord and {REPORT_FILE}: {results.folder}"), "dim", no_wrap=True)
    if isinstance(results, WatchResults):
        return Answer([*watched.shown(results), where], results.as_json())
    return Answer(
        [*table.tables(results), *table.layout_tables(results), *table.remarks(results), where], results.as_json()
    )


def _watch(arguments: dict[str, Any], give: Callable[[Answer], None], as_json: bool) -> int:
    """It may answer while the command still runs."""
    from feedbench.orchestrator.config.watch_job import WatchJob
    from feedbench.orchestrator.watch.child import end_as
    from feedbench.orchestrator.watch.watching import watch

    words = arguments.pop("words")
    command, job = words[words[:1] == ["--"] :], WatchJob.build(arguments)
    return end_as(watch(command, job, lambda results: give(_of_results(results)), output_to_stderr=as_json))


def _prepare(call: Call) -> Answer:
    from feedbench.orchestrator import api

    api.prepare(**call.arguments)
    return Answer()


def _grid(call: Call) -> Answer:
    from feedbench.analysis.audit.findings import objections
    from feedbench.orchestrator.cli.dry_run import dry_run
    from feedbench.orchestrator.sweep.resuming import resume_command
    from feedbench.orchestrator.sweep.run import execute_within

    job = load_job(call.arguments.pop("job"), call.arguments)
    if job.dry_run:
        return Answer(*dry_run(job, call.command))
    results = execute_within(call.stack, job, call.command, resume_command(call.words, job.script))
    answer = _of_results(results)
    failed = bool(results.missing) or any(result.error for result in results.results)
    if call.command == "audit":
        failed |= any(r.verdict == "fail" or (job.strict and objections(r.findings, r.unmade)) for r in results.results)
    answer.status = int(failed)
    return answer


def _report(call: Call) -> Answer:
    from feedbench.orchestrator import api

    return _of_results(api.report(call.arguments.pop("dir"), **call.arguments))


def _compare(call: Call) -> Answer:
    from feedbench.orchestrator import api

    changes = api.compare(**call.arguments)
    return Answer(table.comparison(changes), changes.as_json(), changes.exit_status)


def _doctor(call: Call) -> Answer:
    from feedbench.orchestrator.doctor.checkup import doctor

    health = doctor(**call.arguments)
    verdict = Text("\nFit to measure on." if health.fit else "\nNot fit to measure on.", "bold")
    return Answer([*table.health(health.checks), verdict], health.as_json(), int(not health.fit))


_COMMANDS: dict[str, Callable[[Call], Answer]] = {
    "doctor": _doctor,
    "prepare": _prepare,
    "run": _grid,
    "audit": _grid,
    "report": _report,
    "tune": _grid,
    "compare": _compare,
}
