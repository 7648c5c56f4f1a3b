"""Prepare's two passes as Ray tasks: pieces into spools, spools into shards."""

import json
from collections.abc import Iterator
from contextlib import closing, suppress
from dataclasses import replace
from typing import Any

from feedbench.actors.contracts.checksums import FileSum, write_summed
from feedbench.actors.contracts.errors import UsageError
from feedbench.actors.contracts.names import Format
from feedbench.actors.contracts.secrets import redact
from feedbench.actors.prepare import tasks
from feedbench.actors.prepare.formats import WRITERS
from feedbench.actors.prepare.pieces import BadSample, FileRange, ReadTask, gather
from feedbench.actors.prepare.rows import Fields
from feedbench.actors.prepare.shards import Shard, Writing
from feedbench.actors.prepare.sources import folders
from feedbench.actors.prepare.sources.survey import Survey
from feedbench.actors.prepare.sources.unpacking import worth_unpacking
from feedbench.actors.prepare.spool import Bad, ReadConfig, SpoolStats
from feedbench.analysis.text import count
from feedbench.orchestrator.config.prepare_job import PrepareJob
from feedbench.orchestrator.console import note, progress_bar, say
from feedbench.orchestrator.prepare.sharding import cut_shards, shard_sizes
from feedbench.orchestrator.prepare.staging import Staging
from feedbench.orchestrator.prepare.task_runner import TaskRunner

SKIPPED_FILE = "skipped.jsonl"
WORK_VERSION = 3  # raised whenever pieces are cut or spooled otherwise, so that older unfinished work is not taken up
_SKIPS_SHOWN = 5


