"""`prepare`: everything that can be checked is checked, then Ray tasks build the data set."""

import hashlib
import os
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from feedbench.actors.contracts import storage
from feedbench.actors.contracts.checksums import FileSum, write_summed
from feedbench.actors.contracts.errors import UsageError
from feedbench.actors.contracts.manifest import MANIFEST_FILE, Manifest, Prepared, TokenizerInfo, entry_of
from feedbench.actors.contracts.names import FORMATS, Format
from feedbench.actors.contracts.secrets import redact
from feedbench.actors.modalities.chat import Chat
from feedbench.actors.prepare import sample
from feedbench.actors.prepare.pieces import FieldSpec
from feedbench.actors.prepare.sources import plain_text
from feedbench.actors.prepare.sources.survey import Survey, survey
from feedbench.actors.prepare.spool import ReadConfig
from feedbench.actors.prepare.tokenizer import DEFAULT_TOKENIZER, save_tokenizer, settle_tokenizer, tokenizer_file
from feedbench.analysis.text import count, fidelity_in_words, listed, size
from feedbench.orchestrator.config.paths import lasting
from feedbench.orchestrator.config.prepare_job import DEFAULT_INPUT, PrepareJob, has_default_input
from feedbench.orchestrator.console import note, say
from feedbench.orchestrator.prepare import data_lock, integrity, ownership
from feedbench.orchestrator.prepare.lineage import lineage
from feedbench.orchestrator.prepare.passes import SKIPPED_FILE, WORK_VERSION, Passes
from feedbench.orchestrator.prepare.publishing import Change
from feedbench.orchestrator.prepare.room import Room
from feedbench.orchestrator.prepare.staging import Staging
from feedbench.orchestrator.prepare.task_runner import task_runner


@dataclass(frozen=True)
class _Scope:
    """What a prepare does to the data set that is there, by its top-level entries."""

    current: Prepared | None
    formats: list[Format]  # to be written
    kept: set[str]
    replaces: bool

    @property
    def outdated(self) -> list[str]:
        files = self.current.manifest.files if self.current else {}
        return [name for name in files if entry_of(name) not in self.kept]

    @property
    def entries(self) -> set[str]:
        """Those that are written or removed."""
        return {*self.formats, *map(entry_of, self.outdated)}


