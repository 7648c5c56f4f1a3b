"""`prepare`: everything that can be checked is checked, then Ray tasks build the data set."""

import hashlib
import os
import tempfile
import time
from pathlib import Path

from actors.contracts import storage
from actors.contracts.errors import UsageError
from actors.contracts.manifest import Manifest, Prepared, TokenizerInfo
from actors.contracts.secrets import redact
from actors.prepare import sample
from actors.prepare.pieces import Wanted
from actors.prepare.sources.survey import Survey, survey
from actors.prepare.spool import Reading
from actors.prepare.tokenizer import DEFAULT_TOKENIZER, save_tokenizer, settle_tokenizer
from analysis.text import count, listed, size
from orchestrator import cluster
from orchestrator.console import note, say
from orchestrator.passes import SKIPPED_FILE, WORK_VERSION, Passes
from orchestrator.prepare_job import DEFAULT_INPUT, PrepareJob, has_default_input
from orchestrator.settings import lasting
from orchestrator.staging import Staging


def prepare(job: PrepareJob, use_sample: bool = False) -> Prepared:
    started = time.perf_counter()
    output_dir = lasting(job.output_dir)
    inputs = job.input or ([DEFAULT_INPUT] if has_default_input() and not use_sample else [])
    wanted = Wanted(job.modality, job.text_field)
    found = survey(inputs, wanted, output_dir)
    staging = Staging(f"{output_dir}/{job.modality}")
    _refuse_overlap(found, staging)
    for message in found.notes:
        note(message)

    with staging.locked(), tempfile.TemporaryDirectory(prefix="feedbench-") as scratch:
        current = staging.current()
        if not inputs and current and not current.manifest.built_in_sample:
            raise UsageError(
                f"there is no ./{DEFAULT_INPUT}, and the built-in sample would replace the data in {current.folder}. "
                "Give --input, or another --output-dir."
            )
        tokenizer = _fetch_tokenizer(job, bool(inputs), current, Path(scratch))
        fingerprint = _fingerprint(job, found, tokenizer)
        same = current if current and current.manifest.fingerprint == fingerprint else None
        formats = job.formats
        if same:
            damaged = same.damaged()
            formats = [name for name in dict.fromkeys(formats + same.manifest.formats) if name in damaged]
            formats += [name for name in job.formats if name not in same.manifest.formats]
            if not formats and not damaged:
                say(f"{same.folder} is up to date: {_summary(same.manifest)}")
                return same
        else:
            staging.refuse_foreign_files(current)
            if current and (dropped := [name for name in current.manifest.formats if name not in formats]):
                note(f"The input or the settings changed, so the old {listed(dropped)} shards will go too.")

        staging.begin(f"{WORK_VERSION} {fingerprint} {sorted(formats)}")
        if not inputs:
            note(f"No --input and no ./{DEFAULT_INPUT}: preparing the built-in sample of generated {job.modality}.")
            with storage.writable(f"{staging.work}/sample") as folder:
                sample.write_sample(job.modality, folder)
            found = survey([f"{staging.work}/sample"], wanted, staging.new)
        for path in Path(scratch).iterdir():
            storage.write(f"{staging.new}/tokenizer/{path.name}", path.read_bytes())
        tokenizer_json = Path(scratch, "tokenizer.json").read_bytes() if job.modality == "tokens" else None

        with cluster.connect():
            passes = Passes(
                job, staging, found, Reading(wanted, job.on_bad_sample == "skip", tokenizer, tokenizer_json)
            )
            passes.read()
            content = passes.write(formats, same.manifest.shard_samples if same else None)
        kept = (
            {name: n for name, n in same.manifest.files.items() if name.partition("/")[0] not in formats}
            if same
            else {}
        )
        manifest = Manifest(
            modality=job.modality,
            fingerprint=fingerprint,
            inputs=[redact(text.encode(errors="replace").decode()) for text in inputs],
            settings=job.model_dump(exclude={"modality", "input", "formats", "output_dir"}),
            built_in_sample=not inputs,
            files=dict(sorted((kept | storage.sizes(staging.new)).items())),
            tokenizer=tokenizer,
            **content,
        )
        if not same:
            staging.refuse_foreign_files(current)  # hours may have passed
        staging.publish(manifest, replace=not same)

    if manifest.skipped:
        note(f"Skipped {count(manifest.skipped, 'bad sample')}, all listed in {staging.folder}/{SKIPPED_FILE}.")
    say(f"Prepared {staging.folder} in {time.perf_counter() - started:.1f} s: {_summary(manifest)}")
    return Prepared(folder=staging.folder, manifest=manifest)


def _summary(manifest: Manifest) -> str:
    return (
        f"{count(manifest.samples, 'sample')} in {count(len(manifest.shard_samples), 'shard')} "
        f"as {', '.join(manifest.formats)} ({size(sum(manifest.files.values()))})"
    )


def _refuse_overlap(found: Survey, staging: Staging) -> None:
    for folder in {os.path.dirname(file.path) for file in found.files}:
        real = folder if storage.is_remote(folder) else os.path.realpath(folder)
        if f"{real}/".startswith((f"{staging.folder}/", f"{staging.work}/")):
            raise UsageError(f"the input {folder} lies where the output would go. Choose another --output-dir.")


def _fetch_tokenizer(job: PrepareJob, real: bool, current: Prepared | None, folder: Path) -> TokenizerInfo | None:
    if job.modality == "images":
        return None
    name = job.tokenizer or (DEFAULT_TOKENIZER if real else "built-in")
    saved = current.manifest.tokenizer if current else None
    if current and saved and saved.name == name and not os.path.exists(name) and "tokenizer" not in current.damaged():
        for file in storage.children(f"{current.folder}/tokenizer"):  # no need to ask the hub again
            (folder / file).write_bytes(storage.read(f"{current.folder}/tokenizer/{file}"))
    elif job.tokenizer or real:
        save_tokenizer(name, folder)
    else:
        sample.write_tokenizer(folder)
    return settle_tokenizer(name, folder)


def _fingerprint(job: PrepareJob, found: Survey, tokenizer: TokenizerInfo | None) -> str:
    settings = (
        (job.modality, job.shards, job.shard_size, job.limit, job.text_field, job.on_bad_sample),
        job.modality == "tokens" and job.seq_len,
        tokenizer and (tokenizer.digest, tokenizer.end_of_text),
    )
    digest = hashlib.sha256(ascii(settings).encode())
    for file in found.files or sample.SAMPLE_VERSION:
        digest.update(ascii(file).encode())
    return digest.hexdigest()
