"""Finding a folder's shards, and mapping them without keeping them open."""

import ctypes
import os
import re
import resource
from contextlib import suppress
from pathlib import Path

import pyarrow as pa

from feedbench.actors.contracts.errors import UsageError
from feedbench.actors.contracts.manifest import open_prepared

REMEDY = "Copy the folder again, or write it again with feedbench prepare."
_SHARD_NAME = re.compile(r"shard-\d{6}\.arrow")
_MAP_LIMIT = Path("/proc/sys/vm/max_map_count")
_SPARE_MAPS = 2000  # for the threads, libraries and large arrays that the process has yet to make

_madvise = ctypes.CDLL(None).madvise
_madvise.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int


def find_shards(folder: Path) -> list[Path]:
    files = sorted(file for file in folder.glob("*.arrow") if not file.name.startswith("."))
    if not folder.is_dir():
        raise UsageError(f"there is no folder {folder}.")
    if not files and (folder / "arrow").is_dir():
        raise UsageError(f"{folder} is a whole data set. Name its folder {folder / 'arrow'}.")
    if not files and (within := sorted(folder.glob("*/arrow"))):
        raise UsageError(f"{folder} holds whole data sets. Name the arrow folder of one, such as {within[0]}.")
    if not files:
        raise UsageError(f"{folder} holds no .arrow files. Write them with feedbench prepare --formats arrow.")
    if listed := _listed_sizes(folder) or _listed_sizes(folder.resolve()):
        found = {file.name: file.stat().st_size for file in files if file.exists()}
        if missing := listed.keys() - found.keys():
            raise UsageError(f"{folder / min(missing)} is missing: the data set's manifest lists it. {REMEDY}")
        if strays := found.keys() - listed.keys():
            raise UsageError(f"{folder / min(strays)} is not in the data set's manifest. Move it out of the folder.")
        if changed := [name for name in found if found[name] != listed[name]]:
            raise UsageError(f"{folder / changed[0]} is not of the size that the data set's manifest gives. {REMEDY}")
    return files


def _listed_sizes(folder: Path) -> dict[str, int]:
    """Empty for a folder that was copied alone, which may lie beside some other program's manifest.json."""
    with suppress(UsageError):
        if folder.name == "arrow" and (prepared := open_prepared(str(folder.parent))):
            files = prepared.manifest.files
            return {os.path.basename(name): files[name] for name in files if name.startswith("arrow/shard")}
    return {}


def are_prepared(files: list[Path]) -> bool:
    return any(_SHARD_NAME.fullmatch(file.name) for file in files)


def map_files(files: list[Path]) -> list[pa.Buffer]:
    """A buffer keeps its mapping alive, but no descriptor, as Python's mmap would."""
    with suppress(OSError):  # only Linux has the limit
        limit = int(_MAP_LIMIT.read_text())
        needed = len(files) + Path("/proc/self/maps").read_bytes().count(b"\n") + _SPARE_MAPS
        if needed > limit:
            raise UsageError(
                f"{files[0].parent} has {len(files):,} shards, and vm.max_map_count={limit} does not let this process "
                f"map them all. Prepare it with fewer --shards, or run sysctl -w vm.max_map_count={2 * needed}."
            )
    buffers = []
    for file in files:
        try:
            with pa.memory_map(os.fsencode(file)) as mapped:
                buffers.append(mapped.read_buffer())
        except OSError as error:
            raise UsageError(f"cannot map {file}: {error}") from error
    return buffers


def advise(address: int, size: int, advice: int) -> None:
    """Only a hint, so a refusal is no error. `address` lies at the beginning of a page."""
    _madvise(address, size, advice)


class ReadAhead:
    """Whether to ask for a window's pages. Asking for those that are there takes a tenth of the time on tokens.

    It stops after some windows with no read from a disk, and after twice as many each time that was too soon.
    """

    def __init__(self) -> None:
        self._reads, self._quiet_windows, self._patience = -1, 0, 2

    def is_needed(self) -> bool:
        usage = resource.getrusage(resource.RUSAGE_SELF)
        if (reads := usage.ru_inblock + usage.ru_majflt) == self._reads:
            self._quiet_windows += 1
        else:
            if self._quiet_windows >= self._patience:
                self._patience *= 2
            self._reads, self._quiet_windows = reads, 0
        return self._quiet_windows < self._patience
