"""A process that imports the heavy libraries once, then forks and minds a fresh child for each rank of each stage.

It has one thread and runs nobody's code, so it can always act. When its owner dies, even by SIGKILL, its connection
closes, and it takes its children with it. multiprocessing's fork server cannot do that, and re-runs the main script.
"""

import faulthandler
import gc
import importlib
import mmap
import os
import resource
import shutil
import signal
import sys
import tempfile
import time
import traceback
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from multiprocessing import Pipe
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import Any, NoReturn

import psutil

from feedbench.actors.compat import cpython
from feedbench.actors.metrics import shared_memory
from feedbench.actors.runtime.counters import BATCH_BYTES, COUNTERS, PHASE, QUEUED_BATCHES, SET_UP_BYTES
from feedbench.actors.runtime.messages import Heartbeat, Phase, RankExited, Result, Start, Stop

_HEARTBEAT_SECONDS = 0.5
_GENTLE_SECONDS = 5
_LOG_BYTES = 32 << 10
_BATCHES_IN_THE_LOOP = 2  # the last is let go only when the next has come


class Child:
    """One rank of one stage, in a process group of its own."""

    def __init__(self, start: Start, owner: Connection) -> None:
        self.start = start
        self.answered = False
        self._status: int | None = None
        self._scratch_bytes, self._next_look = 0, 0.0
        self._scratch = Path(tempfile.gettempdir(), f"feedbench-{start.stage}-{start.placement.node}")
        self._scratch.mkdir(mode=0o700, exist_ok=True)
        # Without names, and the first in memory: neither is lost with the scratch folder or stopped by a full disk.
        self.counters = memoryview(mmap.mmap(-1, 8 * COUNTERS)).cast("q")
        self._log, self._shared_memory = tempfile.TemporaryFile("a+b"), tempfile.TemporaryFile("a+b")  # noqa: SIM115
        self.pipe, theirs = Pipe(duplex=False)
        self._pid = os.fork()
        if not self._pid:
            owner.close()
            self._live(theirs)
        with suppress(OSError):  # the child does so too: whichever is first
            os.setpgid(self._pid, self._pid)
        theirs.close()

    def _live(self, pipe: Connection) -> NoReturn:
        try:
            os.setpgid(0, 0)
            for signal_number in (signal.SIGTERM, signal.SIGINT):
                signal.signal(signal_number, signal.SIG_DFL)
            os.dup2(self._log.fileno(), 1)
            os.dup2(self._log.fileno(), 2)
            faulthandler.enable()
            faulthandler.register(signal.SIGUSR1)
            cpython.forget_exit_functions()
            tempfile.tempdir = os.environ["TMPDIR"] = str(self._scratch)
            cpython.on_new_shared_memory(self._note_shared_memory)
            from feedbench.actors.measure.rank import run_rank

            self._answer(pipe, lambda: run_rank(self.start, self.counters, partial(self._answer, pipe)))
        finally:
            os._exit(0)

    def _answer(self, pipe: Connection, work: Callable[[], Any]) -> NoReturn:
        from feedbench.actors.measure.rank import describe

        try:
            try:
                pipe.send(Result(self.start.stage, self.start.rank, work()))
            except BaseException as error:
                traceback.print_exc()
                pipe.send(Result(self.start.stage, self.start.rank, error=describe(error, self.start)))
                time.sleep(3600)  # until stopped: leaving would make the other ranks fail too, and hide the cause
            if not self.start.spec.script:  # whose own might save a checkpoint
                gc.collect()
                cpython.run_exit_functions()
        finally:
            os._exit(0)

    def _note_shared_memory(self, name: str, inode: int) -> None:
        """MosaicML, for one, leaves named shared memory behind when it is killed."""
        os.write(self._shared_memory.fileno(), f"{name} {inode}\n".encode())

    def _has_ended(self) -> bool:
        if self._status is None:
            pid, status = os.waitpid(self._pid, os.WNOHANG)
            self._status = os.waitstatus_to_exitcode(status) if pid else None
        return self._status is not None

    def heartbeat(self) -> Heartbeat:
        """A loader that copies its data while it is built is making progress for as long as the copy grows."""
        if self.counters[PHASE] == Phase.BUILDING and (began := time.monotonic()) >= self._next_look:
            grown = max(_bytes_in(self._scratch) - self._scratch_bytes, 0)
            self._scratch_bytes += grown
            self.counters[SET_UP_BYTES] += grown
            self._next_look = began + 20 * (time.monotonic() - began)  # many files must not cost a core
        return Heartbeat(self.start.stage, self.start.rank, tuple(self.counters))

    def answer(self) -> Result | None:
        """The result, or word of the rank's death. Its workers may hold the pipe open, so silence proves nothing."""
        ended = self._has_ended()
        with suppress(EOFError, OSError):
            if self.pipe.poll():
                return self.pipe.recv()
        if not ended:
            return None
        assert self._status is not None
        error = f"exited with status {self._status}"
        if self._status < 0:
            error = f"was killed by {signal.Signals(-self._status).name}"
            error += ", as when the node runs out of memory" if self._status == -signal.SIGKILL else ""
        return Result(self.start.stage, self.start.rank, error=f"the process {error}")

    def stop(self, manner: str) -> RankExited:
        family: list[psutil.Process] = []
        with suppress(psutil.Error):
            family = psutil.Process(self._pid).children(recursive=True)  # some may have left the process group
        if manner == "with stacks":
            for pid in (self._pid, *(process.pid for process in family[:8])):
                os.write(
                    self._log.fileno(), f"\nStacks of {'the rank' if pid == self._pid else 'a worker'}:\n".encode()
                )
                with suppress(OSError):
                    os.kill(pid, signal.SIGUSR1)
                time.sleep(0.1)
        deadline = time.monotonic() + (_GENTLE_SECONDS if manner == "gently" else 0)
        while not self._has_ended() and time.monotonic() < deadline:
            time.sleep(0.002)
        with suppress(OSError):
            os.killpg(self._pid, signal.SIGKILL)
        for process in family:
            with suppress(psutil.Error):
                process.kill()
        if self._status is None:
            os.waitpid(self._pid, 0)
        self.pipe.close()
        shutil.rmtree(self._scratch, ignore_errors=True)
        self._remove_shared_memory()
        with self._log as log:
            log.seek(max(log.seek(0, os.SEEK_END) - 2 * _LOG_BYTES, 0))  # more, or the cut could leave half a secret
            text = self.start.spec.redact(log.read().decode(errors="replace"))
        held = (
            self.counters[BATCH_BYTES],
            self.counters[QUEUED_BATCHES] + _BATCHES_IN_THE_LOOP,
            self.start.placement.local_ranks,
        )
        return RankExited(self.start.stage, self.start.rank, text[-_LOG_BYTES:], shared_memory.shortage(text, *held))

    def _remove_shared_memory(self) -> None:
        with self._shared_memory as listing:
            listing.seek(0)
            for name, _, inode in (line.decode().rpartition(" ") for line in listing):
                cpython.remove_shared_memory(name, int(inode))


