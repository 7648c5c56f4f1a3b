"""Where the driver talks to its user: progress and notes on stderr, so that stdout holds only the answer."""

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn

from actors.contracts.secrets import redact
from analysis.text import printable

console = Console(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True)


def say(message: str, style: str | None = None) -> None:
    console.print(printable(redact(message)), style=style)


def note(message: str) -> None:
    say(f"note: {message}", "yellow")


def progress_bar() -> Progress:
    """Drawn only on a terminal: a job's log gets whole lines instead."""
    return Progress(
        BarColumn(24),
        MofNCompleteColumn(),
        TimeElapsedColumn(),
        TextColumn("{task.description}", markup=False),
        console=console,
        transient=True,
        refresh_per_second=2,
        redirect_stdout=False,
        disable=not console.is_terminal,
    )
