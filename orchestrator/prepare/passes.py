"""Prepare's two passes as Ray tasks: pieces into spools, spools into shards."""

import json
import math
import random
import time
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import closing, suppress
from dataclasses import replace
from typing import Any

from feedbench.actors.contracts import storage
from feedbench.actors.contracts.checksums import FileSum, write_summed
from feedbench.actors.contracts.errors import UsageError
from feedbench.actors.contracts.names import Format
from feedbench.actors.contracts.secrets import redact
from feedbench.actors.modalities.chat import Chat
from feedbench.actors.prepare import recode, tasks
from feedbench.actors.prepare.formats import WRITERS
from feedbench.actors.prepare.pieces import NO_LABEL, BadSample, FileRange, ReadTask, gather
from feedbench.actors.prepare.rows import Fields
from feedbench.actors.prepare.shards import Shard, SpoolSlice, Writing, Written, join_files, spooled_batches
from feedbench.actors.prepare.sources import folders, plain_text, tars
from feedbench.actors.prepare.sources.survey import Survey
from feedbench.actors.prepare.sources.unpacking import worth_unpacking
from feedbench.actors.prepare.spool import Bad, ReadConfig, SpoolStats, checked_batches
from feedbench.analysis.text import count, listed
from feedbench.analysis.text import size as size_in_words
from feedbench.orchestrator.config.prepare_job import PrepareJob
from feedbench.orchestrator.console import note, progress_bar, say
from feedbench.orchestrator.prepare import drawing
from feedbench.orchestrator.prepare.labels import Classes, classes_of, in_words, merged_splits
from feedbench.orchestrator.prepare.room import Room, from_its_beginning, is_one_long_stream
from feedbench.orchestrator.prepare.sharding import cut_shards, shard_sizes, shuffled_runs
from feedbench.orchestrator.prepare.staging import Staging
from feedbench.orchestrator.prepare.task_runner import TaskRunner

SKIPPED_FILE = "skipped.jsonl"
WORK_VERSION = 5  # raised whenever pieces are cut or spooled otherwise, so that older unfinished work is not taken up
_SKIPS_SHOWN = 5
_PICTURES_TRIED = 64
_REMOTE_BATCH_BYTES = 256 << 10


