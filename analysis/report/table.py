"""The closing table."""

import os
from collections.abc import Callable, Iterator
from dataclasses import replace
from itertools import groupby
from typing import Any

from rich import box
from rich.console import RenderableType
from rich.padding import Padding
from rich.table import Table
from rich.text import Text

from feedbench.analysis.audit.findings import as_warnings
from feedbench.analysis.health.check import Check
from feedbench.analysis.report import layouts
from feedbench.analysis.report.advice import data_in_words
from feedbench.analysis.results import Results
from feedbench.analysis.stats.cells import CellResult
from feedbench.analysis.stats.compare import Comparison
from feedbench.analysis.stats.unfinished import Missing
from feedbench.analysis.text import count, duration, listed, printable

STYLES = {
    "pass": "green",
    "warn": "yellow",
    "fail": "red",
    "failed": "red",
    "crashed": "red",
    "unchecked": "dim",
    "skip": "dim",
}
WORDS = ("#", "loader", "data", "bound by", "audit", "layout", "")  # the other columns hold numbers
_WIDTH = 80
_NAMING = ("loader", "batch", "w")
_OF_TOKENS = ("tokens/s", "padding")
_OF_A_STORE = ("fetched B each", "requests/1k")
_DETAILS = (
    "start-up",
    "steady/s",
    "epoch",
    "CPU µs",
    "bound by",
    "GPU %",
    "scaling",
    "unique/s",
    *_OF_TOKENS,
    *_OF_A_STORE,
)
MARKS = {
    "short": "short: the window could not outlast the prefetch queues, so it is not ranked",
    "noisy": "noisy: the repeats vary by more than 10%",
    "unsettled": (
        "unsettled: its rate had not settled by the end of its windows, which a larger --time-budget lengthens"
    ),
    "slows-later": "slows-later: a whole epoch's audit took longer than its windows promised, so its rate is "
    "the audit's",
    "low-shuffle": "low-shuffle: its shuffle score is below --min-shuffle-score, so it is not recommended",
    "other-work": "other-work: it does not do the work of the built-in loaders, so it is not ranked with them",
    "screened": "screened: one short look, not confirmed",
    "shared": "shared: another job's tasks were on its nodes, and may have slowed it",
    "incomplete": "incomplete: some repeats are missing",
    "missing": "missing: no repeat has a result, through no fault of the loader's",
}


def _text(content: str, style: str = "") -> Text:
    return Text(printable(content), style)


def number(value: float | None, form: str = ",.0f", scale: float = 1) -> str:
    return "-" if value is None else format(value * scale, form)


def _short(value: float) -> str:
    """To three digits, in five characters at most."""
    value = float(f"{value:.3g}")
    if value >= 1e12:
        return ">999G"
    if value < 1:
        return f"{value:.1f}" if value >= 0.1 else f"{value:.3f}"
    unit, size = next(((unit, size) for unit, size in (("G", 1e9), ("M", 1e6), ("k", 1e3)) if value >= size), ("", 1))
    return f"{value / size:.3g}{unit}"


def spread(result: CellResult) -> str:
    return "-".join(map(_short, result.interval)) if result.interval else "-"


def verdict(result: CellResult) -> str:
    if result.error:
        return "-" if "missing" in result.marks else "crashed"
    return "partial" if result.verdict == "pass" and not result.has_whole_epoch else result.verdict


def place(result: CellResult) -> str:
    return f"{result.place or '-'}{'*' if result.recommended else ''}"


def columns(results: Results) -> dict[str, Callable[[CellResult], str]]:
    def figure(name: str, *how: Any) -> Callable[[CellResult], str]:
        return lambda result: number(result.figures[name], *how)

    def seconds(name: str) -> Callable[[CellResult], str]:
        return lambda result: "-" if (value := result.figures[name]) is None else duration(value)

    def total(name: str) -> Callable[[CellResult], str]:
        return lambda r: (
            "-" if r.error else number(max((e[name] for e in r.typical.epochs if e[name] is not None), default=None))
        )

    shown: dict[str, Callable[[CellResult], str]] = {
        "loader": results.label,
        "data": lambda result: " ".join(filter(None, result.cell.data)),
        "batch": lambda result: str(result.cell.batch_size),
        "w": lambda result: str(result.cell.num_workers),
    }
    rows = in_reading_order(results)
    if any(result.cell.ranks > 1 for result in rows):
        shown["ranks"] = lambda result: str(result.cell.ranks)
    if results.run.command == "audit":
        shown |= {name: total(name) for name in ("delivered", "duplicates", "missing")}
    else:
        shown = {"#": place, **shown, "samples/s": figure("samples_per_sec"), "95%": spread}
        if any(result.rates and result.rate < 0.999 * (result.figures["samples_per_sec"] or 0) for result in rows):
            shown["unique/s"] = figure("unique_samples_per_sec")
        shown |= {"tokens/s": figure("tokens_per_sec"), "padding": figure("padding_pct", ".1%", 0.01)}
        if results.run.job["step"] != "none":
            shown["stall"] = figure("data_stall_pct", ".0%", 0.01)
        shown |= {
            "GB": figure("memory_gb", ".2f"),
            "start-up": seconds("startup_sec"),
            "steady/s": figure("steady_samples_per_sec"),
            "epoch": seconds("epoch_seconds"),
            "GPU %": figure("gpu_util_pct"),
            "scaling": lambda result: number(result.scaling_efficiency, ".0%"),
            "CPU µs": lambda r: _short(1e6 * cpu) if (cpu := r.figures["cpu_seconds_per_sample"]) else "-",
            "fetched B each": lambda r: _short(each) if (each := r.figures["fetched_bytes_per_sample"]) else "-",
            "requests/1k": lambda r: _short(1000 * each) if (each := r.figures["requests_per_sample"]) else "-",
            "bound by": lambda result: result.diagnosis.bound_by if result.diagnosis else "-",
        }
    shown |= {
        "shuffle": lambda result: number(result.shuffle_score, ".2f"),
        "audit": verdict,
        "": lambda result: " ".join(mark for mark in result.marks if mark in MARKS) or "-",
    }
    return {name: show for name, show in shown.items() if any(show(result) != "-" for result in rows)}


