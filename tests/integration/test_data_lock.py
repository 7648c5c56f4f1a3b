"""The lock that a run holds on its data."""

import errno
import fcntl
import os
import subprocess
import sys
import threading
from contextlib import ExitStack

import pytest
from support import ROOT

from feedbench import UsageError
from feedbench.orchestrator.prepare import data_lock
from feedbench.orchestrator.prepare.data_lock import changing, reading

# Its children live until their input ends.
RUN = """
import os, subprocess, sys
from feedbench.orchestrator.prepare.data_lock import reading
with reading("."):
    subprocess.Popen(["cat"], close_fds=False)
    if os.fork() == 0:
        print("holding", flush=True)
    sys.stdin.read()
"""


def is_read(folder="."):
    try:
        with changing(folder):
            return False
    except UsageError:
        return True


def test_runs_share_it_and_write_nothing():
    with reading("."):
        with reading("."):
            assert (is_read(), os.listdir()) == (True, [])
        assert is_read()
    assert not is_read()


def test_it_ends_with_a_killed_run_whose_children_live_on():
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", RUN], env=os.environ | {"PYTHONPATH": str(ROOT)}, **pipes) as run:
        assert (run.stdout.readline(), is_read()) == (b"holding\n", True)
        run.kill()
        run.wait()
        assert not is_read()


def test_a_run_waits_for_the_publishing_but_not_forever(monkeypatch, capfd):
    with ExitStack() as publishing:
        publishing.enter_context(changing("."))
        with monkeypatch.context() as patched, pytest.raises(UsageError, match="still moving new data"):
            patched.setattr(data_lock, "_MOST_WAIT_SECONDS", 0.1)
            publishing.enter_context(reading("."))
        threading.Timer(0.2, publishing.close).start()
        with reading("."):
            assert (is_read(), "Waiting for a prepare" in capfd.readouterr().err) == (True, True)


@pytest.mark.parametrize("folder", ["s3://bucket/data", "missing", "."])
def test_it_does_nothing_where_there_are_no_locks(monkeypatch, folder):
    def refuses(descriptor, kind):
        raise OSError(errno.ENOLCK, "No locks available")

    monkeypatch.setattr(fcntl, "flock", refuses)
    with reading(folder):
        assert not is_read(folder)
