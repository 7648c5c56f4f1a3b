"""What `watch` prints."""

import textwrap
from collections.abc import Iterator

from rich.console import RenderableType
from rich.text import Text

from feedbench.analysis.report import table
from feedbench.analysis.text import printable
from feedbench.analysis.watch.results import WatchResults, details, subject, waiting

_WIDTH = 80


def _folded(text: str, indent: int, further: int = 0, style: str = "") -> Text:
    indents = {"initial_indent": " " * indent, "subsequent_indent": " " * (indent + further)}
    lines = textwrap.wrap(printable(text), _WIDTH, break_long_words=False, break_on_hyphens=False, **indents)  # type: ignore[arg-type]
    return Text("\n".join(lines), style, no_wrap=True)


def shown(results: WatchResults) -> Iterator[RenderableType]:
    for result in results.watched:
        yield Text(f"\n{printable(subject(result))}", "bold")
        yield _folded(" ".join(waiting(result)), 2)
        yield from (_folded(line, 2, 6 if line.startswith(" ") else 0) for line in details(result))
        yield Text.assemble("  Audit: ", (verdict := table.verdict(result), table.STYLES.get(verdict, "")))
        for finding in result.findings:
            yield Text.assemble("    ", (finding.severity, table.STYLES[finding.severity]), f"  {finding.label}")
            yield _folded(finding.message, 10)
        for kinds, reason in table.skipped_by_reason(result):
            yield _folded(f"not checked: {kinds} ({reason})", 4, 2, "dim")
    for note in results.notes:
        yield Text("\n") + _folded(note if not results.watched else f"note: {note}", 0)
    if command := next((each.tune_command for each in results.watched if each.tune_command and each.changes), None):
        yield Text(f"\nTo measure these gains, and get the lines to change:\n  {printable(command)}", no_wrap=True)
