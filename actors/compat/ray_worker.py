"""Starts a worker of an embedded Ray, in place of Ray's setup_worker.py.

That one imports all of Ray only to start Python again. Here feedbench's own workers are forked from `worker_server`.
Those of other jobs, such as a loader's, start afresh as they would on a cluster, since they are what is measured.
"""

import json
import os
import runpy
import socket
import sys
from contextlib import suppress

_CONTEXT = "--serialized-runtime-env-context="
_FIRST_JOB = "01000000"


def _variables(arguments: list[str]) -> dict[str, str] | None:
    """None where the worker's runtime environment is more than plain variables."""
    context = json.loads(next((each.removeprefix(_CONTEXT) for each in arguments if each.startswith(_CONTEXT)), "{}"))
    variables = context.pop("env_vars", None) or {}
    is_this_python = context.pop("py_executable", sys.executable) == sys.executable
    is_plain = is_this_python and not any(context.values()) and not any("$" in each for each in variables.values())
    return variables if is_plain and arguments[0].endswith(".py") else None


def _has_run_in_a_fork() -> bool:
    """Returns once the fork has ended, so that to the raylet this process stands for it."""
    with suppress(OSError), socket.socket(socket.AF_UNIX) as server:
        server.connect(f"{os.environ['FEEDBENCH_EMBEDDED_RAY']}/workers")
        server.sendall(json.dumps([sys.argv, dict(os.environ)]).encode() + b"\n")
        if server.recv(1):
            server.recv(1)
            return True
    return False


def main() -> None:
    arguments = sys.argv[1:]
    if (variables := _variables(arguments)) is None or any(name.startswith(("PYTHON", "LD_")) for name in variables):
        sys.argv[0] = os.environ["FEEDBENCH_RAY_SETUP_WORKER"]
    else:
        os.environ.update(variables)
        sys.argv[:] = [each for each in arguments if not each.startswith((_CONTEXT, "--language="))]
        if os.environ.get("RAY_JOB_ID") == _FIRST_JOB and _has_run_in_a_fork():
            return
    if not sys.flags.safe_path:
        sys.path[0] = os.path.dirname(sys.argv[0])
    runpy.run_path(sys.argv[0], run_name="__main__")


if __name__ == "__main__":
    main()
