"""Which files the inputs name, and their one format."""

import json
import posixpath
import shlex
from collections import defaultdict
from dataclasses import dataclass
from typing import Any

from feedbench.actors.contracts import storage
from feedbench.actors.contracts.errors import UsageError
from feedbench.actors.contracts.names import Format
from feedbench.actors.contracts.secrets import redact
from feedbench.actors.prepare.pieces import FieldSpec, File
from feedbench.actors.prepare.sources import hub, listing, mds, survey, web

_FORMATS: dict[str | None, Format] = {"tar": "webdataset", "Parquet": "parquet", "Arrow": "arrow"}
_INDEXED_ENDINGS = (".mds", ".bin")


@dataclass
class Found:
    format: Format
    folder: str
    files: list[File]
    index: dict[str, Any] | None = None  # of MDS and LitData


def _to_prepare(inputs: list[str], trouble: str) -> UsageError:
    command = shlex.join(["feedbench", "prepare", "--input", *map(redact, inputs)])
    return UsageError(
        f"{trouble}. --input takes WebDataset, MDS, LitData, Parquet or Arrow shards, on a disk or on S3. "
        f"Other data is prepared first, with its --modality: {command}"
    )


def find(inputs: list[str]) -> Found:
    named, below = dict[str, File](), dict[str, File]()
    for text in inputs:
        if hub.is_name(text) or web.is_web(text):
            raise _to_prepare(inputs, f"{redact(text)} is no path here")
        try:
            for path in listing.expand(text):
                if listing.is_folder(path):
                    below |= {file.path: file for file in listing.walk(path, "")}
                else:
                    named[path] = listing.describe(path)
        except Exception as error:
            raise survey.unreadable(text, error) from error
    if found := _by_an_index(named, below):
        return found
    by_format: dict[Format, list[File]] = defaultdict(list)
    for path, file in (named | below).items():
        kind = survey.kind_by_name(path) or (_sniffed(path) if path in named else None)
        if kind in _FORMATS:
            by_format[_FORMATS[kind]].append(file)
    if by_format.keys() == {"webdataset", "parquet"} and survey.describe_tars(
        by_format["parquet"], by_format["webdataset"]
    ):
        del by_format["parquet"]
    if not by_format:
        raise _to_prepare(inputs, f"{redact(inputs[0])} holds no shards")
    if len(by_format) > 1:
        examples = ", ".join(f"{format} ({files[0].path})" for format, files in by_format.items())
        raise UsageError(f"--input holds several formats: {examples}. Name the folder or files of one.")
    ((format, files),) = by_format.items()
    if format == "arrow":  # datasets keeps caches beside its shards
        files = survey.indexed("Arrow", list(below.values())) or files
    folder = storage.common_folder(posixpath.dirname(file.path) for file in files)
    return Found(format, folder, files)


def _sniffed(path: str) -> str | None:
    try:
        return survey.kind_of_named(path, FieldSpec("text"))
    except UsageError:
        return None


def _by_an_index(named: dict[str, File], below: dict[str, File]) -> Found | None:
    folders = {
        posixpath.dirname(path)
        for path in named
        if any(end in posixpath.basename(path) for end in (*_INDEXED_ENDINGS, "index.json"))
    }
    folders |= {posixpath.dirname(path) for path in below if posixpath.basename(path) == "index.json"}
    outermost = sorted(folder for folder in folders if not any(folder.startswith(f"{other}/") for other in folders))
    indexes = {folder: index for folder in outermost[:3] if (index := _index_in(folder))}
    if not indexes:
        return None
    (folder, index), *others = indexes.items()
    if others or any(survey.kind_by_name(path) in _FORMATS and not path.startswith(f"{folder}/") for path in below):
        raise UsageError(f"--input holds several data sets. Name the folder of one, such as {folder}.")
    if "chunks" in index:
        paths = [f"{folder}/{chunk['filename']}" for chunk in index["chunks"]]
    else:
        paths = mds.shard_paths(f"{folder}/index.json")
    some = named.keys() & set(paths)
    if some and len(some) < len(paths):
        raise UsageError(
            f"{len(some):,} of the {len(paths):,} shards are named, and the library reads all that its index "
            f"lists. Give --input {shlex.quote(folder)}."
        )
    files = list(below.values()) if f"{folder}/index.json" in below else listing.walk(folder, "")
    return Found("litdata" if "chunks" in index else "mds", folder, survey.listed_among(paths, files), index)


def _index_in(folder: str) -> dict[str, Any] | None:
    try:
        index = json.loads(storage.read(location := f"{folder}/index.json"))
    except FileNotFoundError:
        return None
    except ValueError as error:
        raise UsageError(f"{location} is damaged: {error}.") from None
    shards = isinstance(index, dict) and (index.get("chunks") or index.get("shards"))
    is_ours = isinstance(shards, list) and isinstance(shards[0], dict) and shards[0].keys() & {"raw_data", "chunk_size"}
    return index if is_ours else None
