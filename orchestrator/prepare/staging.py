"""Where a data set is built, and when it takes the place of the one before it."""

import errno
import os
import posixpath
import re
import stat
from collections.abc import Collection, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext

from filelock import FileLock, Timeout

from feedbench.actors.contracts import storage
from feedbench.actors.contracts.errors import UsageError
from feedbench.actors.contracts.manifest import MANIFEST_FILE, Manifest, Prepared, open_prepared
from feedbench.actors.contracts.permissions import copy_permissions
from feedbench.orchestrator.prepare import data_lock, ownership, publishing
from feedbench.orchestrator.prepare.publishing import Change
from feedbench.orchestrator.prepare.room import TooLittleRoom

_KEY = "key"  # says what the work is for, and that the folder is feedbench's
_KEY_TEXT = re.compile(rb"\d+ [0-9a-f]{64} .*")
_CHANGE = "change.json"  # there from when all is written until all is in place
_WORK_FOLDERS = ("done", "new", "spool", "unpacked", "probes", "sample")


class Staging:
    """`<modality>` is whole whenever it has a manifest. All unfinished work lies in `.<modality>.partial` beside it."""

    def __init__(self, folder: str) -> None:
        self._is_local = not storage.is_remote(folder)
        self.folder = os.path.realpath(folder) if self._is_local else folder
        parent, name = posixpath.split(self.folder)
        self.work = posixpath.join(parent, f".{name}.partial")
        self.new = f"{self.work}/new"
        self._lock = posixpath.join(parent, f".{name}.lock")

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Object stores have no locks, so there two prepares at once are not told apart."""
        if not self._is_local:
            yield
            return
        parent, name = posixpath.split(self._lock)
        if os.path.islink(self._lock) or (os.path.exists(self._lock) and os.path.getsize(self._lock)):
            raise ownership.foreign_files_error(parent, [name])  # taking the lock may empty it
        try:
            lock = FileLock(self._lock).acquire(timeout=0)
        except Timeout:
            raise UsageError(f"another prepare is writing {self.folder}. Wait for it to end.") from None
        except OSError as error:
            raise UsageError(f"cannot write to {parent}: {error.strerror}.") from error
        with lock:
            yield

    @contextmanager
    def giving_room_back(self) -> Iterator[None]:
        """Unfinished work is kept for a rerun, unless it has filled a disk that others need too."""
        try:
            yield
        except TooLittleRoom:
            self.discard()
            raise
        except storage.WriteError as error:
            if error.errno not in (errno.ENOSPC, errno.EDQUOT):
                raise
            remedy = "Make room there, or set TMPDIR to a folder on another disk"
            places = [self.work, self.folder, *ownership.linked_formats(self.folder).values()]
            if f"{error.filename}/".startswith(tuple(f"{place}/" for place in places)):
                if self._key() and not storage.exists(f"{self.work}/{_CHANGE}"):
                    self.discard()
                remedy = "The unfinished work is removed. Make room, name fewer --formats, or change --output-dir"
            raise storage.WriteError(error.errno, f"{error.strerror}. {remedy}", error.filename) from None

    def current(self) -> Prepared | None:
        """The data set that is there now. A folder that holds anything else is refused."""
        if self._key() and storage.exists(location := f"{self.work}/{_CHANGE}"):  # killed while publishing
            change = Change.model_validate_json(storage.read(location))
            with self._keeping_runs_out(change):
                self._apply(change)
        if storage.filesystem(self.folder).isfile(self.folder):
            raise UsageError(f"{self.folder} is a file. Choose another --output-dir.")
        prepared = open_prepared(self.folder)
        if not prepared:
            ownership.refuse_foreign_files(self.folder, None)
        return prepared

    def begin(self, key: str, entries: Collection[str], afresh: bool) -> None:
        """Keep unfinished work only if it was for the same result."""
        self._refuse_foreign_work()
        if afresh or self._key() != key.encode():
            self.discard()
            storage.write(f"{self.work}/{_KEY}", key)
        if self._is_local and os.path.isdir(self.folder):
            # The work is then as private as the data set, and new files get the group and ACL that they would there.
            pairs = [(self.folder, self.work), (self.folder, self.new)]
            for model, path in pairs + [(f"{self.folder}/{name}", f"{self.new}/{name}") for name in entries]:
                if os.path.isdir(model):
                    os.makedirs(path, exist_ok=True)
                    copy_permissions(model, path)

    def _key(self) -> bytes | None:
        location = f"{self.work}/{_KEY}"
        text = storage.read(location) if storage.filesystem(location).isfile(location) else b""
        return text if _KEY_TEXT.fullmatch(text) else None

    def _refuse_foreign_work(self) -> None:
        if self._is_local and os.path.lexists(self.work) and not stat.S_ISDIR(os.lstat(self.work).st_mode):
            parent, name = posixpath.split(self.work)
            raise ownership.foreign_files_error(parent, [name])
        ours = {_KEY, _CHANGE, *_WORK_FOLDERS} if self._key() else set()
        others = [name for name in storage.children(self.work) if name not in ours and not storage.is_draft(name)]
        if others and (foreign := [name for name, _ in ownership.files_in(self.work, others)]):
            raise ownership.foreign_files_error(self.work, foreign)

    def discard(self) -> None:
        """Takes no room. The markers go first, so that what a kill leaves cannot pass for finished work."""
        storage.remove(f"{self.work}/done")
        storage.remove_files(self.work, [_CHANGE])
        for name in _WORK_FOLDERS[1:]:
            storage.remove(f"{self.work}/{name}")
        storage.remove_files(self.work, [*filter(storage.is_draft, storage.children(self.work)), _KEY])
        if self._is_local and os.path.isdir(self.work) and not os.listdir(self.work):
            os.rmdir(self.work)

    def publish(self, manifest: Manifest, change: Change, remark: str) -> None:
        """`remark` is added to the refusal, if a run is reading the files that would change."""
        if self._is_local:
            if taken := [name for name in change.written if os.path.isdir(f"{self.folder}/{name}")]:
                raise ownership.foreign_files_error(self.folder, taken)
            publishing.remove_incoming(self.folder, change)
        with self._keeping_runs_out(change, remark):
            storage.write(f"{self.new}/{MANIFEST_FILE}", manifest.model_dump_json(indent=1))
            storage.write(f"{self.work}/{_CHANGE}", change.model_dump_json())
            self._apply(change)

    def _keeping_runs_out(self, change: Change, remark: str = "") -> AbstractContextManager[None]:
        return data_lock.changing(self.folder, remark) if change.outdated else nullcontext()

    def _apply(self, change: Change) -> None:
        if not self._is_local:
            publishing.copy_into_place(self.new, self.folder, change)
        else:
            try:
                with storage.naming(self.folder):
                    publishing.bring_near(self.new, self.folder, change)
            except OSError:  # the old data set is whole, and no later prepare must be held to this change
                publishing.remove_incoming(self.folder, change)
                self.discard()
                raise
            publishing.rename_into_place(self.folder, change)
            publishing.remove_incoming(self.folder, change)
        self.discard()
