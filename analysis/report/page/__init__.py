"""The report: one page that opens offline. Its text is escaped here, and its charts are drawn by plotly.js."""

import importlib.util
import json
import shlex
from pathlib import Path
from typing import Any

from feedbench.actors.contracts.job import Job
from feedbench.analysis.report import table
from feedbench.analysis.results import Results
from feedbench.analysis.stats.resources import describe
from feedbench.analysis.text import printable

_HERE = Path(__file__).parent


def command_line(command: str, job: dict[str, Any]) -> str:
    """The flags that run the job again. Options have no flags, so with any of those it takes the job file."""
    if job["options"] or command == "tune":
        return f"feedbench {command} job.yaml"
    words = ["feedbench", command]
    for name, setting in Job.described().items():
        value, default = job.get(name), Job.model_fields[name].default
        is_needless = value == default and (isinstance(value, bool) or "incidental" in setting.tags)
        if value is not None and setting.is_flag_of(command) and not is_needless:
            values = value if isinstance(value, list) else [] if isinstance(value, bool) else [value]
            words += Job.flag(name), *map(str, values)
    return shlex.join(words)


def _charted(results: Results) -> list[dict[str, Any]]:
    several = len({result.typical.hardware for result in results.results if result.rates}) > 1
    return [
        {
            "name": result.cell.name,
            "view": f"{result.cell.dataset}, {result.cell.ranks} rank{'s' if result.cell.ranks > 1 else ''}"
            + (f", {result.typical.hardware}" if several else ""),
            "loader": printable(result.cell.loader + (" (ours)" if result.is_ours else "")),
            "setup": printable(f"{results.label(result)}, w{result.cell.num_workers}"),
            "batch": result.cell.batch_size,
            "rate": result.rate,
            "interval": result.interval,
            "stall": result.figures["data_stall_pct"],
            "shuffle": result.shuffle_score,
            "doubts": result.marks + (["audit failed"] if result.verdict == "fail" else []),
            "recommended": result.recommended,
            "stepMs": [float(f"{value:.4g}") for value in result.typical.step_ms],
            "overTime": result.typical.over_time,
            "diagnosis": result.diagnosis and result.diagnosis.message,
        }
        for result in results.results
        if result.rates
    ]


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
        problems=table.problems(results),
        remarks=table.small_print(results),
        missing=table.what_is_missing(results),
        hardware=list(dict.fromkeys(map(describe, results.run.hardware))),
        command=command_line(results.run.command, results.run.job),
        job="".join(f"{key}: {json.dumps(value)}\n" for key, value in results.run.job.items()),
        charted=charted,
        has_step=results.run.job["step"] != "none",
        style=(_HERE / "report.css").read_text(encoding="utf-8"),
        script=(_HERE / "report.js").read_text(encoding="utf-8"),
        plotly=(Path(plotly.origin).parent / "package_data/plotly.min.js").read_text(encoding="utf-8")
        if charted
        else "",
    )