def in_reading_order(results: Results) -> list[CellResult]:
    """Cells that compete stand together, fastest first."""
    datasets = list(dict.fromkeys(cell.data for cell in results.run.cells))

    def order(result: CellResult) -> tuple[float, ...]:
        cell = result.cell
        return (
            datasets.index(cell.data),
            cell.ranks,
            cell.batch_size,
            "other-work" not in result.marks,
            result.place or float("inf"),
            -result.speed,
        )

    return sorted([*results.results, *results.never_run], key=order)


def _blank_table(headings: dict[str, Any]) -> Table:
    drawn = Table(box=box.SIMPLE_HEAD, padding=0, show_edge=False)
    for heading, justify in headings.items():
        drawn.add_column(heading, justify=justify, overflow="fold")
    return drawn


def _drawn(
    rows: list[CellResult], shown: dict[str, Callable[[CellResult], str]], marks: Callable[[CellResult], str]
) -> Table:
    """The loaders' names take the room that the figures leave, and fold."""
    drawn = _blank_table({name: "left" if name in WORDS else "right" for name in shown})
    widths = {name: max(len(text) for text in (name, *map(show, rows))) for name, show in shown.items()}
    room = _WIDTH - sum(width + 1 for name, width in widths.items() if name != "loader")
    drawn.columns[list(shown).index("loader")].max_width = max(room, 10)
    sizes = [result.cell.batch_size for result in rows]
    for number, result in enumerate(rows):
        if number and sizes[number] != sizes[number - 1] and len(set(sizes)) < len(sizes):
            drawn.add_section()
        row = {
            name: _text(text := show(result), STYLES.get(text, "") if name == "audit" else "")
            for name, show in shown.items()
        }
        if marks(result) != "-":
            row["loader"].append(f" ({marks(result)})", "dim")
        drawn.add_row(*row.values(), style="bold" if result.recommended else None)
    return drawn


def tables(results: Results) -> Iterator[RenderableType]:
    """For each data set and number of ranks: the ranking, and then where the time goes."""
    shown = columns(results)
    marks = shown.pop("", lambda _: "-")
    names = {result.cell.loader for result in in_reading_order(results)}
    if len(set(map(os.path.basename, names))) == len(names):
        shown["loader"] = lambda r: results.label(r).replace(r.cell.loader, os.path.basename(r.cell.loader), 1)
    for (_, ranks), group in groupby(in_reading_order(results), lambda r: (r.cell.data, r.cell.ranks)):
        rows = list(group)
        if rows[0].cell.dataset in results.samples_of_tune:  # the table of layouts has each one's best
            continue
        yield _text(f"\n{data_in_words(rows[0].cell)}, {count(ranks, 'rank')}", "bold")
        later = list(_DETAILS)
        if any(result.tokens_each for result in rows):
            later = ["samples/s", "95%", *(name for name in _DETAILS if name not in _OF_TOKENS)]
        yield _drawn(rows, {k: v for k, v in shown.items() if k not in (*later, "data", "ranks")}, marks)
        timed = [result for result in rows if result.rates and "screened" not in result.marks]
        details = [name for name in later if name in shown and any(shown[name](each) != "-" for each in timed)]
        for some in filter(None, (details[:5], details[5:9], details[9:])):
            yield ""
            yield _drawn(timed, {name: shown[name] for name in (*_NAMING, *some)}, lambda _: "-")


