"""A zip archive is a folder: `pets.zip!/cat/1.jpg` is a file in it."""

import os
import posixpath
import zipfile
from collections import defaultdict
from contextlib import ExitStack
from functools import lru_cache
from typing import IO

from feedbench.actors.contracts import storage
from feedbench.actors.contracts.errors import UsageError
from feedbench.actors.prepare.pieces import File

MAGIC, INSIDE = b"PK\x03\x04", "!/"
_IS_UTF8, _IS_ENCRYPTED = 0x800, 0x1


class _Archive:
    def __init__(self, path: str) -> None:
        from feedbench.actors.prepare.sources.streams import open_seekable

        self._open = ExitStack()
        try:
            self.zip = zipfile.ZipFile(self._open.enter_context(open_seekable(path)))
        except zipfile.BadZipFile:
            raise UsageError("the zip archive ends early or is damaged") from None
        entries = (entry for entry in self.zip.infolist() if not entry.filename.endswith(("/", "\\")))
        self.entries = {_name_of(entry): entry for entry in entries}
        self.folders = defaultdict[str, list[str]](list)
        for folder, name in map(posixpath.split, sorted(self.entries)):
            self.folders[folder].append(name)


def _name_of(entry: zipfile.ZipInfo) -> str:
    """macOS writes UTF-8 without saying so, and Windows has written backslashes."""
    name = entry.filename
    if not entry.flag_bits & _IS_UTF8:
        name = name.encode("cp437").decode(errors="backslashreplace").replace("\\x", "%")
    return _normal(name)


def _normal(name: str) -> str:
    return posixpath.normpath("/" + name.replace("\\", "/")).lstrip("/")


@lru_cache(4)
def _opened(path: str, stamp: object) -> _Archive:
    return _Archive(path)


def _archive(path: str) -> _Archive:
    status = None if storage.is_remote(path) else os.stat(path)
    return _opened(path, (os.getpid(), status and (status.st_mtime_ns, status.st_size)))


def is_member(path: str) -> bool:
    archive, inside, _ = path.partition(INSIDE)
    return bool(inside) and (archive.lower().endswith(".zip") if storage.is_remote(path) else os.path.isfile(archive))


def members(path: str) -> list[File]:
    names = sorted(_archive(path).entries)
    return [describe(f"{path}{INSIDE}{name}") for name in names]


def names_in(folder: str) -> list[str]:
    archive, _, name = f"{folder}/".partition(INSIDE)
    return _archive(archive).folders[_normal(name)]


def _entry(path: str) -> tuple[zipfile.ZipFile, zipfile.ZipInfo]:
    location, _, name = path.partition(INSIDE)
    archive = _archive(location)
    if not (entry := archive.entries.get(_normal(name))):
        raise FileNotFoundError(path)
    return archive.zip, entry


def describe(path: str) -> File:
    entry = _entry(path)[1]
    return File(path, entry.file_size, str(entry.CRC))


def open_member(path: str) -> IO[bytes]:
    archive, entry = _entry(path)
    if entry.flag_bits & _IS_ENCRYPTED:
        raise UsageError(f"{path} is encrypted. Unzip it with its password first.")
    return archive.open(entry)
