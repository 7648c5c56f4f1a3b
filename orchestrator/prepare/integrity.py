"""Whether the files of a data set are still those that prepare wrote."""

import errno
import os
from collections.abc import Iterable
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait
from contextlib import suppress

from feedbench.actors.contracts import storage
from feedbench.actors.contracts.checksums import FileSum, is_intact
from feedbench.actors.contracts.manifest import MANIFEST_FILE, Prepared, entry_of
from feedbench.analysis.text import size
from feedbench.orchestrator.console import say

_THREADS = 8
_FIRST_LINE_SECONDS, _NEXT_LINE_SECONDS = 2.0, 15.0


def corrupt_files(data: Prepared, folders: Iterable[str], only_touched: bool) -> list[str]:
    """The files under these top-level entries that are gone, resized or fail their checksum, named as in the manifest.

    With `only_touched`, only the files that changed at or after the manifest's writing are read.
    """
    wanted, manifest = set(folders), data.manifest
    sizes = {name: length for name, length in manifest.files.items() if entry_of(name) in wanted}
    found = storage.statuses(data.folder, [*sizes, MANIFEST_FILE])
    since = found[MANIFEST_FILE].written_ns if only_touched and MANIFEST_FILE in found else 0
    corrupt = {name for name, length in sizes.items() if name not in found or found[name].size != length}
    to_read = {
        name: FileSum(length, manifest.checksums[name])
        for name, length in sizes.items()
        if name not in corrupt and name in manifest.checksums and found[name].touched_ns >= since
    }
    return sorted(corrupt.union(_failing(data.folder, to_read)))


def mark_verified(data: Prepared) -> None:
    """After a full check. A copy or a chmod touches every file, and each run would read them all again."""
    found = storage.statuses(data.folder, [*data.manifest.checksums, MANIFEST_FILE])
    manifest, location = found.pop(MANIFEST_FILE, None), f"{data.folder}/{MANIFEST_FILE}"
    if manifest and any(status.touched_ns > manifest.written_ns for status in found.values()):
        with suppress(OSError, storage.StoreError):  # the data may be read-only
            if storage.is_remote(location):
                storage.write(location, storage.read(location))
            else:
                os.utime(location)


def _failing(folder: str, files: dict[str, FileSum]) -> list[str]:
    pool = ThreadPoolExecutor(_THREADS)
    try:
        checks = {pool.submit(_passes, f"{folder}/{name}", expected): name for name, expected in files.items()}
        total, seconds = sum(file.size for file in files.values()), _FIRST_LINE_SECONDS
        while True:
            done, left = wait(checks, seconds, FIRST_EXCEPTION)
            failing = [checks[check] for check in done if not check.result()]
            if not left:
                return failing
            say(f"Verifying {folder}: {size(sum(files[checks[check]].size for check in done))} of {size(total)}")
            seconds = _NEXT_LINE_SECONDS
    finally:
        pool.shutdown(wait=False, cancel_futures=True)


def _passes(location: str, expected: FileSum) -> bool:
    try:
        return is_intact(location, expected)
    except OSError as error:
        if error.errno != errno.EIO:  # which is how a disk, or a file system with checksums, reports damage
            raise
        return False
