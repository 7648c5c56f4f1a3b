"""Image files: in class folders, with captions beside them, or listed in a metadata file."""

import io
import json
import posixpath
import unicodedata
from collections import Counter, defaultdict
from contextlib import suppress
from typing import Any

from feedbench.actors.contracts.errors import UsageError
from feedbench.actors.contracts.secrets import redact
from feedbench.actors.prepare.pieces import FOLDER, BadSample, FieldSpec, File, FileRange, Rows, plain
from feedbench.actors.prepare.rows import base_name, beside, read_file
from feedbench.actors.prepare.sources import web, zips
from feedbench.actors.prepare.sources.listing import describe, names_in

IMAGE_ENDINGS = {
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".webp", ".gif", ".bmp", ".tif", ".tiff"),
    *(".avif", ".heic", ".heif", ".jp2", ".ppm", ".pgm", ".pbm"),
}
_CAPTION_ENDINGS = (".txt", ".caption", ".json")
_METADATA_NAMES = {"metadata", "captions", "labels"}


def is_metadata(path: str) -> bool:
    return base_name(path).lower().partition(".")[0] in _METADATA_NAMES


def parts_of(images: list[File], metadata: list[FileRange], wanted: FieldSpec) -> tuple[list[File], list[FileRange]]:
    """A part for each image, carrying its label or caption, and the caption files that will be read."""
    if not metadata and "text" in wanted.names:
        return _with_caption_files(images)
    folders = [_without_query(image.path).rpartition("/")[0] for image in images]
    classes = {folder: {FOLDER: redact(folder)} for folder in set(folders)}
    described = _found_by_name(_read_metadata(metadata, wanted), images) if metadata else {}
    parts = []
    for image, folder in zip(images, folders, strict=True):
        fields: Any
        if not metadata:
            fields = classes[folder]
        elif (fields := described.pop(_key(image.path), None)) is None:
            fields = BadSample(f"{base_name(metadata[0].path)} has no row for it")
        elif not isinstance(fields, BadSample):
            fields = classes[folder] | fields
        parts.append(FileRange(read, image.path, image.size, extra=fields))
    absent = BadSample("the metadata file lists it, but there is no such image")
    parts += [
        FileRange(read, path, 0, extra=row if isinstance(row, BadSample) else absent) for path, row in described.items()
    ]
    return [], parts


def _without_query(path: str) -> str:
    archive, inside, member = path.partition(zips.INSIDE)
    return archive.partition("?")[0] + inside + member if web.is_web(path) else path


def _key(path: str) -> str:
    """macOS stores accents apart from their letters, and Windows writes backslashes."""
    protocol, mark, rest = _without_query(path).rpartition("://")
    return unicodedata.normalize("NFC", protocol + mark + posixpath.normpath(rest.replace("\\", "/")))


def _read_metadata(metadata: list[FileRange], wanted: FieldSpec) -> dict[str, Any]:
    """Each image's row, by the image's path. Of several rows for one image, such as five captions, the first."""
    described: dict[str, Any] = {}
    for part in metadata:
        shown = _without_query(part.path)
        for place, row in part.reader(part, wanted):
            if isinstance(row, BadSample):
                described[f"{shown}, line {place}"] = row
            elif name := _take_file_name(fields := dict(row), wanted):
                path = beside(part.path, name)
                described.setdefault(
                    _key(path), {key: fields[key] for key in wanted.columns(list(row)) if key in fields}
                )
            else:
                described[f"{shown}, line {place}"] = BadSample(f"no file_name among its fields {', '.join(row)}")
    return described


def _found_by_name(described: dict[str, Any], images: list[File]) -> dict[str, Any]:
    """Rows often name a file without its folder, or its ending. That will do where only one image is called so."""
    paths = {_key(image.path) for image in images}
    if described.keys() & paths:
        return described
    by_name = defaultdict(list)
    for path in paths:
        for name in {base_name(path), posixpath.splitext(base_name(path))[0]}:
            by_name[name].append(path)
    rows = Counter(map(base_name, described))
    sure = {name: found[0] for name, found in by_name.items() if len(found) == 1 and rows[name] == 1}
    return {sure.get(base_name(path), path): row for path, row in described.items()}


def _take_file_name(row: dict[str, Any], wanted: FieldSpec) -> str | None:
    keys = [key for key in row if plain(key) in wanted.names["image"] and isinstance(row[key], str)]
    keys.sort(key=lambda key: plain(key) != "file_name")
    return next(iter([row.pop(key).strip() for key in keys]), None)


def _with_caption_files(images: list[File]) -> tuple[list[File], list[FileRange]]:
    names: dict[str, dict[str, str]] = {}
    captions, parts = [], []
    for image in images:
        stems = (posixpath.splitext(name := base_name(image.path))[0], name)
        tried = [f"{stem}{ending}" for ending in _CAPTION_ENDINGS for stem in stems]
        if web.is_web(image.path):
            caption = _first_on_web(image.path, tried)
        else:
            if (folder := posixpath.dirname(image.path)) not in names:
                names[folder] = {sibling.lower(): sibling for sibling in reversed(names_in(folder))}
            found = next(filter(None, (names[folder].get(name.lower()) for name in tried)), None)
            caption = describe(f"{folder}/{found}") if found else None
        if caption:
            captions.append(caption)
        missing = BadSample(f"it has no caption: neither {stems[0]}.txt beside it nor a metadata file")
        parts.append(FileRange(read, image.path, image.size, extra=caption.path if caption else missing))
    if not captions:
        raise UsageError(
            f"{redact(posixpath.dirname(_without_query(images[0].path)))} has images but no captions. "
            "Put a .txt beside each image, or add a metadata.csv or metadata.jsonl with file_name and text, "
            "or use --modality images."
        )
    return captions, parts


def _first_on_web(url: str, names: list[str]) -> File | None:
    """A web server lists no folder, so each name is asked for."""
    for name in names:
        with suppress(FileNotFoundError):
            return describe(web.beside(url, name))
    return None


def read(part: FileRange, wanted: FieldSpec) -> Rows:
    try:
        if isinstance(part.extra, BadSample):
            raise part.extra
        fields = _caption(part.extra) if isinstance(part.extra, str) else part.extra
        row = {**fields, wanted.names["image"][0]: read_file(part.path)}
    except BadSample as bad:
        yield None, bad
    else:
        yield None, row


def _caption(path: str) -> dict[str, Any]:
    try:
        text = io.TextIOWrapper(io.BytesIO(read_file(path)), "utf-8-sig").read().strip()
        return dict(json.loads(text)) if path.lower().endswith(".json") else {"text": text}
    except (ValueError, TypeError) as error:
        raise BadSample(f"its caption {base_name(path)} is not UTF-8 text or a JSON object: {error}") from error
