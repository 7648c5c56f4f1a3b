"""The owner's end of a fork server."""

import os
import signal
import subprocess
from multiprocessing import Pipe

from feedbench.actors.runtime.commands import command_for
from feedbench.actors.runtime.messages import Command, Event, Lost

_ENVIRONMENT = {
    # One thread for each process, so that ranks and workers are the whole CPU budget.
    "OMP_NUM_THREADS": "1",
    "OPENBLAS_NUM_THREADS": "1",
    "TOKENIZERS_PARALLELISM": "false",
    "PYTORCH_NVML_BASED_CUDA_CHECK": "1",  # a library that looks for a GPU on import must not start CUDA before a fork
    "OBJC_DISABLE_INITIALIZE_FORK_SAFETY": "YES",
}


class Launcher:
    def __init__(self, preload: list[str], environment: dict[str, str]) -> None:
        self._connection, theirs = Pipe()
        self._process = subprocess.Popen(
            command_for("feedbench.actors.runtime.fork_server", str(theirs.fileno()), *preload),
            env=os.environ | _ENVIRONMENT | environment,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            pass_fds=[theirs.fileno()],
            start_new_session=True,  # Ctrl-C, or a kill of its owner's group, must leave it alive to clean up
        )
        theirs.close()

    def send(self, command: Command) -> None:
        self._connection.send(command)

    def receive(self, timeout: float | None) -> list[Event]:
        events: list[Event] = []
        try:
            while self._connection.poll(0 if events else timeout):
                events.append(self._connection.recv())
        except (EOFError, OSError):
            events.append(Lost("the process that forks the ranks was killed"))
        return events

    def close(self) -> None:
        if self._process.poll() is None:
            os.killpg(self._process.pid, signal.SIGTERM)
        self._process.wait()
        self._connection.close()
