"""The closing table."""

from collections.abc import Callable, Iterator
from typing import Any

from rich import box
from rich.console import RenderableType
from rich.padding import Padding
from rich.table import Table
from rich.text import Text

from analysis.cells import CellResult
from analysis.results import Results
from analysis.text import listed, printable

_STYLES = {"pass": "green", "warn": "yellow", "fail": "red", "failed": "red", "unchecked": "dim"}
MARKS = {
    "short": "short: the window could not outlast the prefetch queues, so it is not ranked",
    "noisy": "noisy: the repeats vary by more than 10%",
    "screened": "screened: one short look, not confirmed",
    "incomplete": "incomplete: some repeats never ran",
}


def _text(content: str, style: str = "") -> Text:
    return Text(printable(content), style)


def number(value: float | None, form: str = ",.0f", scale: float = 1) -> str:
    return "-" if value is None else format(value * scale, form)


def spread(result: CellResult) -> str:
    return f"±{(result.interval[1] / result.interval[0]) ** 0.5 - 1:.0%}" if result.interval else "-"


def place(result: CellResult) -> str:
    return f"{result.place or '-'}{'*' * result.recommended}"


def _columns(results: Results) -> dict[str, Callable[[CellResult], str]]:
    def figure(name: str, *how: Any) -> Callable[[CellResult], str]:
        return lambda result: number(result.figures[name], *how)

    def total(name: str) -> Callable[[CellResult], str]:
        return lambda r: "-" if r.error else number(max((e[name] for e in r.typical.epochs if e[name] is not None), default=None))

    columns: dict[str, Callable[[CellResult], str]] = {
        "loader": results.label,
        "data": lambda result: result.cell.dataset,
        "batch": lambda result: str(result.cell.batch_size),
        "workers": lambda result: str(result.cell.num_workers),
    }
    if any(result.cell.ranks > 1 for result in results.results):
        columns["ranks"] = lambda result: str(result.cell.ranks)
    if results.run.command == "audit":
        columns |= {name: total(name) for name in ("delivered", "duplicates", "missing")}
    else:
        columns = {"#": place, **columns, "samples/s": figure("samples_per_sec"), "95%": spread}
        if any(r.figures["unique_samples_per_sec"] not in (None, r.figures["samples_per_sec"]) for r in results.results):
            columns["unique/s"] = figure("unique_samples_per_sec")
        if results.run.job["step"] != "none":
            columns["stall %"] = figure("data_stall_pct", ".1f")
        columns |= {
            "GPU %": figure("gpu_util_pct"),
            "scaling": lambda result: number(result.scaling_efficiency, ".0%"),
            "CPU µs": figure("cpu_seconds_per_sample", ",.0f", 1e6),
            "bound by": lambda result: result.diagnosis.bound_by if result.diagnosis else "-",
        }
    columns |= {
        "shuffle": lambda result: number(result.shuffle_score, ".2f"),
        "audit": lambda result: "failed" if result.error else result.verdict,
        "": lambda result: " ".join(mark for mark in result.marks if mark in MARKS) or "-",
    }
    return {name: show for name, show in columns.items() if any(show(result) != "-" for result in results.results)}


def in_reading_order(results: Results) -> list[CellResult]:
    """Cells that compete stand together, fastest first."""
    datasets = list(dict.fromkeys(result.cell.dataset for result in results.results))

    def order(result: CellResult) -> tuple[float, ...]:
        cell = result.cell
        return datasets.index(cell.dataset), cell.ranks, cell.batch_size, result.place or float("inf"), -result.rate

    return sorted(results.results, key=order)


def table(results: Results) -> Table:
    columns = _columns(results)
    drawn = Table(box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False, collapse_padding=True)
    for name in columns:
        is_words = name in ("#", "loader", "data", "bound by", "audit", "")
        drawn.add_column(name, justify="left" if is_words else "right", overflow="fold")
    group = None
    for result in in_reading_order(results):
        here = result.cell.dataset, result.cell.ranks, result.cell.batch_size
        if group and group != here and len(results.contests) < len(results.results):
            drawn.add_section()
        group = here
        cells = {name: show(result) for name, show in columns.items()}
        row = [_text(text if name or text != "-" else "", _STYLES[text] if name == "audit" else "") for name, text in cells.items()]
        drawn.add_row(*row, style="bold" if result.recommended else None)
    return drawn


def remarks(results: Results) -> Iterator[RenderableType]:
    """What follows the table: findings and errors, notes, and last the answer."""
    said: dict[tuple[str, str, str], list[str]] = {}
    for result in in_reading_order(results):
        entries = [(finding.severity, finding.kind, finding.message) for finding in result.findings]
        for entry in [("failed", "error", result.error)] if result.error else entries:
            said.setdefault(entry, []).append(result.cell.name)
    for (severity, kind, message), names in said.items():
        yield Text.assemble("\n", (severity, _STYLES[severity]), f"  {kind}  ", _text(listed(names, 3), "dim"))
        yield Padding(_text(message), (0, 0, 0, 6), expand=False)

    lines = [text for mark, text in MARKS.items() if any(mark in result.marks for result in results.results)]
    if results.run.command == "audit":
        skipped: dict[str, dict[str, None]] = {}
        for result in results.results:
            for kind, reason in result.typical.audit.skipped.items():
                skipped.setdefault(reason, {})[kind] = None
        lines += [f"not checked: {', '.join(kinds)} ({reason})" for reason, kinds in skipped.items()]
    if lines := lines + [f"note: {note}" for note in results.notes]:
        yield _text("\n" + "\n".join(lines), "dim")
    for contest, advice in zip(results.contests, results.advice, strict=True):
        yield _text(f"\n{advice.subject}", "bold")
        yield Padding(_text(advice.text), (0, 0, 0, 2), expand=False)
        if contest.winner and contest.winner.diagnosis:
            yield Padding(_text(contest.winner.diagnosis.message), (0, 0, 0, 2), expand=False)