def prepare(job: PrepareJob, use_sample: bool = False) -> Prepared:
    started = time.perf_counter()
    output_dir = lasting(job.output_dir)
    inputs = job.input or ([DEFAULT_INPUT] if has_default_input() and not use_sample else [])
    if not inputs and job.shuffle is None:  # the built-in sample is drawn at random
        job = job.model_copy(update={"shuffle": False})
    wanted = FieldSpec(job.modality, job.text_field, job.label_field, job.image_field)
    found = survey(inputs, wanted, output_dir)
    staging = Staging(f"{output_dir}/{job.name or job.modality}")
    if inside := _first_in_output([file.path for file in found.files], staging):
        raise UsageError(f"the input {inside} lies where the output would go. Choose another --output-dir.")
    for message in found.notes:
        note(message)

    with staging.locked(), staging.giving_room_back():
        current = staging.current()
        if not inputs and current and not current.manifest.built_in_sample:
            raise UsageError(
                f"there is no ./{DEFAULT_INPUT}, and the built-in sample would replace the data in {current.folder}. "
                "Give --input, or another --output-dir."
            )
        with storage.scratch_folder() as scratch:
            tokenizer = _fetch_tokenizer(job, bool(inputs), staging, current, scratch)
            tokenizer_files = {path.name: path.read_bytes() for path in scratch.iterdir()}
        chat = Chat.of(tokenizer_files)
        fingerprint = _fingerprint(job, found, tokenizer, chat)
        scope = _scope(job, current, fingerprint)
        if current and not scope.entries:
            integrity.mark_verified(current)
            say(f"{current.folder} is up to date: {_summary(current.manifest)}")
            return current
        _refuse_harm(staging.folder, scope)
        if scope.outdated:
            with data_lock.changing(staging.folder):
                pass  # refused now, and not only after hours of work

        staging.begin(f"{WORK_VERSION} {fingerprint} {sorted(scope.formats)}", scope.formats, afresh=job.force)
        if not inputs:
            note(f"No --input and no ./{DEFAULT_INPUT}: preparing the built-in sample of generated {job.modality}.")
            with storage.writable(f"{staging.work}/sample") as folder:
                sample.write_sample(job.modality, folder)
            found = survey([f"{staging.work}/sample"], wanted, staging.new)
        tokenizer_json = tokenizer_files["tokenizer.json"] if job.kind.is_packed else None

        reading = ReadConfig(wanted, job.on_bad_sample == "skip", tokenizer, tokenizer_json, chat)
        room = Room(staging.work, scope.formats, len(job.kind.fields), job.compression != "none")
        with task_runner(staging.work, [file.path for file in found.files[:1]], job.node_timeout) as runner:
            passes = Passes(job, staging, found, reading, runner, room)
            passes.read()
            sizes = current.manifest.shard_samples if current and not scope.replaces else None
            content, files = passes.write(scope.formats, sizes)
        for name, data in tokenizer_files.items():
            files[f"tokenizer/{name}"] = write_summed(f"{staging.new}/tokenizer/{name}", data)
        files = {name: file for name, file in files.items() if entry_of(name) not in scope.kept}
        content |= lineage(job, found.files, content) if inputs else {"source": f"built-in {job.modality}"}
        if current and not scope.replaces:
            content["prepare_seconds"] = dict(
                sorted((content["prepare_seconds"] | current.manifest.prepare_seconds).items())
            )
        manifest = Manifest(
            modality=job.modality,
            fingerprint=fingerprint,
            inputs=[redact(text.encode(errors="replace").decode()) for text in inputs],
            settings=job.model_dump(exclude={"modality", "input", *job.tagged("incidental")}),
            built_in_sample=not inputs,
            tokenizer=tokenizer,
            **_files_and_checksums(scope, files),
            **content,
        )
        _refuse_harm(staging.folder, scope)  # hours may have passed
        written = {name: file.size for name, file in files.items()}
        change = Change(written=written, outdated=scope.outdated, replaces=scope.replaces)
        staging.publish(manifest, change, "" if job.force else " The finished work is kept.")

    if manifest.skipped:
        note(f"Skipped {count(manifest.skipped, 'bad sample')}, all listed in {staging.folder}/{SKIPPED_FILE}.")
    say(f"Prepared {staging.folder} in {time.perf_counter() - started:.1f} s: {_summary(manifest)}")
    return Prepared(folder=staging.folder, manifest=manifest)


def _summary(manifest: Manifest) -> str:
    return (
        f"{count(manifest.samples, 'sample')} in {count(len(manifest.shard_samples), 'shard')} "
        f"{'in random order ' if manifest.shuffled else ''}as {', '.join(manifest.formats)} "
        f"({size(sum(manifest.files.values()))})"
        + (f", {fidelity_in_words(manifest.loss)}" if manifest.layout.recodes or manifest.loss else "")
    )


def _scope(job: PrepareJob, current: Prepared | None, fingerprint: str) -> _Scope:
    present = current.manifest.formats if current else []
    if not current or current.manifest.fingerprint != fingerprint:
        if dropped := [name for name in present if name not in job.formats]:
            note(f"The input or the settings changed, so the old {listed(dropped)} shards will go too.")
        return _Scope(current, list(dict.fromkeys(job.formats)), set(), replaces=True)
    kept = set() if job.force else _intact_entries(current)
    formats = [name for name in FORMATS if name in job.formats + present and name not in kept]
    return _Scope(current, formats, kept, replaces=job.force)