def _bytes_in(folder: Path) -> int:
    total = 0
    for parent, _, names in os.walk(folder):
        for name in names:
            with suppress(OSError):
                total += os.lstat(f"{parent}/{name}").st_size
    return total


def serve(owner: Connection) -> None:
    children: dict[tuple[str, int], Child] = {}
    next_heartbeat = 0.0
    try:
        while True:
            running = [child for child in children.values() if not child.answered]
            ready = wait([owner, *(child.pipe for child in running)], _HEARTBEAT_SECONDS if running else None)
            for child in running:
                if result := child.answer():
                    child.answered = True
                    owner.send(result)
            if time.monotonic() >= next_heartbeat:
                next_heartbeat = time.monotonic() + _HEARTBEAT_SECONDS * 0.9
                for child in running:
                    owner.send(child.heartbeat())
            if owner in ready:
                _obey(owner.recv(), children, owner)
    except (EOFError, ConnectionError):
        pass
    finally:
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        for child in children.values():
            child.stop("now")


def _obey(command: Start | Stop, children: dict[tuple[str, int], Child], owner: Connection) -> None:
    key = command.stage, command.rank
    if isinstance(command, Stop):
        owner.send(children.pop(key).stop(command.manner) if key in children else RankExited(*key, ""))
        return
    for abandoned in [other for other in children if other[0] != command.stage]:
        children.pop(abandoned).stop("now")
    try:
        children[key] = Child(command, owner)
    except OSError as error:
        owner.send(Result(*key, error=f"its process could not be started: {error}"))


def _stand_in_front(descriptor: int) -> None:
    """Returns in a child. A Ray worker kills its own children when it dies, and the server must outlive it to clean up.

    The parent stays only to do the same should the server itself be killed.
    """
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    if server := os.fork():
        os.close(descriptor)
        os.waitpid(server, 0)
        for pid in psutil.pids():
            with suppress(OSError):
                if pid > 0 and pid != os.getpid() and os.getsid(pid) == os.getpid():
                    os.kill(pid, signal.SIGKILL)
        os._exit(0)
    signal.signal(signal.SIGTERM, lambda *_: sys.exit())


def _preload(module: str, function: str = "", argument: str = "") -> None:
    """A module, and for `module:function:argument` also what that function caches."""
    imported = importlib.import_module(module)
    if function:
        getattr(imported, function)(argument)


def main() -> None:
    descriptor, *modules = sys.argv[1:]
    _stand_in_front(int(descriptor))
    try:
        with suppress(OSError, ValueError):  # as Ray does for its own processes
            soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
            resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, 65536)), hard))
        gc.disable()  # imports leave little to collect, and looking for it takes a fifth of their time
        for entry in ("feedbench.actors.measure.rank", *modules):
            with suppress(Exception):  # the trial that needs it will meet the error, and report it
                _preload(*entry.split(":", 2))
        gc.freeze()  # or every child's collector would walk, and so copy, all that was imported
        gc.enable()
        serve(Connection(int(descriptor)))
    finally:
        os._exit(0)
