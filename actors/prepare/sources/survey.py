"""Works out what kind of data the inputs hold, and splits it into pieces."""

import json
import posixpath
import re
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field

from feedbench.actors.contracts import storage
from feedbench.actors.contracts.errors import UsageError
from feedbench.actors.contracts.secrets import redact
from feedbench.actors.modalities.values import looks_like_image
from feedbench.actors.prepare.pieces import FieldSpec, File, FileRange, plain
from feedbench.actors.prepare.sources import (
    delimited,
    folders,
    hub,
    json_array,
    jsonl,
    listing,
    lit,
    mds,
    plain_text,
    streams,
    tables,
    tars,
    web,
    zips,
)

_BY_LINE, _BY_FILE = "text by line", "text by file"
_READ = "JSON, CSV, TSV, text, Parquet, Arrow, tar, zip, MDS, LitData or image"
_USE_IMAGES = "Use --modality images, or image+text if there are captions."
_SPLITTERS: dict[str, Callable[[File, int], list[FileRange]]] = {
    "JSON Lines": jsonl.split,
    "JSON": jsonl.split,
    "CSV": delimited.split,
    "Parquet": tables.split_parquet,
    "Arrow": tables.split_arrow,
    "tar": tars.split,
    "MDS": mds.split,
    _BY_LINE: plain_text.split_lines,
    _BY_FILE: plain_text.split_whole,
}
_KINDS = {
    **dict.fromkeys((".jsonl", ".ndjson"), "JSON Lines"),
    ".json": "JSON",
    **dict.fromkeys((".csv", ".tsv"), "CSV"),
    **dict.fromkeys((".parquet", ".pq"), "Parquet"),
    ".arrow": "Arrow",
    **dict.fromkeys((".tar", ".tgz"), "tar"),
    ".mds": "MDS",
    ".zip": "zip",
    **dict.fromkeys(folders.IMAGE_ENDINGS, "image"),
    **dict.fromkeys((".txt", ".caption", ".md"), "notes"),
}
_COMPRESSED_ENDINGS = (".gz", ".gzip", ".zst", ".zstd")
_INDEX_NAMES = {"index.json", "state.json", "dataset_info.json", "dataset_dict.json", "manifest.json"}


@dataclass
class Survey:
    piece_bytes: int
    files: list[File] = field(default_factory=list)  # all that the samples depend on
    parts: list[FileRange] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)


def survey(inputs: list[str], wanted: FieldSpec, output_dir: str) -> Survey:
    piece_bytes = wanted.kind.piece_bytes
    found = Survey(piece_bytes)
    parts = found.parts
    chosen: dict[File, str] = {}  # a file that two inputs name is read once
    for text in inputs:
        if hub.is_name(text):
            files, shards = hub.find(text, wanted, piece_bytes)
            found.files += files
            parts += shards
            continue
        try:
            for path in listing.expand(text):
                if listing.is_folder(path) and (index := lit.index_in(path)):
                    parts += (chunks := lit.parts_of(path, index))
                    found.files += listed_among([chunk.path for chunk in chunks], listing.walk(path, output_dir))
                elif listing.is_folder(path):
                    chosen |= _choose(path, listing.walk(path, output_dir), wanted, found.notes)
                elif (kind := kind_of_named(path, wanted)) == "zip":
                    chosen |= _choose(redact(path), listing.walk_zip(path), wanted, found.notes)
                else:
                    chosen[listing.describe(path)] = kind
        except Exception as error:
            raise unreadable(text, error) from error
    found.files += chosen
    if twice := listing.linked_twice(chosen):
        found.notes.append(
            f"{len(twice):,} file(s) come twice through symbolic links, and so do their samples: "
            f"{twice[0][0]} is {twice[0][1]}."
        )
    if _BY_LINE in chosen.values():
        found.notes.append("Each line of text is a sample. For one in each file, give their folder.")
    if _BY_FILE in chosen.values():
        found.notes.append("Each text file is a sample. For one on each line, name the files, as in 'folder/*.txt'.")

    images = [file for file, kind in chosen.items() if kind == "image"]
    if images and "image" not in wanted.names:
        raise UsageError(f"{redact(images[0].path)} is an image. {_USE_IMAGES}")
    metadata: list[FileRange] = []
    for file, kind in chosen.items():
        if kind in _SPLITTERS:
            try:
                split = _SPLITTERS[kind](file, piece_bytes)
            except Exception as error:
                raise unreadable(file.path, error) from error
            (metadata if images and folders.is_metadata(file.path) else parts).extend(split)
    if images:
        try:
            captions, pictures = folders.parts_of(images, metadata, wanted)
        except Exception as error:
            raise unreadable(metadata[0].path if metadata else images[0].path, error) from error
        found.files += captions
        parts += pictures
    return found


def unreadable(name: str, error: Exception) -> UsageError:
    if isinstance(error, UsageError):
        return error if str(error).endswith(".") else UsageError(f"{redact(name)}: {error}.")
    return streams.cannot_read(getattr(error, "filename", None) or name, error)


def _ending(path: str) -> str:
    name = (web.file_name(path) if web.is_web(path) and not zips.is_member(path) else path).lower()
    stem, ending = posixpath.splitext(name)
    return posixpath.splitext(stem)[1] if ending in _COMPRESSED_ENDINGS else ending


def kind_by_name(path: str) -> str | None:
    return _KINDS.get(_ending(path))


