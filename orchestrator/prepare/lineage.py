"""What a data set descends from: its input files, or through prepared shards the input of those."""

import hashlib
import posixpath
from contextlib import suppress
from typing import Any

from feedbench.actors.contracts.errors import UsageError
from feedbench.actors.contracts.layout import Loss
from feedbench.actors.contracts.manifest import Prepared, open_prepared
from feedbench.actors.contracts.names import FORMATS
from feedbench.actors.prepare.pieces import File
from feedbench.actors.prepare.recode import decibels, squared_error
from feedbench.orchestrator.config.prepare_job import PrepareJob


def lineage(job: PrepareJob, files: list[File], content: dict[str, Any]) -> dict[str, Any]:
    """The manifest's `source`, and what else of `content` changes by it."""
    digest = hashlib.sha256(ascii((job.text_field, job.image_field)).encode())
    for file in files:
        digest.update(ascii(file).encode())
    if not (parent := _parent(files)):
        return {"source": digest.hexdigest()}
    before, losses = parent.manifest, [each for each in (parent.manifest.loss, content["loss"]) if each]
    facts: dict[str, Any] = {"source": before.source or before.fingerprint}
    if before.loss and "image" in job.kind.fields:  # the two errors are taken to be independent
        pictures = min(max(each.pictures for each in losses), sum(content["shard_samples"]))
        facts["loss"] = Loss(pictures=pictures, psnr_db=decibels(sum(squared_error(each.psnr_db) for each in losses)))
    if before.full_samples:
        facts["full_samples"] = (
            (content["full_samples"] or sum(content["shard_samples"])) * before.full_samples // before.samples
        )
    if before.layout.recodes and before.prepare_seconds:
        share = sum(content["shard_samples"]) / before.samples if job.modality == before.modality else 1
        earlier = share * min(before.prepare_seconds.values())
        facts["prepare_seconds"] = {name: seconds + earlier for name, seconds in content["prepare_seconds"].items()}
    return facts


def _parent(files: list[File]) -> Prepared | None:
    """The prepared data set in one of whose formats all these files lie."""
    folders = {posixpath.dirname(file.path) for file in files}
    if len(folders) == 1 and not files[0].path.startswith(("http://", "https://", "hf:")):
        folder, format = posixpath.split(folders.pop())
        with suppress(UsageError, OSError):
            if format in FORMATS and (data := open_prepared(folder)) and format in data.manifest.formats:
                return data
    return None
