"""What in a data set's folder is the user's. A prepare that would harm any of it is refused."""

import os
import posixpath
from collections.abc import Collection, Iterator

from feedbench.actors.contracts import storage
from feedbench.actors.contracts.errors import UsageError
from feedbench.actors.contracts.manifest import MANIFEST_FILE, Prepared, entry_of
from feedbench.actors.contracts.names import FORMATS
from feedbench.actors.prepare.sources.listing import is_litter
from feedbench.analysis.text import listed
from feedbench.orchestrator.prepare.publishing import INCOMING

_HARMLESS = (".DS_Store", "Thumbs.db", "lost+found", INCOMING)


def refuse_foreign_files(folder: str, current: Prepared | None, entries: Collection[str] | None = None) -> None:
    """Looks in the top-level entries that are to be written, or everywhere. Empty folders stay, so they may."""
    ours = {MANIFEST_FILE, *current.manifest.files} if current else set()
    foreign = [
        name
        for name, is_plain in files_in(folder, entries)
        if not (is_plain and name in ours) and posixpath.basename(name) not in _HARMLESS
    ]
    if foreign:
        raise foreign_files_error(folder, foreign)


def foreign_files_error(folder: str, names: list[str]) -> UsageError:
    return UsageError(
        f"{folder} holds files that feedbench did not write ({listed(sorted(sorted(names), key=is_litter), 3)}), "
        "so it is left as it is. Move them, or choose another --output-dir."
    )


def files_in(folder: str, entries: Collection[str] | None = None) -> Iterator[tuple[str, bool]]:
    """All but the folders, each with whether it is a plain file. The only links followed are those of formats."""
    if storage.is_remote(folder):
        yield from ((name, True) for name in storage.sizes(folder) if entries is None or entry_of(name) in entries)
    elif os.path.isdir(folder):
        yield from _walk(folder, "", entries)


def _walk(folder: str, prefix: str, only: Collection[str] | None) -> Iterator[tuple[str, bool]]:
    with os.scandir(folder) as scan:
        found = [each for each in scan if only is None or each.name in only]
    for each in found:
        name = prefix + each.name
        if name in FORMATS and each.is_symlink() and not os.path.exists(each.path):
            continue  # refused only if that format is to be written
        if each.is_dir(follow_symlinks=name in FORMATS) and each.name not in _HARMLESS and os.access(each, os.R_OK):
            yield from _walk(each.path, f"{name}/", None)
        else:
            yield name, each.is_file(follow_symlinks=False)


def linked_formats(folder: str) -> dict[str, str]:
    """Where each format's folder really is, if it is a link."""
    if storage.is_remote(folder):
        return {}
    return {name: os.path.realpath(f"{folder}/{name}") for name in FORMATS if os.path.islink(f"{folder}/{name}")}


def refuse_unfit_folders(folder: str, entries: Collection[str]) -> None:
    """The folders that are to be written must be writable, and each must serve one format of one data set."""
    if storage.is_remote(folder):
        return
    links = linked_formats(folder)
    for name, target in links.items():
        if name not in entries:
            continue
        link = f"{folder}/{name} is a link to {target}"
        if not os.path.isdir(target):
            raise UsageError(f"{link}, and there is no such folder. Mount or make it, or remove the link.")
        others = [folder, *(os.path.realpath(f"{folder}/{other}") for other in FORMATS if other != name)]
        parent, last = os.path.split(target)
        if target in others or (last in FORMATS and os.path.exists(f"{parent}/{MANIFEST_FILE}")):
            raise UsageError(f"{link}, which another format or data set uses. Link it to a folder of its own.")
    for path in (folder, *(f"{folder}/{name}" for name in entries)):
        if os.path.isdir(path) and not os.access(path, os.W_OK | os.X_OK):
            raise UsageError(f"cannot write to {path}. Make it writable, or choose another --output-dir.")


def first_inside(paths: Collection[str], folders: list[str]) -> str | None:
    """The first of the files that lies in one of the folders, through whatever links."""
    roots = tuple(f"{_real(folder)}/" for folder in folders if storage.is_remote(folder) or os.path.exists(folder))
    if not roots:
        return None
    parents: dict[str, str] = {}  # there may be millions of files, in few folders
    for path in paths:
        parent, name = posixpath.split(path)
        if parent not in parents:
            parents[parent] = _real(parent)
        is_link = not storage.is_remote(path) and os.path.islink(path)
        if f"{parents[parent]}/{name}".startswith(roots) or (is_link and _real(path).startswith(roots)):
            return path
    return None


def _real(location: str) -> str:
    return location.replace("s3a://", "s3://", 1) if storage.is_remote(location) else os.path.realpath(location)
