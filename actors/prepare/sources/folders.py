"""Image files: in class folders, with captions beside them, or listed in a metadata file."""

import io
import json
import posixpath
import unicodedata
from typing import Any

from actors.contracts import storage
from actors.contracts.errors import UsageError
from actors.prepare.pieces import BadSample, File, Part, Rows, Wanted, plain
from actors.prepare.rows import ClassName, read_file
from actors.prepare.sources.listing import describe

IMAGE_ENDINGS = {
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".webp", ".gif", ".bmp", ".tif", ".tiff"),
    *(".avif", ".heic", ".heif", ".jp2", ".ppm", ".pgm", ".pbm"),
}
_IMAGE_MAGIC = (b"\xff\xd8\xff", b"\x89PNG", b"GIF8", b"II*\x00", b"MM\x00*")
_CAPTION_ENDINGS = (".txt", ".caption", ".json")
_METADATA_NAMES = {"metadata", "captions", "labels"}
_SPLITS = {"train", "training", "val", "valid", "validation", "test"}


def looks_like_image(first_bytes: bytes) -> bool:
    return first_bytes.startswith(_IMAGE_MAGIC) or first_bytes[8:12] == b"WEBP"


def is_metadata(path: str) -> bool:
    return posixpath.basename(path).lower().partition(".")[0] in _METADATA_NAMES


def parts_of(images: list[File], metadata: list[Part], wanted: Wanted) -> tuple[list[File], list[Part]]:
    """A part for each image, carrying its label or caption, and the caption files that will be read."""
    if not metadata and wanted.modality == "image+text":
        return _with_caption_files(images)
    folders = [image.path.rpartition("/")[0] for image in images]
    root = posixpath.commonprefix([f"{folder}/" for folder in set(folders)]).rpartition("/")[0]
    # "labels" yields to any other name for it.
    classes = {folder: {"labels": _class_of(folder.removeprefix(root))} for folder in set(folders)}
    described = _read_metadata(metadata, wanted)
    parts = []
    for image, folder in zip(images, folders, strict=True):
        fields: Any
        if not metadata:
            fields = classes[folder]
        elif (fields := described.pop(_key(image.path), None)) is None:
            fields = BadSample(f"{posixpath.basename(metadata[0].path)} has no row for it")
        elif not isinstance(fields, BadSample):
            fields = classes[folder] | fields
        parts.append(Part(read, image.path, image.size, extra=fields))
    absent = BadSample("the metadata file lists it, but there is no such image")
    parts += [
        Part(read, path, 0, extra=row if isinstance(row, BadSample) else absent) for path, row in described.items()
    ]
    return [], parts


def _class_of(folder: str) -> ClassName:
    return ClassName(next((name for name in folder.split("/") if name and name.lower() not in _SPLITS), ""))


def _key(path: str) -> str:
    """macOS stores accents apart from their letters, and Windows writes backslashes."""
    protocol, mark, rest = path.rpartition("://")
    return unicodedata.normalize("NFC", protocol + mark + posixpath.normpath(rest.replace("\\", "/")))


def _read_metadata(metadata: list[Part], wanted: Wanted) -> dict[str, Any]:
    """Each image's row, by the image's path. Of several rows for one image, such as five captions, the first."""
    described: dict[str, Any] = {}
    for part in metadata:
        for place, row in part.reader(part, wanted):
            if isinstance(row, BadSample):
                described[f"{part.path}, line {place}"] = row
            elif name := _take_file_name(fields := dict(row), wanted):
                path = name if name.startswith("/") else f"{posixpath.dirname(part.path)}/{name}"
                described.setdefault(_key(path), {key: fields[key] for key in wanted.columns(list(fields))})
            else:
                described[f"{part.path}, line {place}"] = BadSample(f"no file_name among its fields {', '.join(row)}")
    return described


def _take_file_name(row: dict[str, Any], wanted: Wanted) -> str | None:
    keys = [key for key in row if plain(key) in wanted.names["image"] and isinstance(row[key], str)]
    keys.sort(key=lambda key: plain(key) != "file_name")
    return next(iter([row.pop(key).strip() for key in keys]), None)


def _with_caption_files(images: list[File]) -> tuple[list[File], list[Part]]:
    names: dict[str, dict[str, str]] = {}
    captions, parts = [], []
    for image in images:
        folder, name = posixpath.split(image.path)
        if folder not in names:
            names[folder] = {sibling.lower(): sibling for sibling in reversed(storage.children(folder))}
        stems = (posixpath.splitext(name)[0], name)
        tried = [f"{stem}{ending}".lower() for ending in _CAPTION_ENDINGS for stem in stems]
        caption = next((f"{folder}/{names[folder][name]}" for name in tried if name in names[folder]), None)
        if caption:
            captions.append(describe(caption))
        missing = BadSample(f"it has no caption: neither {stems[0]}.txt beside it nor a metadata file")
        parts.append(Part(read, image.path, image.size, extra=caption or missing))
    if not captions:
        raise UsageError(
            f"{posixpath.dirname(images[0].path)} has images but no captions. Put a .txt beside each image, "
            "or add a metadata.csv or metadata.jsonl with file_name and text, or use --modality images."
        )
    return captions, parts


def read(part: Part, wanted: Wanted) -> Rows:
    try:
        if isinstance(part.extra, BadSample):
            raise part.extra
        fields = _caption(part.extra) if isinstance(part.extra, str) else part.extra
        row = {**fields, "image": read_file(part.path)}
    except BadSample as bad:
        yield None, bad
    else:
        yield None, row


def _caption(path: str) -> dict[str, Any]:
    try:
        text = io.TextIOWrapper(io.BytesIO(read_file(path)), "utf-8-sig").read().strip()
        return dict(json.loads(text)) if path.lower().endswith(".json") else {"text": text}
    except (ValueError, TypeError) as error:
        raise BadSample(
            f"its caption {posixpath.basename(path)} is not UTF-8 text or a JSON object: {error}"
        ) from error
