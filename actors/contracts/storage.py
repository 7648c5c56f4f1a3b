"""Files in a folder or on an object store, addressed by one string: a path or a URI."""

import errno
import os
import re
import shutil
import stat
import tempfile
import uuid
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from itertools import takewhile
from pathlib import Path
from typing import IO, Any, NamedTuple

import fsspec

from feedbench.actors.contracts import s3
from feedbench.actors.contracts.permissions import copy_permissions
from feedbench.actors.contracts.store_errors import StoreError as StoreError
from feedbench.actors.contracts.store_errors import explain as explain

_DRAFT = re.compile(r"\.[0-9a-f]{32}\.tmp")
_ONLY_OF_WRITING = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EROFS)


class WriteError(OSError):
    """A local file could not be written. The fault is never that of the input."""

    def __str__(self) -> str:
        return f"cannot write to {self.filename}: {self.strerror}."


class Status(NamedTuple):
    size: int
    written_ns: int
    touched_ns: int  # the last change of any kind, which no program can set back


def is_remote(location: str) -> bool:
    return "://" in location


def absolute(location: str | os.PathLike[str]) -> str:
    """The same place, named so that it holds from any folder."""
    text = os.fspath(location).removeprefix("file://")
    if typo := re.match(r"(s3|gs|https?):(?!//)/?", text):
        raise StoreError(
            f"a path begins with {typo[0]}, and not {typo[1]}://. In Python give a str: Path drops a slash."
        )
    return text.rstrip("/") if is_remote(text) else os.path.abspath(os.path.expanduser(text))


def common_folder(folders: Iterable[str]) -> str:
    """The deepest that holds them all. Unlike os.path.commonpath it leaves a URI whole."""
    levels = zip(*(folder.split("/") for folder in set(folders)), strict=False)
    return "/".join(names[0] for names in takewhile(lambda names: len(set(names)) == 1, levels))


def filesystem(location: str) -> Any:
    """Listings are never cached: other nodes write to the same folders."""
    if s3.is_s3(location):
        from feedbench.actors.compat import s3fs  # botocore is slow to import

        return s3fs.filesystem(location)
    protocol = location.partition("://")[0] if is_remote(location) else "file"
    try:
        return fsspec.filesystem(protocol, use_listings_cache=False)
    except (ValueError, ImportError) as error:
        raise StoreError(
            f"cannot use {location}: {explain(error).rstrip('.')}. Give a path or an s3:// URI."
        ) from error


def exists(location: str) -> bool:
    return bool(filesystem(location).exists(location))


def read(location: str) -> bytes:
    return filesystem(location).cat_file(location)


def open_stream(location: str) -> IO[bytes]:
    """A file to be read from its start to its end."""
    if is_remote(location):
        return filesystem(location).open(location, "rb", block_size=8 << 20)
    return open(location, "rb", buffering=1 << 16)


def write(location: str, content: bytes | str) -> None:
    """Readers see the old file or the new one, never a part."""
    content = content.encode() if isinstance(content, str) else content
    if is_remote(location):
        filesystem(location).pipe_file(location, content)
        return
    path = Path(location)
    draft = path.with_name(f".{uuid.uuid4().hex}.tmp")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with draft.open("wb") as file:
            if path.is_file():
                copy_permissions(path, draft)
            file.write(content)
        draft.replace(path)
    except OSError as error:
        raise WriteError(error.errno, error.strerror, location) from error
    finally:
        with suppress(OSError):
            draft.unlink()


def is_draft(name: str) -> bool:
    """Whether a file is one that a killed `write` left behind."""
    return bool(_DRAFT.fullmatch(name))


@contextmanager
def naming(folder: str) -> Iterator[None]:
    """A failure to write below this folder becomes a WriteError: the error of a full disk names no path by itself."""
    try:
        yield
    except WriteError:
        raise
    except OSError as error:
        is_here = f"{error.filename}/".startswith(f"{folder}/")
        if error.errno and (is_here or error.errno in _ONLY_OF_WRITING):
            raise WriteError(error.errno, os.strerror(error.errno), error.filename if is_here else folder) from error
        raise


def statuses(folder: str, names: Iterable[str]) -> dict[str, Status]:
    """Of those of these files below a folder that are there. Links are followed."""
    found = {}
    if is_remote(folder):
        listing = _listing(folder)
        for name in listing.keys() & names:
            time = listing[name].get("LastModified")
            time_ns = int(time.timestamp() * 1e9) if time else 0
            found[name] = Status(listing[name]["size"], time_ns, time_ns)
        return found
    for name in names:
        with suppress(OSError):
            status = os.stat(f"{folder}/{name}")
            if stat.S_ISREG(status.st_mode):
                found[name] = Status(status.st_size, status.st_mtime_ns, status.st_ctime_ns)
    return found


def sizes(folder: str) -> dict[str, int]:
    """The size in bytes of every file below a folder, by relative path. A missing folder is empty."""
    return {name: info["size"] for name, info in _listing(folder).items()}


def _listing(folder: str) -> dict[str, dict[str, Any]]:
    fs = filesystem(folder)
    root = folder.partition("://")[2].rstrip("/") + "/" if is_remote(folder) else f"{os.path.abspath(folder)}/"
    found = fs.find(folder, detail=True)
    return {name.removeprefix(root): info for name, info in found.items() if name.startswith(root)}


def children(folder: str) -> list[str]:
    """The names directly in a folder, sorted. A missing folder is empty."""
    fs = filesystem(folder)
    return (
        sorted(os.path.basename(name.rstrip("/")) for name in fs.ls(folder, detail=False)) if fs.isdir(folder) else []
    )


def remove(folder: str) -> None:
    if is_remote(folder):
        remove_files(folder, sizes(folder))
    elif os.path.lexists(folder):
        shutil.rmtree(folder)


def remove_files(folder: str, names: Iterable[str]) -> None:
    """Delete these files below a folder, and no others. Some may be gone already."""
    locations = [f"{folder}/{name}" for name in names]
    fs = filesystem(folder)
    if s3.is_s3(folder):
        fs.remove_exactly(locations)
        return
    for location in locations:
        with suppress(FileNotFoundError):
            fs.rm_file(location)


@contextmanager
def scratch_folder() -> Iterator[Path]:
    with tempfile.TemporaryDirectory(prefix="feedbench-") as folder, naming(folder):
        yield Path(folder)


@contextmanager
def writable(folder: str) -> Iterator[Path]:
    """A local folder whose files are in `folder` afterwards, for writers that need real files."""
    if not is_remote(folder):
        with naming(folder):
            Path(folder).mkdir(parents=True, exist_ok=True)
            yield Path(folder)
        return
    with scratch_folder() as scratch:
        yield scratch
        for path in scratch.rglob("*"):
            if path.is_file():
                filesystem(folder).put_file(str(path), f"{folder}/{path.relative_to(scratch)}")


def first_unreachable(locations: list[str]) -> str | None:
    """The first place that this node cannot see, with the cause if there is more to it than its absence."""
    for location in locations:
        try:
            filesystem(location).info(location)
        except FileNotFoundError:
            return location
        except Exception as error:  # each store's client has errors of its own
            return f"{location} ({explain(error)})"
    return None
