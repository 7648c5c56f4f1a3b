"""Prepare's two passes as Ray tasks: pieces into spools, spools into shards."""

import json
import uuid
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing
from itertools import islice
from typing import Any

from actors.contracts import storage
from actors.contracts.errors import UsageError
from actors.contracts.names import Format
from actors.contracts.secrets import redact
from actors.prepare import tasks
from actors.prepare.formats import WRITERS
from actors.prepare.pieces import Part
from actors.prepare.shards import Writing
from actors.prepare.sources.survey import Survey
from actors.prepare.sources.tables import read_arrow, read_parquet
from actors.prepare.spool import Bad, Reading, Spooled
from analysis.text import count
from orchestrator import nodes
from orchestrator.console import note, progress_bar, say
from orchestrator.prepare_job import PrepareJob
from orchestrator.sharding import cut_shards, shard_sizes
from orchestrator.staging import Staging

SKIPPED_FILE = "skipped.jsonl"
_SKIPS_SHOWN = 5


class Passes:
    def __init__(self, job: PrepareJob, staging: Staging, found: Survey) -> None:
        self._job, self._staging, self._pieces = job, staging, found.pieces
        self._seq_len = job.seq_len if job.modality == "tokens" else None
        self._most_units = job.limit and job.limit * (self._seq_len or 1)
        self._spools: list[Spooled] = []
        self._labels: set[str] = set()
        self._skipped: list[dict[str, Any]] = []

        storage.write(probe := f"{staging.work}/probes/{uuid.uuid4().hex}", "")
        local_inputs = [file.path for file in found.files[:1] if file.path.startswith("/")]
        workers = [node for node in nodes.alive() if node.cpus]
        blind = nodes.unreachable(workers, [probe, *local_inputs])
        self._nodes = [node for node in workers if node.id not in blind]
        if not self._nodes:
            raise UsageError(
                f"no node with a CPU can see {next(iter(blind.values()), probe)}. "
                "Put the input and --output-dir on storage that the nodes share."
            )
        if blind:
            note(f"{count(len(blind), 'node')} cannot see {next(iter(blind.values()))}, and will take no part.")
        self.cores = sum(node.cpus for node in self._nodes)

    def _in_order(self, task: Callable[..., Any], calls: Iterable[tuple[Any, ...]], ahead: int) -> Iterator[Any]:
        """The results of a task's calls. The number in flight doubles from `ahead`, up to what keeps the cores busy."""
        import ray

        selector = {"ray.io/node-id": f"in({','.join(node.id for node in self._nodes)})"}
        remote = ray.remote(task).options(label_selector=selector, scheduling_strategy="SPREAD")
        waiting, running = iter(calls), deque[Any]()
        try:
            while True:
                running.extend(remote.remote(*call) for call in islice(waiting, max(ahead - len(running), 0)))
                if not running:
                    return
                yield ray.get(running.popleft())
                ahead = min(2 * ahead, (1 if self._most_units else 8) * self.cores)
        except ray.exceptions.RayTaskError as error:
            raise error.cause from None
        finally:  # none may still be writing when the folder is published or used again
            for result in running:
                ray.cancel(result, force=True)
            ray.wait(list(running), num_returns=len(running), timeout=30)

    def read(self, reading: Reading) -> None:
        import ray

        shared = ray.put(reading)
        calls = ((self._staging.work, i, piece, shared, self._most_units) for i, piece in enumerate(self._pieces))
        results = self._in_order(tasks.read_piece, calls, 1 if self._most_units else 8 * self.cores)
        units = lines_before = 0
        say(f"Reading the input in {count(len(self._pieces), 'piece')} on {count(self.cores, 'core')}")
        with closing(results), progress_bar() as bar:  # type: ignore[type-var]
            step = bar.add_task("pieces read", total=len(self._pieces))
            for piece, spooled in zip(self._pieces, results, strict=False):
                room = self._most_units - units if self._most_units else float("inf")
                starts = []
                for part, lines in zip(piece, spooled.lines, strict=True):
                    starts.append(lines_before := lines_before if part.start else 0)
                    lines_before += lines
                for bad in spooled.bad:
                    if bad.units_before < room:
                        self._reject(piece[bad.part], bad, starts[bad.part])
                self._labels.update(label for label, unit in spooled.first_use.items() if unit < room)
                self._spools.append(spooled)
                units += spooled.units
                bar.advance(step)
                if spooled.units >= room:
                    break

    def _reject(self, part: Part, bad: Bad, lines_before: int) -> None:
        unit = "row" if part.reader in (read_parquet, read_arrow) or part.extra is not None else "line"
        place = f"{unit} {lines_before + bad.place}" if isinstance(bad.place, int) else bad.place
        message = f"{part.path}{f', {place}' if place else ''}: {bad.cause.rstrip('.')}."
        if bad.whole_file:
            raise UsageError(f"cannot read {message}")
        if self._job.on_bad_sample == "fail":
            raise UsageError(f"{message}\nMend it, or pass --on-bad-sample skip to list such samples and go on.")
        self._skipped.append({"file": redact(part.path), "at": place, "cause": redact(bad.cause)})
        if len(self._skipped) <= _SKIPS_SHOWN:
            say(f"skipped {message}")

    def write(self, formats: list[Format]) -> dict[str, Any]:
        """Write the shards and their indexes. Returns what the manifest says of the content."""
        work, new, per_sample = self._staging.work, self._staging.new, self._seq_len or 1
        units = sum(spooled.units for spooled in self._spools)
        samples = min(units, self._most_units or units) // per_sample
        if not samples:
            short = f"only {count(units, 'token')}, fewer than --seq-len {per_sample}" if units else "no usable sample"
            raise UsageError(f"the input holds {short}.")
        if self._seq_len and samples != self._job.limit and units % per_sample:
            note(
                f"The last {count(units % per_sample, 'token')} do not fill a sample of {per_sample}, and are left out."
            )
        total_bytes = sum(spooled.bytes for spooled in self._spools) * samples * per_sample // units
        sizes = shard_sizes(samples, total_bytes, self._job.shards, self._job.shard_size)
        classes = sorted(self._labels) if any(spooled.named_labels for spooled in self._spools) else None
        spools = [(tasks.spool_path(work, i), spooled.batch_units) for i, spooled in enumerate(self._spools)]

        import ray

        writing = ray.put(Writing(new, formats, self._seq_len, classes))
        calls = ((work, shard, writing) for shard in cut_shards(sizes, spools, per_sample))
        say(f"Writing {count(len(sizes), 'shard')} of {', '.join(formats)}")
        with progress_bar() as bar:
            results = self._in_order(tasks.make_shard, calls, 8 * self.cores)
            written = list(bar.track(results, len(sizes), description="shards written"))
        for name in formats:
            if index := WRITERS[name].index([shard[name] for shard in written]):
                storage.write(f"{new}/{name}/index.json", json.dumps(index))
        for entry in storage.children(new):
            if entry.startswith("."):  # a killed writer's scratch folder
                storage.remove(f"{new}/{entry}")
        if self._skipped:
            storage.write(f"{new}/{SKIPPED_FILE}", "".join(json.dumps(entry) + "\n" for entry in self._skipped))
        return {
            "shard_samples": sizes,
            "skipped": len(self._skipped),
            "seq_len": self._seq_len,
            "classes": classes,
            "num_classes": len(classes) if classes else 1 + max(map(int, self._labels)) if self._labels else None,
        }
