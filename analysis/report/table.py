"""The closing table."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

from rich import box
from rich.console import RenderableType
from rich.padding import Padding
from rich.table import Table
from rich.text import Text

from feedbench.analysis.health.check import Check
from feedbench.analysis.results import Results
from feedbench.analysis.stats.cells import CellResult
from feedbench.analysis.stats.compare import Comparison
from feedbench.analysis.stats.unfinished import Missing
from feedbench.analysis.text import count, listed, printable

_STYLES = {"pass": "green", "warn": "yellow", "fail": "red", "failed": "red", "unchecked": "dim", "skip": "dim"}
WORDS = ("#", "loader", "data", "bound by", "audit", "")  # the other columns hold numbers
MARKS = {
    "short": "short: the window could not outlast the prefetch queues, so it is not ranked",
    "noisy": "noisy: the repeats vary by more than 10%",
    "screened": "screened: one short look, not confirmed",
    "shared": "shared: another job's tasks were on its nodes, and may have slowed it",
    "incomplete": "incomplete: some repeats are missing",
    "missing": "missing: no repeat has a result, through no fault of the loader's",
}


def _text(content: str, style: str = "") -> Text:
    return Text(printable(content), style)


def number(value: float | None, form: str = ",.0f", scale: float = 1) -> str:
    return "-" if value is None else format(value * scale, form)


def spread(result: CellResult) -> str:
    return f"±{(result.interval[1] / result.interval[0]) ** 0.5 - 1:.0%}" if result.interval else "-"


def place(result: CellResult) -> str:
    return f"{result.place or '-'}{'*' if result.recommended else ''}"


def columns(results: Results) -> dict[str, Callable[[CellResult], str]]:
    def figure(name: str, *how: Any) -> Callable[[CellResult], str]:
        return lambda result: number(result.figures[name], *how)

    def total(name: str) -> Callable[[CellResult], str]:
        return lambda r: (
            "-" if r.error else number(max((e[name] for e in r.typical.epochs if e[name] is not None), default=None))
        )

    shown: dict[str, Callable[[CellResult], str]] = {
        "loader": results.label,
        "data": lambda result: result.cell.dataset,
        "batch": lambda result: str(result.cell.batch_size),
        "workers": lambda result: str(result.cell.num_workers),
    }
    rows = in_reading_order(results)
    if any(result.cell.ranks > 1 for result in rows):
        shown["ranks"] = lambda result: str(result.cell.ranks)
    if results.run.command == "audit":
        shown |= {name: total(name) for name in ("delivered", "duplicates", "missing")}
    else:
        shown = {"#": place, **shown, "samples/s": figure("samples_per_sec"), "95%": spread}
        if any(
            r.figures["unique_samples_per_sec"] not in (None, r.figures["samples_per_sec"]) for r in results.results
        ):
            shown["unique/s"] = figure("unique_samples_per_sec")
        if results.run.job["step"] != "none":
            shown["stall %"] = figure("data_stall_pct", ".1f")
        shown |= {
            "GPU %": figure("gpu_util_pct"),
            "scaling": lambda result: number(result.scaling_efficiency, ".0%"),
            "CPU µs": figure("cpu_seconds_per_sample", ",.0f", 1e6),
            "bound by": lambda result: result.diagnosis.bound_by if result.diagnosis else "-",
        }
    shown |= {
        "shuffle": lambda result: number(result.shuffle_score, ".2f"),
        "audit": lambda result: "-" if "missing" in result.marks else "failed" if result.error else result.verdict,
        "": lambda result: " ".join(mark for mark in result.marks if mark in MARKS) or "-",
    }
    return {name: show for name, show in shown.items() if any(show(result) != "-" for result in rows)}


def in_reading_order(results: Results) -> list[CellResult]:
    """Cells that compete stand together, fastest first."""
    datasets = list(dict.fromkeys(cell.dataset for cell in results.run.cells))

    def order(result: CellResult) -> tuple[float, ...]:
        cell = result.cell
        return datasets.index(cell.dataset), cell.ranks, cell.batch_size, result.place or float("inf"), -result.rate

    return sorted([*results.results, *results.never_run], key=order)


def _blank_table(headings: dict[str, Any]) -> Table:
    drawn = Table(box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False, collapse_padding=True)
    for heading, justify in headings.items():
        drawn.add_column(heading, justify=justify, overflow="fold")
    return drawn


def table(results: Results) -> Table:
    shown = columns(results)
    drawn = _blank_table({name: "left" if name in WORDS else "right" for name in shown})
    group = None
    for result in in_reading_order(results):
        here = result.cell.dataset, result.cell.ranks, result.cell.batch_size
        if group and group != here and len(results.ranking_groups) < len(results.results):
            drawn.add_section()
        group = here
        cells = {name: show(result) for name, show in shown.items()}
        row = [
            _text(text if name or text != "-" else "", _STYLES.get(text, "") if name == "audit" else "")
            for name, text in cells.items()
        ]
        drawn.add_row(*row, style="bold" if result.recommended else None)
    return drawn


def problems(results: Results) -> dict[tuple[str, str, str], list[str]]:
    """The names of the cells with each severity, kind and message, the worst first."""
    said: dict[tuple[str, str, str], list[str]] = {}
    for result in in_reading_order(results):
        entries: list[tuple[str, str, str]] = [(f.severity, f.kind, f.message) for f in result.findings]
        if result.error and "missing" not in result.marks:
            entries = [("failed", "error", result.error)]
        for entry in entries:
            said.setdefault(entry, []).append(result.cell.name)
    return dict(sorted(said.items(), key=lambda item: ["failed", "fail", "warn"].index(item[0][0])))


def small_print(results: Results) -> list[str]:
    rows = in_reading_order(results)
    lines = [text for mark, text in MARKS.items() if any(mark in result.marks for result in rows)]
    skipped: dict[str, dict[str, None]] = {}
    for result in results.results if results.run.command == "audit" else []:
        for kind, reason in result.typical.audit.skipped.items():
            skipped.setdefault(reason, {})[kind] = None
    lines += [f"not checked: {', '.join(kinds)} ({reason})" for reason, kinds in skipped.items()]
    return lines + [f"note: {note}" for note in results.notes]


def what_is_missing(results: Results) -> list[str]:
    """A line for each cause."""
    by_cause: dict[str, list[Missing]] = {}
    for missing in results.missing:
        by_cause.setdefault(missing.cause, []).append(missing)
    return [
        f"{count(sum(each.trials for each in group), 'trial')} of {listed((each.cell for each in group), 3)}: {cause}"
        for cause, group in by_cause.items()
    ]


def _indented(text: str, by: int) -> Padding:
    return Padding(_text(text), (0, 0, 0, by), expand=False)


def remarks(results: Results) -> Iterator[RenderableType]:
    """What follows the table: findings and errors, notes, and last the answer."""
    for (severity, kind, message), names in problems(results).items():
        yield Text.assemble("\n", (severity, _STYLES[severity]), f"  {kind}  ", _text(listed(names, 3), "dim"))
        yield _indented(message, 6)
    if lines := small_print(results):
        yield _text("\n" + "\n".join(lines), "dim")
    for advice in results.advice:
        yield _text(f"\n{advice.subject}", "bold")
        yield from (_indented(text, 2) for text in (advice.text, advice.diagnosis) if text)
        if advice.script:
            yield Text(f"\n```python\n{printable(advice.script)}```", no_wrap=True)
    if results.missing:
        yield _text("\nMissing", "bold yellow")
        yield from (_indented(line, 2) for line in what_is_missing(results))
        if results.run.command != "tune":
            yield Text(printable(f"To finish the run: {results.run.resume_command or 'add --resume'}"), no_wrap=True)
            if names := results.run.resume_variables:
                yield Text(printable(f"Give it the same {', '.join(names)}."))


def health(checks: list[Check]) -> Iterator[RenderableType]:
    """Nodes that say the same say it once. A remedy is never folded, since it may be a command to copy."""
    nodes: dict[Check, list[str | None]] = {}
    for check in checks:
        nodes.setdefault(replace(check, node=None), []).append(check.node)
    for check, places in nodes.items():
        where = (printable(f"  [{listed(places, 3)}]"), "dim") if all(places) else ""
        line = (check.status, _STYLES[check.status]), f"  {check.name:<10}  ", printable(check.message), where
        yield Text.assemble(*line, no_wrap=True)
        if check.remedy:
            yield Text(printable(f"{'':<18}{check.remedy}"), "bold", no_wrap=True)


def comparison(changes: Comparison) -> Iterator[RenderableType]:
    drawn = _blank_table({"cell": "left", "old/s": "right", "new/s": "right", "speed": "left", "": "left"})
    for change in changes.cells:
        rates = number(change.old_samples_per_sec), number(change.new_samples_per_sec)
        row = change.name, *rates, change.outcome, change.detail[:100]
        drawn.add_row(*map(_text, row), style="red" if change.is_regression else None)
    yield drawn
    for change in changes.cells:
        for finding in change.new_findings:
            yield _text(f"\nnew {finding['severity']}  {finding['kind']}  {change.name}", "red")
            yield _indented(finding["message"], 6)
    versions = [f"{name} {old or 'absent'} -> {new or 'absent'}" for name, (old, new) in changes.versions.items()]
    yield _text("\n".join(["", f"Versions that changed: {', '.join(versions) or 'none'}", *changes.notes]))
    unsure = "Inconclusive: no regression was found, but some cells cannot tell."
    yield _text({"regression": "Regression.", "pass": "No regression."}.get(changes.verdict, unsure), "bold")
