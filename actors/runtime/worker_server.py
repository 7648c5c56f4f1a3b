"""Imports Ray once, and forks feedbench's own workers for an embedded Ray. A sweep has a dozen, in a chain.

`compat/ray_worker.py` asks for each. The server and its forks end when its input does, so also with a killed driver.
"""

import gc
import importlib
import json
import os
import resource
import runpy
import select
import signal
import socket
import subprocess
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

from feedbench.actors.contracts.names import WORKER_SERVER
from feedbench.actors.runtime.commands import command_for


@contextmanager
def worker_server(folder: str, preload: Sequence[str]) -> Iterator[None]:
    """It listens at once, in a folder that only this user can enter, and answers when it has imported `preload`."""
    with socket.socket(socket.AF_UNIX) as listener:
        listener.bind(f"{folder}/workers")
        listener.listen(socket.SOMAXCONN)
        process = subprocess.Popen(
            command_for(__name__, str(listener.fileno()), "ray._private.workers.default_worker", *preload),
            # As the raylet sets for its workers. A library reads the first on import.
            env={"OMP_NUM_THREADS": "1", "SPT_NOENV": "1"} | dict(os.environ),
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            pass_fds=[listener.fileno()],
            start_new_session=True,
        )
    os.environ[WORKER_SERVER] = str(process.pid)
    with process:
        yield


def _fork_on_request(listener: socket.socket) -> socket.socket | None:
    """Returns in each fork, with its caller, and at last in the server, with None."""
    while sys.stdin not in select.select([sys.stdin, listener], [], [])[0]:
        caller = listener.accept()[0]
        with suppress(OSError):  # the caller then starts a worker by itself
            if not os.fork():
                listener.close()
                return caller
        caller.close()
    return None


def _become_a_worker(caller: socket.socket) -> None:
    os.setpgid(0, 0)
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    sys.argv[:], environment = json.loads(caller.makefile().readline())
    os.environ.clear()
    os.environ.update(environment)
    with suppress(OSError, ValueError):  # both as the raylet does: short of memory, the system is to spare the driver
        resource.setrlimit(
            resource.RLIMIT_NOFILE, resource.prlimit(int(environment["RAY_RAYLET_PID"]), resource.RLIMIT_NOFILE)
        )
        Path("/proc/self/oom_score_adj").write_text("1000")
    caller.send(b".")
    runpy.run_path(sys.argv[0], run_name="__main__")


def main() -> None:
    descriptor, *modules = sys.argv[1:]
    gc.disable()
    for module in modules:
        importlib.import_module(module)
    gc.freeze()
    gc.enable()
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # so that a worker which has ended is no longer listed
    if caller := _fork_on_request(socket.socket(fileno=int(descriptor))):
        _become_a_worker(caller)
        return
    for worker in psutil.Process().children():
        with suppress(psutil.Error):
            worker.kill()
    os._exit(0)
