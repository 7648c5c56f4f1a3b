"""Where the driver talks to its user: progress and notes on stderr, so that stdout holds only the answer."""

import os
from collections.abc import Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn

from feedbench.actors.contracts.secrets import redact
from feedbench.analysis.text import printable


class PlainConsole(Console):
    """Prints text as it is. A reader that leaves early, as `head` does, changes neither the work nor the status."""

    def __init__(self, stderr: bool = False) -> None:
        super().__init__(stderr=stderr, soft_wrap=stderr, markup=False, highlight=False, emoji=False)

    def on_broken_pipe(self) -> None:
        self.quiet = True
        with open(os.devnull, "w") as nowhere:
            os.dup2(nowhere.fileno(), self.file.fileno())


console = PlainConsole(stderr=True)


def say(message: str, style: str | None = None) -> None:
    console.print(printable(redact(message)), style=style)


def note(message: str) -> None:
    say(f"note: {message}", "yellow")


@contextmanager
def quietly() -> Iterator[None]:
    before, console.quiet = console.quiet, True
    try:
        yield
    finally:
        console.quiet = before


def progress_bar(with_eta: bool = False) -> Progress:
    """Drawn only on a terminal: a job's log gets whole lines instead."""
    return Progress(
        BarColumn(24),
        MofNCompleteColumn(),
        TimeElapsedColumn(),
        *([TextColumn("{task.fields[eta]}")] if with_eta else []),
        TextColumn("{task.description}", markup=False),
        console=console,
        transient=True,
        refresh_per_second=2,
        redirect_stdout=False,
        disable=not console.is_terminal,
    )