def kind_of_named(path: str, wanted: FieldSpec) -> str:
    """A file that the user named is read, whatever it is called."""
    kind = kind_by_name(path)
    if kind and kind != "notes":
        return kind
    with streams.open_stream(path) as stream:
        first = stream.read(512)
    if first.startswith(zips.MAGIC):
        return "zip"
    if looks_like_image(first):
        return "image"
    if first.startswith(b"PAR1"):
        return "Parquet"
    if first[257:262] == b"ustar":
        return "tar"
    if re.match(rb'(\xef\xbb\xbf)?\s*(\[\s*)?{\s*["}]', first) or (not kind and json_array.is_array(first)):
        return "JSON Lines"
    images = (posixpath.splitext(path)[0] + ending for ending in folders.IMAGE_ENDINGS)
    if kind and not web.is_web(path) and any(map(storage.exists, images)):
        return "notes"  # a caption that a glob took along with its image
    header = re.split("[\r\n]", first.decode("utf-8-sig", "replace"))[0].split("\t")
    is_a_header = any(plain(cell.strip('"')) in map(plain, names) for cell in header for names in wanted.names.values())
    if len(header) > 1 and (is_a_header or not kind or "image" in wanted.names or wanted.text_field != "text"):
        return "CSV"
    if kind and "image" not in wanted.names:
        return _BY_LINE
    raise UsageError(f"{redact(path)} is no {_READ} file{' of images' if kind else ''}.")


def _choose(folder: str, files: list[File], wanted: FieldSpec, notes: list[str]) -> dict[File, str]:
    """The files of a folder that hold its samples. They must be of one kind: several are often copies."""
    by_kind: dict[str | None, list[File]] = defaultdict(list)
    for file in files:
        if posixpath.basename(file.path) not in _INDEX_NAMES:
            kind = kind_by_name(file.path)
            if kind is None and "image" in wanted.names and looks_like_image(streams.head(file.path)):
                kind = "image"
            by_kind[kind].append(file)

    kinds = [kind for kind in _SPLITTERS if kind in by_kind]
    texts = [file for file in by_kind["notes"] if _ending(file.path) == ".txt"]
    outweighs = sum(file.size for file in texts) > sum(file.size for kind in kinds for file in by_kind[kind])
    if outweighs and len(texts) > 10 * sum(len(by_kind[kind]) for kind in kinds) and not by_kind["image"]:
        kinds = []  # a table about the texts
    if len(kinds) > 1 and "JSON" in kinds:  # beside other data, .json files are descriptions of it
        kinds.remove("JSON")
    if set(kinds) == {"tar", "Parquet"} and describe_tars(by_kind["Parquet"], by_kind["tar"]):
        kinds = ["tar"]
    shards = {"tar", "MDS", "Arrow"} & set(kinds) or [f for f in by_kind["Parquet"] if not folders.is_metadata(f.path)]
    if by_kind["image"] and "image" in wanted.names and not shards:
        chosen = dict.fromkeys(by_kind["image"], "image")
        chosen |= {file: kind for kind in kinds for file in by_kind[kind] if folders.is_metadata(file.path)}
        by_kind.pop("JSON", None)  # captions
    elif len(kinds) == 1:
        chosen = dict.fromkeys(indexed(kinds[0], files) or by_kind[kinds[0]], kinds[0])
        del by_kind[kinds[0]]
    elif kinds:
        examples = ", ".join(f"{kind} ({by_kind[kind][0].path.removeprefix(folder + '/')})" for kind in kinds)
        raise UsageError(f"{folder} holds several kinds of data: {examples}. Name the subfolder or files to read.")
    elif by_kind["image"]:
        raise UsageError(f"{folder} holds images. {_USE_IMAGES}")
    elif by_kind["zip"] and not zips.is_member(by_kind["zip"][0].path):
        return _choose(folder, [each for file in by_kind["zip"] for each in listing.walk_zip(file.path)], wanted, notes)
    elif texts and "image" not in wanted.names:
        chosen = dict.fromkeys(texts, _BY_FILE)
    else:
        raise UsageError(f"{folder} holds no {_READ} files.")

    if "image" in chosen.values():
        by_kind.pop("notes", None)
    if left := [file.path for group in by_kind.values() for file in group if file not in chosen]:
        names = ", ".join(posixpath.basename(path) for path in left[:3])
        notes.append(
            f"Left out {len(left)} file(s) of other kinds in {folder}: {names}{', ...' if len(left) > 3 else ''}"
        )
    return chosen


def describe_tars(tables: list[File], archives: list[File]) -> bool:
    """As img2dataset leaves a table beside each shard."""
    stems = {file.path.removesuffix(".tar") for file in archives}
    return all(posixpath.splitext(file.path)[0] in stems for file in tables)


def indexed(kind: str, files: list[File]) -> list[File]:
    """The shards that the folder's own indexes list. Beside them may lie caches and unpacked copies."""
    paths: list[str] = []
    for file in files:
        folder, name = posixpath.split(file.path)
        if (kind, name) == ("MDS", "index.json"):
            paths += mds.shard_paths(file.path)
        elif (kind, name) == ("Arrow", "state.json"):
            paths += [f"{folder}/{entry['filename']}" for entry in json.loads(streams.read(file.path))["_data_files"]]
    return listed_among(paths, files)


def listed_among(paths: list[str], files: list[File]) -> list[File]:
    known = {file.path: file for file in files}
    if missing := [path for path in paths if path not in known]:
        raise UsageError(f"{missing[0]} is listed in its folder's index, but is not there.")
    return [known[path] for path in dict.fromkeys(paths)]
