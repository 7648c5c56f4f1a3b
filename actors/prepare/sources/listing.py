"""From what the user typed to files."""

import os
import stat
import uuid
from collections.abc import Iterable, Iterator
from functools import cache
from typing import Any

from feedbench.actors.contracts import storage
from feedbench.actors.contracts.errors import UsageError
from feedbench.actors.prepare.pieces import File
from feedbench.actors.prepare.sources import patterns, web, zips

_LITTER = {"__macosx", "thumbs.db", "ehthumbs.db", "desktop.ini", "@eadir", "$recycle.bin", "icon\r", "__pycache__"}


def is_litter(name: str) -> bool:
    """Whether a file or folder is one that systems and editors leave about."""
    return name.lower() in _LITTER or (name.startswith((".", "~$")) and name not in (".", "..")) or name.endswith("~")


def expand(pattern: str) -> list[str]:
    """The paths that a path, a glob or a {000..009} range names. Each one exists."""
    if web.is_web(pattern):
        return patterns.expand_braces(pattern)
    location = storage.absolute(pattern)
    if storage.exists(location):
        return [location]
    paths = []
    for variant in patterns.variants(location):
        found = [name for name in patterns.matches(variant) if not is_litter(os.path.basename(name))]
        if pattern.endswith("/"):
            found = list(filter(is_folder, found))
        if not found:
            raise UsageError(f"--input {pattern if variant == location else variant}: no such file or folder.")
        paths += found
    return paths


def is_folder(path: str) -> bool:
    if web.is_web(path):
        return False
    fs = storage.filesystem(path)
    return fs.isdir(path) or fs.info(path)["type"] == "directory"  # on S3, one with nothing but its marker


def names_in(folder: str) -> list[str]:
    """Sorted. fsspec would take a local folder that fails to be read for an empty one."""
    if zips.is_member(f"{folder}/"):
        return zips.names_in(folder)
    return storage.children(folder) if storage.is_remote(folder) else sorted(os.listdir(folder))


def describe(path: str) -> File:
    if zips.is_member(path):
        return zips.describe(path)
    if web.is_web(path):
        with web.Download(path) as download:  # a GET, since a URL that is signed for that may refuse a HEAD
            return _remote(path, {"size": download.size, "ETag": download.version})
    if storage.is_remote(path):
        return _remote(path, storage.filesystem(path).info(path))
    status = os.stat(path)
    if not stat.S_ISREG(status.st_mode):
        raise UsageError(f"{path} is not a regular file. Save a pipe's output to a file first.")
    return File(path, status.st_size, str(status.st_mtime_ns))


def _remote(path: str, info: dict[str, Any]) -> File:
    stamp = info.get("ETag") or info.get("Last-Modified") or uuid.uuid4().hex  # with neither, it may have changed
    return File(path, info.get("size") or 0, str(stamp))


def walk(folder: str, leave_out: str) -> list[File]:
    """Every file below a folder, sorted, but for litter and for what is in the folder `leave_out`."""
    if not storage.is_remote(folder):
        return sorted(_walk_local(folder, (os.path.realpath(leave_out), os.path.realpath(folder))))
    fs = storage.filesystem(folder)
    files = [
        _remote(fs.unstrip_protocol(name), info)
        for name, info in fs.find(folder, detail=True).items()
        if info["type"] != "directory" and not name.endswith("/")  # a folder's marker
    ]
    inside = folder.startswith(f"{leave_out}/")
    return sorted(
        file
        for file in files
        if not any(map(is_litter, file.path.removeprefix(folder).split("/")))
        and (inside or not file.path.startswith(f"{leave_out}/"))
    )


def walk_zip(path: str) -> list[File]:
    return [file for file in zips.members(path) if not any(map(is_litter, file.path[len(path) :].split("/")))]


def linked_twice(files: Iterable[File]) -> list[tuple[str, str]]:
    """Each path that is, through a symbolic link, the same file as an earlier one; and that one."""
    first: dict[str, str] = {}
    real_folder, twice = cache(os.path.realpath), []
    for path in (file.path for file in files if not storage.is_remote(file.path)):
        folder, name = os.path.split(path)
        real = os.path.realpath(path) if os.path.islink(path) else f"{real_folder(folder)}/{name}"
        if first.setdefault(real, path) != path:
            twice.append((path, first[real]))
    return twice


def _walk_local(folder: str, closed: tuple[str, ...]) -> Iterator[File]:
    with os.scandir(folder) as scan:
        entries = [entry for entry in scan if not is_litter(entry.name)]
    for entry in entries:
        if entry.is_dir():
            real = os.path.realpath(entry.path)
            if real not in closed:  # a link back up the tree would never end
                yield from _walk_local(entry.path, (*closed, real))
        elif entry.is_file():
            status = entry.stat()
            yield File(entry.path, status.st_size, str(status.st_mtime_ns))
        elif entry.is_symlink():
            yield File(entry.path, 0, "a broken link")  # reading it reports the cause
