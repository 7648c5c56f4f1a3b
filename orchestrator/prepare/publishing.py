"""Moves finished files into a data set's folder.

Files are moved one by one, and no folder is replaced, so that links, permissions and all else of the user's stay.
Each step is safe to run again from any point at which it was killed.
"""

import os
import posixpath
import shutil
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

from feedbench.actors.contracts import storage
from feedbench.actors.contracts.base import Frozen
from feedbench.actors.contracts.manifest import MANIFEST_FILE
from feedbench.actors.contracts.permissions import copy_permissions, hands_down

INCOMING = ".feedbench-incoming"  # in each folder, so that the last move is a rename even on another disk
_COPIES_AT_ONCE = 32
_TICK_SECONDS = 0.011  # the kernel stamps files with a clock that ticks 100 times a second, or more
_QUICK_TO_READ_BYTES = 64 << 20


class Change(Frozen):
    """What a prepare does to a data set. Files go by their names in the manifest."""

    written: dict[str, int]  # size in bytes
    outdated: list[str]  # the files that are overwritten or deleted
    replaces: bool  # the samples are other ones, so the old manifest must go first

    @property
    def deleted(self) -> list[str]:
        return [name for name in self.outdated if name not in self.written]

    @property
    def folders(self) -> set[str]:
        return {posixpath.dirname(name) for name in (*self.written, MANIFEST_FILE)}


def copy_into_place(new: str, folder: str, change: Change) -> None:
    """For an object store, which has no rename."""
    if not storage.exists(f"{new}/{MANIFEST_FILE}"):
        return
    fs = storage.filesystem(folder)

    def copy(name: str) -> None:
        fs.cp_file(f"{new}/{name}", f"{folder}/{name}")  # `copy` would take the names for globs

    if change.replaces:
        storage.remove_files(folder, [MANIFEST_FILE])
    storage.remove_files(folder, change.deleted)
    with ThreadPoolExecutor(_COPIES_AT_ONCE) as pool:
        list(pool.map(copy, change.written))
    _let_the_clock_tick(change, whole_seconds=True)
    copy(MANIFEST_FILE)
    storage.remove_files(new, [MANIFEST_FILE])


def bring_near(new: str, folder: str, change: Change) -> None:
    """The first step on a disk, which does all that can fail for want of room. The old data set is whole after it."""
    if not os.path.exists(f"{new}/{MANIFEST_FILE}"):
        return
    os.makedirs(folder, exist_ok=True)
    for name in sorted(change.folders):
        if not os.path.isdir(path := f"{folder}/{name}"):
            os.mkdir(path)
            copy_permissions(os.path.dirname(path), path)
        os.makedirs(f"{path}/{INCOMING}", exist_ok=True)
    models = _models(folder, change)
    for name in (*change.written, MANIFEST_FILE):
        source, target = f"{new}/{name}", f"{folder}/{name}"
        if os.path.exists(source):
            if model := target if os.path.exists(target) else models.get(posixpath.dirname(name)):
                copy_permissions(model, source)
            with storage.naming(os.path.realpath(os.path.dirname(target))):
                shutil.move(source, _incoming(target), _copy_with_permissions if model else shutil.copyfile)


def rename_into_place(folder: str, change: Change) -> None:
    """The second step on a disk."""
    manifest = f"{folder}/{MANIFEST_FILE}"
    if not os.path.exists(_incoming(manifest)):
        return
    if change.replaces:
        storage.remove_files(folder, [MANIFEST_FILE])
    storage.remove_files(folder, change.deleted)
    for name in sorted({posixpath.dirname(name) for name in change.deleted} - change.folders, reverse=True):
        with suppress(OSError):  # a link stays, and so does a folder with anything in it
            os.rmdir(f"{folder}/{name}")
    for name in change.written:
        with suppress(FileNotFoundError):
            os.replace(_incoming(f"{folder}/{name}"), f"{folder}/{name}")
    _let_the_clock_tick(change, whole_seconds=not os.stat(folder).st_ctime_ns % 10**9)
    os.utime(_incoming(manifest))
    os.replace(_incoming(manifest), manifest)


def remove_incoming(folder: str, change: Change) -> None:
    for name in sorted(change.folders):  # the manifest's first: without it, the others are never put in place
        storage.remove(posixpath.join(folder, name, INCOMING))


def _incoming(path: str) -> str:
    return posixpath.join(posixpath.dirname(path), INCOMING, posixpath.basename(path))


def _models(folder: str, change: Change) -> dict[str, str]:
    """For each folder, the old file whose permissions go to the files that have no forerunner of their name."""
    models = {}
    if os.path.exists(manifest := f"{folder}/{MANIFEST_FILE}"):
        models = {name: manifest for name in change.folders if not hands_down(f"{folder}/{name}")}
    present = [name for name in change.outdated if os.path.exists(f"{folder}/{name}")]
    return models | {posixpath.dirname(name): f"{folder}/{name}" for name in present}


def _copy_with_permissions(source: str, target: str) -> None:
    open(target, "wb").close()
    os.chmod(target, 0o600)  # until it is whole, and has its own
    shutil.copyfile(source, target)
    copy_permissions(source, target)


def _let_the_clock_tick(change: Change, whole_seconds: bool) -> None:
    """Every run verifies the files that are no older than the manifest, so it must be stamped later than they are."""
    time.sleep(1 if whole_seconds and sum(change.written.values()) > _QUICK_TO_READ_BYTES else _TICK_SECONDS)
