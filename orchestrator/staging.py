"""Where a data set is built, and how it takes the place of the one before it."""

import os
import posixpath
from collections.abc import Iterator
from contextlib import contextmanager

from filelock import FileLock, Timeout

from actors.contracts import storage
from actors.contracts.errors import UsageError
from actors.contracts.manifest import MANIFEST_FILE, Manifest, Prepared, open_prepared
from actors.prepare.sources.listing import is_litter
from analysis.text import listed


class Staging:
    """`<modality>` is only ever whole. All unfinished work lies in `.<modality>.partial` beside it."""

    def __init__(self, folder: str) -> None:
        self.folder = folder if storage.is_remote(folder) else os.path.realpath(folder)
        parent, name = posixpath.split(self.folder)
        self.work = f"{parent}/.{name}.partial"
        self.new = f"{self.work}/new"
        self._old = f"{self.work}/old"
        self._lock = f"{parent}/.{name}.lock"

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Object stores have no locks, so there two prepares at once are not told apart."""
        if storage.is_remote(self.folder):
            yield
            return
        try:
            lock = FileLock(self._lock).acquire(timeout=0)
        except Timeout:
            raise UsageError(f"another prepare is writing {self.folder}. Wait for it to end.") from None
        except OSError as error:
            raise UsageError(f"cannot write to {posixpath.dirname(self.folder)}: {error.strerror}.") from error
        with lock:
            yield

    def current(self) -> Prepared | None:
        """The data set that is there now. A folder that holds anything else is refused."""
        if storage.exists(f"{self.work}/ready"):  # a prepare was killed while publishing
            self._swap()
        if storage.filesystem(self.folder).isfile(self.folder):
            raise UsageError(f"{self.folder} is a file. Choose another --output-dir.")
        prepared = open_prepared(self.folder)
        if not prepared:
            self.refuse_foreign_files(None)
        return prepared

    def refuse_foreign_files(self, prepared: Prepared | None) -> None:
        ours = {MANIFEST_FILE, *prepared.manifest.files} if prepared else set()
        names = [name for name in storage.sizes(self.folder) if name not in ours]
        if foreign := [name for name in names if posixpath.basename(name) not in (".DS_Store", "Thumbs.db")]:
            raise UsageError(
                f"{self.folder} holds files that feedbench did not write "
                f"({listed(sorted(foreign, key=is_litter), 3)}), "
                "so it is left as it is. Move them, or choose another --output-dir."
            )

    def begin(self, key: str) -> None:
        """Keep unfinished work only if it was for the same result."""
        marker = f"{self.work}/key"
        if not (storage.exists(marker) and storage.read(marker).decode() == key):
            self.discard()
            storage.write(marker, key)

    def discard(self) -> None:
        storage.remove(self.work)

    def publish(self, manifest: Manifest, replace: bool) -> None:
        """Put the new folder in place of the data set, or add its entries to it."""
        storage.write(f"{self.new}/{MANIFEST_FILE}", manifest.model_dump_json(indent=1))
        storage.write(f"{self.work}/ready", "replace" if replace else "add")
        self._swap()

    def _swap(self) -> None:
        """Safe to run again from any point at which it was killed."""
        replace = storage.read(f"{self.work}/ready") == b"replace"
        names = sorted(storage.children(self.new), key=MANIFEST_FILE.__eq__)  # the manifest last
        fs = storage.filesystem(self.folder)
        if MANIFEST_FILE not in names:
            pass
        elif storage.is_remote(self.folder):  # no rename: the data set is without a manifest while it is copied
            if replace:
                if fs.exists(manifest := f"{self.folder}/{MANIFEST_FILE}"):
                    fs.rm_file(manifest)
                storage.remove(self.folder)
            files = [name for name in storage.sizes(self.new) if name != MANIFEST_FILE]
            for group in (files, [MANIFEST_FILE]):
                fs.copy([f"{self.new}/{name}" for name in group], [f"{self.folder}/{name}" for name in group])
        elif replace:
            if os.path.exists(self.folder):
                os.rename(self.folder, self._old)
            os.rename(self.new, self.folder)
        else:
            for name in names:
                if os.path.isdir(f"{self.folder}/{name}"):  # a format that lost a file
                    storage.remove(f"{self.folder}/{name}")
                os.replace(f"{self.new}/{name}", f"{self.folder}/{name}")
        storage.write(f"{self.work}/key", "published")  # what is left must not pass for unfinished work
        fs.rm_file(f"{self.work}/ready")
        self.discard()
