"""Globs and {000..009} ranges. Brackets, braces and question marks are ordinary characters in a real name."""

import errno
import glob
import os
import re
from collections.abc import Iterator
from fnmatch import fnmatchcase
from itertools import islice

from braceexpand import braceexpand

from feedbench.actors.contracts import storage
from feedbench.actors.contracts.errors import UsageError
from feedbench.actors.contracts.secrets import redact

_MOST_NAMES = 2_000_000
_SPECIAL = re.compile(r"[*?\[{]")
_NOT_TO_ENTER = (errno.ENOENT, errno.ENOTDIR, errno.ELOOP, errno.EACCES)


def variants(pattern: str) -> list[str]:
    folder, rest = _split(pattern)
    return [f"{folder}/{variant}" for variant in expand_braces(rest)]


def expand_braces(pattern: str) -> list[str]:
    too_many = UsageError(f"--input {redact(pattern)} stands for more than {_MOST_NAMES:,} names. Check its range.")
    # braceexpand lists each range before it yields a name.
    for first, last, step in re.findall(r"\{(-?\d+)\.\.(-?\d+)(?:\.\.-?(\d+))?\}", pattern):
        if abs(int(last) - int(first)) // (int(step or 1) or 1) >= _MOST_NAMES:
            raise too_many
    names = list(islice(braceexpand(pattern, escape=False), _MOST_NAMES + 1))
    if len(names) > _MOST_NAMES:
        raise too_many
    return names


def matches(pattern: str) -> list[str]:
    """Brackets are a set of characters only where no name has them."""
    folder, rest = _split(pattern)
    for reading in dict.fromkeys([rest.replace("[", "[[]"), rest]):
        if storage.is_remote(pattern):
            found = list(_match_remote(f"{glob.escape(folder)}/{reading}"))
        else:
            found = list(map(os.path.normpath, _match_local(folder or "/", reading.split("/"))))
        if found:
            return sorted(set(found))
    return []


def _split(pattern: str) -> tuple[str, str]:
    """The leading folders that are to be taken as they are written, and the rest."""
    names = pattern.split("/")
    for index, name in enumerate(names[:-1]):
        if _SPECIAL.search(name) and not _is_real("/".join(names[: index + 1])):
            return "/".join(names[:index]), "/".join(names[index:])
    return "/".join(names[:-1]), names[-1]


def _is_real(folder: str) -> bool:
    is_bucket = storage.is_remote(folder) and folder.count("/") == 2  # their names hold no such characters
    return not is_bucket and storage.exists(folder)


def _match_remote(pattern: str) -> Iterator[str]:
    """A folder that holds nothing but markers is no match."""
    fs = storage.filesystem(pattern)
    for name, info in fs.glob(pattern, detail=True).items():
        if info["type"] == "file" or any(each["type"] == "file" for each in fs.find(name, detail=True).values()):
            yield fs.unstrip_protocol(name)


def _match_local(folder: str, names: list[str]) -> Iterator[str]:
    """As glob.glob, which would take a folder that fails to be read for an empty one."""
    name, *rest = names
    if name == "**":
        yield from _match_local(folder, rest) if rest else [folder]
    if not _SPECIAL.search(name):
        children = [name]
    else:
        try:
            children = [child for child in os.listdir(folder) if fnmatchcase(child, name)]
        except OSError as error:
            if error.errno in _NOT_TO_ENTER:
                return
            raise
        children = [child for child in children if name.startswith(".") or not child.startswith(".")]
    for path in (os.path.join(folder, child) for child in children):
        if name == "**" or rest:
            yield from _match_local(path, names if name == "**" else rest)
        elif _is_there(path):
            yield path


def _is_there(path: str) -> bool:
    try:
        os.lstat(path)
    except OSError as error:
        if error.errno in _NOT_TO_ENTER:
            return False
        raise
    return True