def _intact_entries(data: Prepared) -> set[str]:
    manifest = data.manifest
    say(f"Verifying {count(len(manifest.files), 'file')} in {data.folder} ({size(sum(manifest.files.values()))})")
    if unsummed := sorted({entry_of(name) for name in manifest.files if name not in manifest.checksums}):
        note(f"There are no checksums for {listed(unsummed)}, so only sizes are compared. --force writes them.")
    corrupt = integrity.corrupt_files(data, manifest.entries, only_touched=False)
    damaged = set(map(entry_of, corrupt))
    if corrupt:
        note(f"Gone or changed: {listed(corrupt, 3)}. So {listed(sorted(damaged))} must be written again.")
    return manifest.entries - damaged


def _refuse_harm(folder: str, scope: _Scope) -> None:
    ownership.refuse_unfit_folders(folder, scope.entries)
    ownership.refuse_foreign_files(folder, scope.current, None if scope.replaces else {*scope.entries, MANIFEST_FILE})


def _files_and_checksums(scope: _Scope, written: dict[str, FileSum]) -> dict[str, Any]:
    sizes = {name: file.size for name, file in written.items()}
    checksums = {name: file.checksum for name, file in written.items()}
    if scope.current:
        old = scope.current.manifest
        sizes |= {name: length for name, length in old.files.items() if entry_of(name) in scope.kept}
        checksums |= {name: checksum for name, checksum in old.checksums.items() if entry_of(name) in scope.kept}
    return {"files": dict(sorted(sizes.items())), "checksums": dict(sorted(checksums.items()))}


def _first_in_output(paths: list[str], staging: Staging) -> str | None:
    places = [staging.folder, staging.work, *ownership.linked_formats(staging.folder).values()]
    return ownership.first_inside(paths, places)


def _fetch_tokenizer(
    job: PrepareJob, real: bool, staging: Staging, current: Prepared | None, folder: Path
) -> TokenizerInfo | None:
    if not job.kind.has_tokenizer:
        return None
    name = job.tokenizer or (DEFAULT_TOKENIZER if real else "built-in")
    saved = current.manifest.tokenizer if current else None
    file = tokenizer_file(name)
    if file:  # it may be the data set's own copy
        is_saved = current is not None and os.path.realpath(file) == current.tokenizer_file
    else:  # no need to ask the hub again
        is_saved = saved is not None and saved.name == name and not os.path.exists(os.path.expanduser(name))
    if current and saved and is_saved and not integrity.corrupt_files(current, ["tokenizer"], only_touched=False):
        for path in current.manifest.files:
            if entry_of(path) == "tokenizer":
                (folder / os.path.basename(path)).write_bytes(storage.read(f"{current.folder}/{path}"))
    elif file and _first_in_output([os.path.abspath(file)], staging):
        raise UsageError(
            f"--tokenizer {name} lies where the output would go, and is not as prepare wrote it. "
            "Copy it to another folder, and name that."
        )
    elif job.tokenizer or real:
        save_tokenizer(name, folder)
    else:
        sample.write_tokenizer(folder)
    return settle_tokenizer(name, folder)


def _fingerprint(job: PrepareJob, found: Survey, tokenizer: TokenizerInfo | None, chat: Chat) -> str:
    settings: tuple[Any, ...] = (
        (job.modality, job.shards, job.shard_size, job.limit, job.text_field, job.on_bad_sample),
        job.kind.is_packed and job.seq_len,
        tokenizer and (tokenizer.digest, tokenizer.end_of_text),
    )
    if job.shuffle or job.seed or chat.template or (found.files and "image" in job.kind.fields):
        settings += (job.shuffle, job.seed, job.label_field, job.image_field, chat)
    if job.layout.flags:
        settings += (job.layout.flags,)
    digest = hashlib.sha256(ascii(settings).encode())
    if any(part.reader is plain_text.read_whole for part in found.parts):
        digest.update(b"by file")
    for file in found.files or sample.SAMPLE_VERSION:
        digest.update(ascii(file).encode())
    return digest.hexdigest()
