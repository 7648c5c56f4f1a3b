"""The report: one page that opens offline. Its text is escaped here, and its charts are drawn by plotly.js."""

import importlib.util
import json
from pathlib import Path
from typing import Any

from feedbench.actors.contracts import storage
from feedbench.analysis.report import commands, layouts, table
from feedbench.analysis.report.advice import data_in_words
from feedbench.analysis.results import Results
from feedbench.analysis.stats.cells import CellResult
from feedbench.analysis.stats.ranking import is_sound
from feedbench.analysis.stats.resources import describe
from feedbench.analysis.text import count, printable

_HERE = Path(__file__).parent


def _fault(result: CellResult) -> str | None:
    """Why its bar must not be taken for a winner's."""
    if result.error:
        return "not measured" if "missing" in result.marks else "crashed"
    if result.verdict == "fail":
        return "failed the audit"
    return None if is_sound(result.findings) else "same order in each epoch"


def _charted(results: Results) -> list[dict[str, Any]]:
    kinds = {result.typical.hardware for result in results.results if result.rates}
    overall = {each.cell: "recommended" + ("" if each.sure else " for now") for each in results.advice if each.overall}
    return [
        {
            "name": result.cell.name,
            "view": f"{data_in_words(result.cell)}, {count(result.cell.ranks, 'rank')}"
            + (f", {result.typical.hardware}" if len(kinds) > 1 else ""),
            "loader": printable(result.cell.loader + (" (ours)" if result.is_ours else "")),
            "options": printable(" ".join(results.varied_options(result))),
            "batch": result.cell.batch_size,
            "workers": result.cell.num_workers,
            "rate": result.rate,
            "interval": result.interval,
            "stall": result.figures["data_stall_pct"],
            "shuffle": result.shuffle_score,
            "fault": _fault(result),
            "marks": [mark for mark in result.marks if mark in table.MARKS and mark != "missing"],
            "recommended": result.recommended and overall.get(result.cell.name, "best at its batch size"),
            "stepMs": [] if result.error else [float(f"{value:.4g}") for value in result.typical.step_ms],
            "overTime": result.typical.over_time,
            "diagnosis": result.diagnosis and result.diagnosis.message,
        }
        for result in (results.results if kinds else ())
    ]


def _scripts(results: Results) -> dict[str, str]:
    """Of the recommended cells."""
    return {
        each.cell.name: storage.read(each.script).decode()
        for each in results.results
        if each.recommended and each.script
    }


def render(results: Results) -> str:
    import jinja2

    columns, charted = table.columns(results), _charted(results)
    plotly = importlib.util.find_spec("plotly")
    assert plotly and plotly.origin
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(_HERE),
        autoescape=True,
        trim_blocks=True,
        lstrip_blocks=True,
        finalize=lambda value: printable(value) if type(value) is str else value,
    )
    return environment.get_template("report.html").render(
        results=results,
        run=results.run,
        columns=list(columns),
        words=table.WORDS,
        rows=[(result, [show(result) for show in columns.values()]) for result in table.in_reading_order(results)],
        layouts=[(layouts.subject_of(each), layouts.rows(each, results.label)) for each in results.layouts],
        problems=table.problems(results),
        remarks=table.small_print(results),
        missing=table.what_is_missing(results),
        hardware=list(dict.fromkeys(map(describe, results.run.hardware))),
        command=commands.run_again(results.run.command, results.run.job, results.folder),
        scripts=_scripts(results),
        faults=[(fault, results.label(result)) for result in results.results if (fault := _fault(result))],
        logs={result.cell.name: result.typical.log for result in results.results if result.typical.log},
        skipped=[] if results.run.command == "audit" else table.skipped_checks(results),
        job="".join(f"{key}: {json.dumps(value)}\n" for key, value in results.run.job.items()),
        charted=charted,
        has_step=results.run.job["step"] != "none",
        style=(_HERE / "report.css").read_text(encoding="utf-8"),
        script=(_HERE / "report.js").read_text(encoding="utf-8"),
        plotly=(Path(plotly.origin).parent / "package_data/plotly.min.js").read_text(encoding="utf-8")
        if charted
        else "",
    )