class Passes:
    def __init__(
        self, job: PrepareJob, staging: Staging, found: Survey, reading: ReadConfig, runner: TaskRunner, room: Room
    ) -> None:
        self._job, self._staging, self._found, self._reading = job, staging, found, reading
        self._seq_len = job.seq_len if job.kind.is_packed else None
        self._most_units = job.limit and job.limit * (self._seq_len or 1)
        self._runner, self._room, self._parts = runner, room, found.parts
        self._spools: dict[str, SpoolStats] = {}
        self._began = time.perf_counter()
        self._full_units: float | None = None  # in all of the input, as far as a part of it shows
        self._labels: set[str] = set()
        self._classes: Classes | None = None
        self._skipped: list[dict[str, Any]] = []
        self._other_files: list[tuple[FileRange, Bad]] = []
        self._is_listed = all(part.reader in (folders.read, plain_text.read_whole) for part in found.parts)
        # Where each file is one sample and none may be skipped, the shards can be cut before anything is read.
        self._is_counted = not reading.skip_bad and all(part.reader is folders.read for part in found.parts)
        self._may_shuffle = job.shuffle or (job.shuffle is None and "label" in job.kind.fields)
        self._draws = bool(job.limit and self._may_shuffle and not self._is_listed and drawing.can_draw(found.parts))
        if self._may_shuffle and storage.is_remote(staging.work):  # from there only whole batches are read
            self._reading = replace(reading, batch_bytes=_REMOTE_BATCH_BYTES)

    def read(self) -> None:
        if self._is_listed:
            self._choose_from_the_listing()
        elif self._draws:
            self._parts = drawing.files_in_random_order(self._parts, self._job.seed)
        elif self._job.limit and drawing.lists_rows(self._parts):
            self._parts = drawing.spread_rows_first(self._parts, self._job.limit, self._job.seed)
        elif self._job.limit and self._may_shuffle:
            note("--limit takes the first samples of this source, so if it is sorted they are no fair sample.")
        if self._is_counted:
            self._spools["files"] = counted = self._count(self._parts)
            self._labels.update(counted.first_use)
        else:
            pieces = gather(self._unpacked(), self._found.piece_bytes)
            self._spool(pieces)
            if not self._classes and self._settle_classes(self._spools.values()).strays:
                self._spool(pieces)
            self._leave_out_other_files()
        if not (self._classes and self._classes.are_folders) and not self._is_listed:
            for message in filter(None, [merged_splits(redact(part.path) for part in self._found.parts)]):
                note(message)

    def _choose_from_the_listing(self) -> None:
        strays = self._settle_classes([self._count(self._parts)]).strays
        parts = [part for part in self._parts if not strays or self._label_of(part.extra) not in strays]
        if not self._seq_len:
            self._full_units = len(parts)
        if limit := self._job.limit:  # the others stand by, for bad ones and for tokens
            parts = drawing.spread_first(parts, limit, self._job.seed)[: limit if self._is_counted else None]
        self._parts = parts

    def _label_of(self, described: Any, fields: Fields | None = None) -> int | str | None:
        if isinstance(described, dict) and "label" in self._job.kind.fields:
            with suppress(BadSample):  # the task that meets it reports it
                return (fields or Fields(self._reading.wanted)).label(described)
        return None

    def _count(self, files: list[FileRange]) -> SpoolStats:
        """Stands in for the first pass: what it would have found, from the files' sizes and labels alone."""
        counted, fields = SpoolStats([len(files)], sum(part.size for part in files)), Fields(self._reading.wanted)
        times = Counter(id(part.extra) for part in files)
        for key, described in {id(part.extra): part.extra for part in files}.items():
            if (label := self._label_of(described, fields)) is not None:
                counted.note_label(label, 0, times[key])
        counted.label_fields = fields.label_fields
        return counted

    def _settle_classes(self, spools: Iterable[SpoolStats]) -> Classes:
        counts = Counter[str]()
        for spooled in spools:
            counts.update(spooled.label_counts)
        self._classes = classes_of(counts, self._job.label_field)
        self._reading = replace(self._reading, strays=self._classes.strays)
        for message in self._classes.notes:
            note(message)
        return self._classes

    def _leave_out_other_files(self) -> None:
        """Where the labels are no folders, these are samples that lack their image."""
        if not (self._classes and self._classes.are_folders):
            for part, bad in self._other_files:
                name = str(bad.place).removeprefix("member ")
                if self._job.label_field != NO_LABEL and folders.is_metadata(name):
                    raise UsageError(
                        f"{redact(part.path)} holds the table {name}, which is not read within a tar. Unpack "
                        "the archive."
                    )
            for part, bad in self._other_files:
                self._reject(part, replace(bad, no_image=False, has_sound_neighbours=bool(self._labels)), 0)
        elif self._other_files:
            names = listed((str(bad.place).removeprefix("member ") for _, bad in self._other_files), 3)
            note(f"Left out {count(len(self._other_files), 'file')} of other kinds: {names}")

    def _unpacked(self) -> list[FileRange]:
        parts, piece_bytes = self._parts, self._found.piece_bytes
        large = [] if self._job.limit else worth_unpacking(parts, self._reading.wanted, piece_bytes)
        if large:
            say(f"Unpacking {count(len({parts[i].path for i in large}), 'file')}, to be read in parallel")
        calls = ((self._staging.work, index, parts[index], self._reading.wanted, piece_bytes) for index in large)
        split = dict(zip(large, self._runner.in_order(tasks.unpack_part, calls), strict=True))
        return [each for index, part in enumerate(parts) for each in split.get(index, [part])]

    def _read_pieces(self, pieces: list[ReadTask]) -> Iterator[tuple[str, SpoolStats]]:
        work, cores, most = self._staging.work, self._runner.cores, None if self._draws else self._most_units
        again = "-without-strays" if self._reading.strays else ""
        reading = self._runner.share(replace(self._reading, threads=len(pieces) < cores))
        calls = ((work, f"{index}{again}", piece, reading, most) for index, piece in enumerate(pieces))
        ended = None
        with closing(self._runner.in_order(tasks.read_piece, calls, sparingly=bool(self._job.limit))) as results:
            for index, spooled in enumerate(results):
                name, (first, *others) = f"{index}{again}", pieces[index]
                if first.continues and ended is not None and spooled.began != ended:  # it guessed wrong
                    name, piece = f"{name}-again", [replace(first, start=ended, exact=True), *others]
                    [spooled] = self._runner.in_order(tasks.read_piece, [(work, name, piece, reading, most)])
                ended = spooled.ended
                yield name, spooled

    def _spool(self, pieces: list[ReadTask]) -> None:
        units = lines_before = read = spooled_bytes = 0
        self._spools, self._labels, self._skipped, self._other_files = {}, set(), [], []
        total = sum(part.size for piece in pieces for part in piece)
        if pieces and is_one_long_stream(pieces[0][0], self._found.piece_bytes) and not self._job.limit:
            first, size = from_its_beginning(pieces[0][0], replace(self._reading, skip_bad=False))
            self._project(first.bytes, first.units, total / size)
        say(f"Reading the input in {count(len(pieces), 'piece')} on {count(self._runner.cores, 'core')}")
        with closing(self._read_pieces(pieces)) as results, progress_bar() as bar:  # type: ignore[type-var]
            step = bar.add_task("pieces read", total=len(pieces))
            for number, (piece, (name, spooled)) in enumerate(zip(pieces, results, strict=False), 1):
                room = self._most_units - units if self._most_units and not self._draws else float("inf")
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
                read, spooled_bytes = read + sum(part.size for part in piece), spooled_bytes + spooled.bytes
                is_whole = self._draws or spooled.units < (self._most_units or math.inf)
                if is_whole and read and (self._seq_len or not self._is_listed):
                    self._full_units = units * total / read
                bar.advance(step)
                if spooled.units >= room or number == len(pieces):
                    break
                if self._draws and units >= (self._most_units or 0) and read >= drawing.ENOUGH_BYTES:
                    if not (pieces[number][0].continues and self._labels):  # a file may be sorted by class
                        note(f"The sample is drawn from {size_in_words(read)} of the {size_in_words(total)}.")
                        break
                elif not self._draws and not self._room.is_told:
                    self._project(spooled_bytes, units, total / max(read, 1))
        if self._job.limit and not self._full_units and pieces and drawing.can_draw(pieces[0]):
            first, size = from_its_beginning(pieces[0][0], self._reading)  # the limit cut the first piece short
            self._full_units = first.units and first.units * total / min(size, pieces[0][0].size)

    def _project(self, spooled_bytes: int, units: int, times: float) -> None:
        if units:
            times = min(times, (self._most_units or math.inf) / units)
            samples = units * times / (self._seq_len or 1)
            if not self._job.layout.recodes:  # whose size is known only once some pictures are
                self._room.expect(spooled_bytes * times, samples, spooled_bytes * times, is_exact=False)

    def _reject(self, part: FileRange, bad: Bad, lines_before: int) -> None:
        if bad.no_image and not any(each.label_fields for each in self._spools.values()):
            self._other_files.append((part, bad))
            return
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
        spooled_bytes = sum(spooled.bytes for spooled in self._spools.values())
        total_bytes = spooled_bytes * samples * per_sample // units
        layout, stored_bytes = self._job.layout, total_bytes
        if layout.recodes:
            stored_bytes = recode.recoded_bytes(layout, self._some_pictures(), samples, total_bytes)
        self._room.expect(stored_bytes, samples, 0 if self._is_counted else spooled_bytes, is_exact=not layout.recodes)
        sizes = sizes or shard_sizes(samples, stored_bytes, self._job.shards, self._job.shard_size)
        if sum(sizes) != samples:
            raise UsageError(
                f"the input now gives {count(samples, 'sample')}, and {self._staging.folder} holds {sum(sizes):,}, "
                "so no format can be added to it. Prepare it anew in another --output-dir."
            )
        classes, numbers = self._numbered()
        shuffles = bool(
            self._job.shuffle or (self._may_shuffle and len(classes or set(numbers.values()) or self._labels) > 1)
        )
        seed, runs = self._job.seed if shuffles and not self._is_counted else None, iter([(0, samples)])
        if shuffles and self._is_counted:
            random.Random(self._job.seed).shuffle(self._parts)
        elif shuffles:
            runs = shuffled_runs(units // per_sample if self._draws else samples, sizes, total_bytes, self._job.seed)
        spools = [(tasks.spool_path(work, name), spooled.batch_units) for name, spooled in self._spools.items()]

        writing = self._runner.share(Writing(new, formats, self._seq_len, numbers, len(sizes), seed, layout))
        calls: Iterator[tuple[Any, ...]] = (
            (work, shard, writing) for shard in cut_shards(sizes, spools, per_sample, runs)
        )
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
                texts[f"{name}/{WRITERS[name].index_name}"] = json.dumps(index)
            if whole := WRITERS[name].joined_as:
                parts = [file for file in files if file.startswith(f"{name}/")]
                files = {file: each for file, each in files.items() if not file.startswith(f"{name}/")}
                [files[f"{name}/{whole}"]] = self._runner.in_order(join_files, [(new, parts, f"{name}/{whole}")])
        files |= {name: write_summed(f"{new}/{name}", text.encode()) for name, text in texts.items()}
        self._tell_of_labels(written, classes)
        chat = self._reading.chat or Chat()
        if chat_fields := {name for spooled in self._spools.values() for name in spooled.chat_fields}:
            note(f"The conversations in {listed(map(repr, sorted(chat_fields)))} are {chat.in_words}.")
        full_samples = round((self._full_units or 0) / per_sample)
        content = {
            "prepare_seconds": self._seconds_by_format(written),
            "loss": recode.loss_of([shard.changes for shard in written]),
            "full_samples": max(full_samples, samples) if samples == self._job.limit and full_samples else None,
            "shuffled": shuffles,
            "chat_rendering": ("template" if chat.template else "plain") if chat_fields else None,
            "shard_samples": sizes,
            "skipped": len(self._skipped),
            "seq_len": self._seq_len,
            "classes": classes,
            "num_classes": len(classes)
            if classes
            else 1 + max(numbers.values() or map(int, self._labels))
            if self._labels
            else None,
        }
        return content, files

    def _seconds_by_format(self, written: list[Written]) -> dict[str, float]:
        """Less the other formats' writers, and the measuring of a loss, which takes no longer on more data."""
        busy = sum(each.seconds for each in written) + sum(each.seconds for each in self._spools.values())
        # The tasks' own count holds the work of a prepare that was broken off.
        scale = max((time.perf_counter() - self._began) / busy, 1 / self._runner.cores)
        own = {name: sum(each.format_seconds[name] for each in written) for name in written[0].format_seconds}
        shared = busy - sum(own.values()) - sum(each.changes.measuring_seconds for each in written)
        return {name: round(scale * (shared + seconds), 3) for name, seconds in sorted(own.items())}

    def _some_pictures(self) -> list[bytes]:
        """Drawn at random, since a regular step may keep to one kind."""
        rng = random.Random(0)
        if self._is_counted:
            files = rng.sample(self._parts, min(len(self._parts), _PICTURES_TRIED))
            batches = checked_batches(files, self._reading, SpoolStats())
        else:
            whole = [
                SpoolSlice(tasks.spool_path(self._staging.work, name), batch, 0, units)
                for name, spooled in self._spools.items()
                for batch, units in enumerate(spooled.batch_units)
            ]
            drawn = rng.choices(whole, [each.stop for each in whole], k=_PICTURES_TRIED)
            batches = spooled_batches(
                [each._replace(start=(row := rng.randrange(each.stop)), stop=row + 1) for each in drawn]
            )
        return [data for batch in batches for data in batch["image"].to_pylist()]

    def _numbered(self) -> tuple[list[str] | None, dict[str, int]]:
        """The classes' names, and the number for each stored label that is not one."""
        if not any(spooled.named_labels for spooled in self._spools.values()):
            return None, {}
        folders = self._classes.names if self._classes else {}
        names = {label: folders.get(label, label) for label in self._labels}
        numbers = {name: number for number, name in enumerate(sorted(set(names.values())))}
        return list(numbers) if any(numbers) else None, {label: numbers[name] for label, name in names.items()}

    def _tell_of_labels(self, written: list[Written], classes: list[str] | None) -> None:
        counts, fields = Counter[int](), {name for spooled in self._spools.values() for name in spooled.label_fields}
        for shard in written:
            counts.update(shard.label_counts)
        are_several_tars = len({part.path for part in self._parts if part.reader is tars.read}) > 1
        if classes or fields:
            say(in_words(counts, classes, fields))
        elif counts and self._job.label_field != NO_LABEL:
            note(
                "No labels were found, in fields or as class folders, so every image is of class 0. See --label-field."
                + (" If each tar is a class, give --label-field folder." if are_several_tars else "")
            )

    def _files_of(self, shard: Shard) -> ReadTask:
        return self._parts[shard.first_id : shard.first_id + shard.samples]
