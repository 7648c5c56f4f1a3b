"""Ctrl-C, and the SIGTERM that `ray job stop` and schedulers send."""

import signal
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from feedbench.analysis.results import Results


class Interrupted(KeyboardInterrupt):
    """Carries the results of the trials that had finished."""

    def __init__(self, results: Results | None = None) -> None:
        super().__init__()
        self.results = results


@contextmanager
def sigterm_as_ctrl_c() -> Iterator[None]:
    with ExitStack() as stack:
        if threading.current_thread() is threading.main_thread():
            stack.callback(signal.signal, signal.SIGTERM, signal.signal(signal.SIGTERM, signal.default_int_handler))
        yield
