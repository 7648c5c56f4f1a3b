"""The user's command as our child. It gets the signals that it would have got without us, each of them once."""

import os
import resource
import select
import signal
import sys
import threading
from collections.abc import Mapping, Sequence
from contextlib import suppress
from types import FrameType

from feedbench.actors.contracts.errors import UsageError

_PASSED_ON = (signal.SIGHUP, signal.SIGINT, signal.SIGQUIT, signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2)
_AS_A_SHELL_LEAVES_THEM = (signal.SIGPIPE, signal.SIGXFSZ)  # which Python ignores
# A terminal, a scheduler or `timeout` signals all of a job's processes, and `kill` only one. This one, which has the
# signals blocked, is asked whether it got the same.
_WITNESS = """
import os, signal, time
while asked := os.read(0, 1):
    time.sleep(0.05)
    got_it = asked[0] in signal.sigpending() and signal.sigwait([asked[0]])
    os.write(1, b"y" if got_it else b"n")
"""


class Child:
    def __init__(self, command: Sequence[str], environment: Mapping[str, str], output_to_stderr: bool) -> None:
        self.status: int | None = None  # negative for a signal
        (asked, self._asking), (self._answers, answering) = os.pipe(), os.pipe()
        pipes = [(os.POSIX_SPAWN_DUP2, asked, 0), (os.POSIX_SPAWN_DUP2, answering, 1)]
        words = [sys.executable, "-I", "-S", "-c", _WITNESS]
        self.pid, self._witness = 0, os.posix_spawn(words[0], words, {}, file_actions=pipes, setsigmask=_PASSED_ON)
        os.close(asked)
        os.close(answering)
        self._before = {}
        if threading.current_thread() is threading.main_thread():
            wanted = [number for number in _PASSED_ON if signal.getsignal(number) != signal.SIG_IGN]
            self._before = {number: signal.signal(number, self._pass_on) for number in wanted}
        actions = [(os.POSIX_SPAWN_DUP2, 2, 1)] if output_to_stderr else []
        try:
            self.pid = os.posix_spawnp(
                command[0], [*command], environment, file_actions=actions, setsigdef=_AS_A_SHELL_LEAVES_THEM
            )
        except OSError as error:
            self.close()
            raise UsageError(f"cannot run {command[0]}: {error.strerror}.") from error
        self._ended = threading.Event()
        threading.Thread(target=self._reap, daemon=True).start()

    def _reap(self) -> None:
        self.status = os.waitstatus_to_exitcode(os.waitpid(self.pid, 0)[1])
        self._ended.set()

    def _pass_on(self, number: int, _: FrameType | None) -> None:
        got_it_too = False
        with suppress(OSError):
            os.write(self._asking, bytes([number]))
            got_it_too = bool(select.select([self._answers], [], [], 2)[0]) and os.read(self._answers, 1) == b"y"
        if self.pid and self.status is None and not got_it_too:
            with suppress(OSError):
                os.kill(self.pid, number)

    def has_ended(self, within: float | None = 0) -> bool:
        return self._ended.wait(within)

    def close(self) -> None:
        for number, handler in self._before.items():
            signal.signal(number, handler)
        os.close(self._asking)
        os.close(self._answers)
        os.waitpid(self._witness, 0)


def end_as(status: int) -> int:
    """Dies of the signal that the command died of, if it did."""
    if status < 0:
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        with suppress(OSError):
            signal.signal(-status, signal.SIG_DFL)
        os.kill(os.getpid(), -status)
    return status if status >= 0 else 128 - status