def layout_tables(results: Results) -> Iterator[RenderableType]:
    for contest in results.layouts:
        rows = layouts.rows(contest, results.label)
        drawn = _blank_table({name: "left" if name in WORDS else "right" for name in rows[0]})
        for row in rows:
            drawn.add_row(*map(_text, row.values()), style="bold" if row["layout"].endswith("*") else None)
        yield from (_text(f"\n{layouts.subject_of(contest)}", "bold"), drawn)


def problems(results: Results) -> dict[tuple[str, str, str], list[str]]:
    """The names of the cells with each severity, kind and message, the worst first."""
    said: dict[tuple[str, str, str], list[str]] = {}
    for result in in_reading_order(results):
        findings = result.findings + (as_warnings(result.unmade) if results.run.job.get("strict") else [])
        entries: list[tuple[str, str, str]] = [(f.severity, f.label, f.message) for f in findings]
        if result.error and "missing" not in result.marks:
            entries = [("failed", "error", result.error)]
        for entry in entries:
            said.setdefault(entry, []).append(result.cell.name)
    return dict(sorted(said.items(), key=lambda item: ["failed", "fail", "warn"].index(item[0][0])))


def skipped_by_reason(result: CellResult) -> Iterator[tuple[str, str]]:
    for reason in dict.fromkeys(result.skipped.values()):
        yield ", ".join(kind for kind, why in result.skipped.items() if why == reason), reason


def skipped_checks(results: Results) -> list[str]:
    loaders: dict[tuple[str, str], dict[str, None]] = {}
    for result in results.results:
        for skipped in skipped_by_reason(result):
            loaders.setdefault(skipped, {})[result.cell.loader] = None
    return [f"not checked for {listed(names, 8)}: {kinds} ({reason})" for (kinds, reason), names in loaders.items()]


def _mixture(result: CellResult) -> str:
    return "; ".join(
        f"{each.name} {each.share:.1%} (declared {each.declared_share:.1%})"
        + (f", {each.unique:,}{f' of its {each.samples:,}' if each.samples else ''} samples" if each.unique else "")
        + (f" {each.times_each:.1f} times each" if each.times_each else "")
        for each in result.sources
    )


def small_print(results: Results) -> list[str]:
    rows = in_reading_order(results)
    shown = [result for result in rows if result.cell.dataset not in results.samples_of_tune]
    lines = [text for mark, text in MARKS.items() if any(mark in result.marks for result in shown)]
    if any(verdict(result) == "partial" for result in rows):
        lines.append("partial: the audit found nothing, but saw no whole epoch")
    if results.layouts:
        lines.append("gain: round for round, and so not the ratio of the medians shown")
        lines.append("payback: the epochs after which a layout has saved the time that it takes to prepare")
    lines += [f"mixture of {result.cell.name}: {_mixture(result)}" for result in rows if result.sources]
    if results.run.command == "audit":
        lines += skipped_checks(results)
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
        yield Text.assemble("\n", (severity, STYLES[severity]), f"  {kind}  ", _text(listed(names, 3), "dim"))
        yield _indented(message, 6)
    if lines := small_print(results):
        yield _text("\n" + "\n".join(lines), "dim")
    outdone = {entry.best.cell.name for contest in results.layouts for entry in contest.entries}
    for advice in results.advice:
        yield _text(f"\n{advice.subject}", "bold")
        text, command = advice.text, f" `{advice.audit_command}`"
        yield _indented(text.removesuffix(command), 2)
        if text.endswith(command):
            yield Text(printable(f"    {advice.audit_command}"), no_wrap=True)
        if advice.diagnosis and advice.overall:
            yield _indented(advice.diagnosis, 2)
        if advice.prepare_command:
            yield Text(printable(f"  To prepare it: {advice.prepare_command}"), no_wrap=True)
        scripts = [each.script for each in results.results if each.cell.name == advice.cell and each.script]
        if scripts and advice.overall:
            yield Text(printable(f"  Its script: {scripts[0]}"), no_wrap=True)
        if advice.script and (advice.dataset or advice.cell not in outdone):
            yield Text(f"\n```python\n{printable(advice.script)}```", no_wrap=True)
        if advice.lines:
            yield Text(f"\n```python\n{printable(advice.lines)}\n```", no_wrap=True)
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
        line = (check.status, STYLES[check.status]), f"  {check.name:<10}  ", printable(check.message), where
        yield Text.assemble(*line, no_wrap=True)
        if check.remedy:
            yield Text(printable(f"{'':<18}{check.remedy}"), "bold", no_wrap=True)


def comparison(changes: Comparison) -> Iterator[RenderableType]:
    drawn = _blank_table({"cell": "left", "old/s": "right", "new/s": "right", "speed": "left", "": "left"})
    drawn.columns[0].max_width, drawn.columns[-1].max_width = 28, 20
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
    if any(change.may_have_lost for change in changes.cells):
        unsure = "Inconclusive: a loss was measured, and the repeats are too few to prove or dismiss it."
    yield _text({"regression": "Regression.", "pass": "No regression."}.get(changes.verdict, unsure), "bold")