class Passes:
    def __init__(
        self, job: PrepareJob, staging: Staging, found: Survey, reading: ReadConfig, runner: TaskRunner
    ) -> None:
        self._job, self._staging, self._found, self._reading = job, staging, found, reading
        self._seq_len = job.seq_len if job.kind.is_packed else None
        self._most_units = job.limit and job.limit * (self._seq_len or 1)
        self._runner = runner
        self._spools: dict[str, SpoolStats] = {}
        self._labels: set[str] = set()
        self._skipped: list[dict[str, Any]] = []
        # Where each file is one sample and none may be skipped, the shards can be cut before anything is read.
        self._is_counted = not reading.skip_bad and all(part.reader is folders.read for part in found.parts)

    def read(self) -> None:
        if self._is_counted:
            self._count()
        else:
            self._spool(gather(self._unpacked(), self._found.piece_bytes))

    def _count(self) -> None:
        """Stands in for the first pass: what it would have found, from the files' sizes and labels alone."""
        files, fields = self._found.parts[: self._most_units], Fields(self._reading.wanted)
        counted = self._spools["files"] = SpoolStats([len(files)], sum(part.size for part in files))
        for described in {id(part.extra): part.extra for part in files}.values():
            if isinstance(described, dict) and "label" in self._job.kind.fields:
                with suppress(BadSample):  # the task that meets it reports it
                    counted.note_label(fields.label(described), 0)
        self._labels.update(counted.first_use)

    def _unpacked(self) -> list[FileRange]:
        parts, piece_bytes = self._found.parts, self._found.piece_bytes
        large = [] if self._most_units else worth_unpacking(parts, self._reading.wanted, piece_bytes)
        if large:
            say(f"Unpacking {count(len({parts[i].path for i in large}), 'file')}, to be read in parallel")
        calls = ((self._staging.work, index, parts[index], self._reading.wanted, piece_bytes) for index in large)
        split = dict(zip(large, self._runner.in_order(tasks.unpack_part, calls), strict=True))
        return [each for index, part in enumerate(parts) for each in split.get(index, [part])]

    def _read_pieces(self, pieces: list[ReadTask]) -> Iterator[tuple[str, SpoolStats]]:
        work, cores, most = self._staging.work, self._runner.cores, self._most_units
        reading = self._runner.share(replace(self._reading, threads=len(pieces) < cores))
        calls = ((work, str(index), piece, reading, most) for index, piece in enumerate(pieces))
        ended = None
        with closing(self._runner.in_order(tasks.read_piece, calls, sparingly=bool(most))) as results:
            for index, spooled in enumerate(results):
                name, (first, *others) = str(index), pieces[index]
                if first.continues and ended is not None and spooled.began != ended:  # it guessed wrong
                    name, piece = f"{index}-again", [replace(first, start=ended, exact=True), *others]
                    [spooled] = self._runner.in_order(tasks.read_piece, [(work, name, piece, reading, most)])
                ended = spooled.ended
                yield name, spooled

    def _spool(self, pieces: list[ReadTask]) -> None:
        units = lines_before = 0
        say(f"Reading the input in {count(len(pieces), 'piece')} on {count(self._runner.cores, 'core')}")
        with closing(self._read_pieces(pieces)) as results, progress_bar() as bar:  # type: ignore[type-var]
            step = bar.add_task("pieces read", total=len(pieces))
            for piece, (name, spooled) in zip(pieces, results, strict=False):
                room = self._most_units - units if self._most_units else float("inf")
                starts = []
                for part, lines in zip(piece, spooled.lines, strict=True):
                    starts.append(lines_before := lines_before if part.continues else 0)
                    lines_before += lines
                for bad in spooled.bad:
                    if bad.units_before < room:
                        self._reject(piece[bad.part], bad, starts[bad.part])
                self._labels.update(label for label, unit in spooled.first_use.items() if unit < room)
                self._spools[name] = spooled
                units += spooled.units
                bar.advance(step)
                if spooled.units >= room:
                    break

    def _reject(self, part: FileRange, bad: Bad, lines_before: int) -> None:
        if bad.whole_file or not self._reading.skip_bad:
            raise bad.error(part, lines_before)
        self._skipped.append({"file": redact(part.path), "at": bad.at(part, lines_before), "cause": redact(bad.cause)})
        if len(self._skipped) <= _SKIPS_SHOWN:
            say(f"skipped {bad.message(part, lines_before)}")

    def write(self, formats: list[Format], sizes: list[int] | None) -> tuple[dict[str, Any], dict[str, FileSum]]:
        """Write the shards and their indexes. Returns what the manifest says of the content, and the files.

        `sizes` are those of the shards in the formats that are kept, if any are.
        """
        work, new, per_sample = self._staging.work, self._staging.new, self._seq_len or 1
        units = sum(spooled.units for spooled in self._spools.values())
        samples = min(units, self._most_units or units) // per_sample
        if not samples:
            short = f"only {count(units, 'token')}, fewer than --seq-len {per_sample}" if units else "no usable sample"
            raise UsageError(f"the input holds {short}.")
        if self._seq_len and samples != self._job.limit and units % per_sample:
            note(
                f"The last {count(units % per_sample, 'token')} do not fill a sample of {per_sample}, and are left out."
            )
        total_bytes = sum(spooled.bytes for spooled in self._spools.values()) * samples * per_sample // units
        sizes = sizes or shard_sizes(samples, total_bytes, self._job.shards, self._job.shard_size)
        if sum(sizes) != samples:
            raise UsageError(
                f"the input now gives {count(samples, 'sample')}, and {self._staging.folder} holds {sum(sizes):,}, "
                "so no format can be added to it. Prepare it anew in another --output-dir."
            )
        classes = sorted(self._labels) if any(spooled.named_labels for spooled in self._spools.values()) else None
        spools = [(tasks.spool_path(work, name), spooled.batch_units) for name, spooled in self._spools.items()]

        writing = self._runner.share(Writing(new, formats, self._seq_len, classes, len(sizes)))
        calls: Iterator[tuple[Any, ...]] = ((work, shard, writing) for shard in cut_shards(sizes, spools, per_sample))
        if self._is_counted:
            calls = ((*call, self._files_of(call[1]), self._reading) for call in calls)
        say(f"Writing {count(len(sizes), 'shard')} of {', '.join(formats)}")
        with progress_bar() as bar:
            results = self._runner.in_order(tasks.make_shard_of_files if self._is_counted else tasks.make_shard, calls)
            written = list(bar.track(results, len(sizes), description="shards written"))
        files = {name: file for shard in written for name, file in shard.files.items()}
        texts = {SKIPPED_FILE: "".join(json.dumps(entry) + "\n" for entry in self._skipped)} if self._skipped else {}
        for name in formats:
            if index := WRITERS[name].index([shard.indexes[name] for shard in written]):
                texts[f"{name}/index.json"] = json.dumps(index)
        files |= {name: write_summed(f"{new}/{name}", text.encode()) for name, text in texts.items()}
        content = {
            "shard_samples": sizes,
            "skipped": len(self._skipped),
            "seq_len": self._seq_len,
            "classes": classes,
            "num_classes": len(classes) if classes else 1 + max(map(int, self._labels)) if self._labels else None,
        }
        return content, files

    def _files_of(self, shard: Shard) -> ReadTask:
        return self._found.parts[shard.first_id : shard.first_id + shard.samples]
