"""A real Ray cluster of several nodes on this machine's loopback addresses, for benchmarks and tests. Linux only."""

import os
import secrets
import socket
import subprocess
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import psutil

HEAD = "127.0.0.3"


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def kill_tree(process):
    """All at one stroke, as when a machine is lost. They are halted first, or one might fork and leave a survivor."""
    halted = set()
    with suppress(psutil.Error):
        root = psutil.Process(process.pid)
        while running := {root, *root.children(recursive=True)} - halted:
            halted |= running
            for member in running:
                with suppress(psutil.Error):
                    member.suspend()
            time.sleep(0.05)  # for a fork that is under way
    for member in halted:
        with suppress(psutil.Error):
            member.kill()
    process.wait()


class LocalCluster:
    def __init__(self, *head_flags, environment=(), head=HEAD, port=None):
        self._folder = tempfile.TemporaryDirectory(prefix="fb", dir="/tmp", ignore_cleanup_errors=True)
        self.home = Path(self._folder.name)
        (self.home / "ray_bootstrap_config.yaml").write_text("{}")  # or the dashboard asks the clouds who it is
        self.address, self.metrics_port, port = f"{head}:{port or free_port()}", free_port(), free_port()
        self.dashboard, self.token = f"http://127.0.0.1:{port}", secrets.token_hex(16)
        (self.home / "token").write_text(self.token)
        self.env = {
            **os.environ,
            "HOME": str(self.home),
            "RAY_TMPDIR": str(self.home),
            "RAY_AUTH_MODE": "token",
            "RAY_AUTH_TOKEN": self.token,
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
            "RAY_metrics_report_interval_ms": "1000",
            **dict(environment),
        }
        self.nodes = {}
        ports = f"--port={self.address.partition(':')[2]}", f"--dashboard-port={port}"
        ports += f"--metrics-export-port={self.metrics_port}", f"--ray-client-server-port={free_port()}"
        self._start(head, "--head", *ports, *head_flags)

    def _start(self, address, *flags, **environment):
        log = self.home / f"{address}.log"
        usual = f"--node-ip-address={address}", "--block", "--object-store-memory=200000000"
        usual += f"--dashboard-agent-listen-port={free_port()}", "--min-worker-port=0", "--max-worker-port=0"
        with log.open("w") as output:
            self.nodes[address] = process = subprocess.Popen(
                ["ray", "start", *usual, *flags],
                env=self.env | environment | {"PYTHONUNBUFFERED": "1"},
                stdout=output,
                stderr=output,
                cwd=self.home,
            )
        deadline = time.monotonic() + 120
        while "Ray runtime started" not in log.read_text():
            if process.poll() is not None or time.monotonic() > deadline:
                said = log.read_text()
                self.close()
                raise RuntimeError(said)
            time.sleep(0.1)

    def add(self, address, *flags):
        self._start(address, f"--address={self.address}", *flags, RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="1")

    def kill(self, address):
        kill_tree(self.nodes.pop(address))

    def submit(self, *command, folder, **how):
        """Starts `ray job submit`, which follows the job's log and ends with its status."""
        submit = "ray", "job", "submit", f"--address={self.dashboard}", "--working-dir", ".", "--"
        piped = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
        return subprocess.Popen([*submit, *map(str, command)], env=self.env, cwd=folder, **piped | how)

    def close(self):
        for address in reversed(list(self.nodes)):
            self.kill(address)
        self._folder.cleanup()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()
