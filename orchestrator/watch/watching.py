"""Runs the user's command with the probe in it, samples the node, and reads what the ranks have left."""

import os
import socket
import tempfile
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from datetime import UTC, datetime
from pathlib import Path

import psutil

from feedbench.actors.contracts import storage
from feedbench.actors.contracts.errors import UsageError
from feedbench.actors.contracts.record import RunRecord
from feedbench.actors.contracts.secrets import without_secret_arguments
from feedbench.actors.contracts.watched import FOLDER, NODE_FILE, load_ranks
from feedbench.actors.metrics.sampler import Sampler
from feedbench.actors.watch import files
from feedbench.analysis.watch.cell import STEP
from feedbench.analysis.watch.results import WatchResults
from feedbench.orchestrator.config.paths import lasting
from feedbench.orchestrator.config.watch_job import WatchJob
from feedbench.orchestrator.console import note
from feedbench.orchestrator.sweep import run_folder
from feedbench.orchestrator.watch.child import Child

_START = Path(files.__file__).with_name("start")  # which holds our sitecustomize
_TICK_SECONDS, _NODE_SECONDS, _LAST_SAVES_SECONDS = 0.2, 10, 3


def watch(
    command: Sequence[str], job: WatchJob, show: Callable[[WatchResults], object], output_to_stderr: bool = False
) -> int:
    """Returns the command's status, once it has ended. `show` is called before that under --seconds."""
    if not command:
        raise UsageError("name the command to watch, as in: feedbench watch -- python train.py")
    with ExitStack() as stack:
        watching = Watching(command, job, stack, output_to_stderr)
        try:
            watching.wait()
            results = watching.results()
            show(results)
            run_folder.write_derived(job.output_dir, results)
        except Exception as error:  # the training goes on, whatever becomes of the watch
            note(f"The watch failed: {storage.explain(error)}")
        watching.stop()
        watching.child.has_ended(within=None)
        return watching.child.status or 0


class Watching:
    def __init__(self, command: Sequence[str], job: WatchJob, stack: ExitStack, output_to_stderr: bool) -> None:
        self._job, self._commands, output_dir = job, [list(command)], lasting(job.output_dir)
        run_folder.check_writable(output_dir)
        self._scratch = Path(
            stack.enter_context(tempfile.TemporaryDirectory(prefix="feedbench-watch-", ignore_cleanup_errors=True))
        )
        self._folder = f"{output_dir}/runs/{(name := run_folder.new_name())}"
        # The probe writes only to a disk.
        self._local = self._scratch if storage.is_remote(output_dir) else Path(self._folder)
        (self._local / FOLDER).mkdir(parents=True)
        settings = job.model_dump(exclude={"output_dir"}, exclude_none=True)
        self._run = RunRecord(
            name=name,
            command="watch",
            timestamp=datetime.now(UTC).isoformat(timespec="seconds"),
            job=settings | {"program": os.path.basename(command[0]), "step": STEP},
            job_digest="",
            versions={},
            hardware=[],
            datasets={},
            cells=[],
            repeats=1,
            notes=[],
        )
        run_folder.save_run(self._folder, self._run)
        variables = {
            files.SCRATCH: str(self._scratch),
            files.RECORD: str(self._local / FOLDER),
            files.ID_KEY: job.id_key,
        }
        variables["PYTHONPATH"] = os.pathsep.join(filter(None, [str(_START), os.environ.get("PYTHONPATH")]))
        self.child = Child(command, os.environ | variables, output_to_stderr)
        stack.callback(self.child.close)

    def wait(self) -> None:
        """Until the command ends, or for --seconds from its first batch."""
        self._sampler = Sampler(socket.gethostname())
        self._sampler.begin()
        began, first_batch, next_save, seconds = time.monotonic(), None, 0.0, self._job.seconds
        while not self.child.has_ended(within=_TICK_SECONDS):
            now = time.monotonic()
            if not first_batch and any((self._local / FOLDER).glob("*.npz")):
                first_batch = now - _TICK_SECONDS
                self._note_commands()
            if seconds and first_batch and now >= first_batch + seconds:
                self.stop()
                return self._wait_for_last_saves()
            if seconds and not first_batch and began and now >= began + max(seconds, 60):
                began = 0
                note("No loader has given a batch yet. The --seconds begin when one does.")
            if now >= next_save:
                next_save = now + _NODE_SECONDS
                with suppress(OSError, UsageError):  # the last try says why
                    self._save_node()

    def stop(self) -> None:
        with suppress(OSError):
            (self._scratch / files.STOP).touch()

    def _wait_for_last_saves(self) -> None:
        patience = time.monotonic() + _LAST_SAVES_SECONDS
        while time.monotonic() < patience and not all(rank.is_last for rank in load_ranks(str(self._local), False)):
            time.sleep(0.1)

    def _save_node(self) -> None:
        storage.write(f"{self._folder}/{FOLDER}/{NODE_FILE}", self._sampler.so_far().model_dump_json())
        if storage.is_remote(self._folder):
            for path in (self._local / FOLDER).glob("*.npz"):
                storage.write(f"{self._folder}/{FOLDER}/{path.name}", path.read_bytes())

    def _note_commands(self) -> None:
        """A shell script's own command does not show the training script's arguments."""
        with suppress(psutil.Error):
            self._commands += [each.cmdline() for each in psutil.Process(self.child.pid).children(recursive=True)]

    def _script(self, name: str) -> list[str] | None:
        for words in self._commands:
            for place, word in enumerate(words):
                if os.path.basename(word) == name:
                    return without_secret_arguments([*["-m"] * (not name.endswith(".py")), *words[place:]])
        return None

    def results(self) -> WatchResults:
        self._save_node()
        notes = []
        if (fault := self._scratch / files.FAULT).exists():
            notes.append(f"The probe met a fault ({fault.read_text()}), and stopped recording in that process.")
        elif self.child.status and not any((self._local / FOLDER).glob("*.npz")):
            notes.append(f"The command failed, with status {self.child.status}, before any loader gave a batch.")
        if notes:
            run_folder.save_run(self._folder, self._run.model_copy(update={"notes": notes}))
        return run_folder.load_watched(self._folder, self._script)
