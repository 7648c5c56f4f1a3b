"""Arrow files on S3. The loop's process fetches a window's record batches into memory that its workers share."""

import ctypes
import mmap
import os
import weakref
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cached_property
from typing import Any

import numpy as np
import orjson
import pyarrow as pa
from obstore.exceptions import BaseError

from feedbench.actors.contracts import s3, storage
from feedbench.actors.contracts.errors import UsageError
from feedbench.actors.contracts.names import ARROW_INDEX
from feedbench.actors.contracts.secrets import redact
from feedbench.actors.contracts.store_errors import StoreError
from feedbench.actors.loaders.arrow_loader.files import REMEDY
from feedbench.actors.loaders.arrow_loader.order import Blocks
from feedbench.actors.loaders.arrow_loader.rows import Column, Located, Memory, has_sound_offsets

_BLOCKS_IN_A_WINDOW = 64
_REQUESTS_IN_FLIGHT = 64
_MOST_WINDOWS = 256  # that can be held at once. Only those in use take memory: three, unless batches are larger
_ALIGNMENT = 64
_CLOSE_ON_EXEC = 1


def _client(folder: str) -> Any:
    import boto3
    from obstore.auth.boto3 import Boto3CredentialProvider
    from obstore.store import S3Store

    access, (bucket, _, prefix) = s3.access(folder), folder.partition("://")[2].partition("/")
    settings: dict[str, Any] = {"region": access.region} | ({"endpoint": access.endpoint} if access.endpoint else {})
    if access.anonymous:
        settings["skip_signature"] = True
    else:
        settings["credential_provider"] = Boto3CredentialProvider(boto3.Session(region_name=access.region))
    return S3Store(bucket, prefix=prefix or None, client_options={"allow_http": True}, **settings)


def _cannot_read(location: str, error: Exception) -> StoreError:
    return StoreError(f"cannot read {location}: {redact(str(error).partition(chr(10))[0]).rstrip('.')}.")


def _lacks_an_index(folder: str) -> UsageError:
    names = storage.children(folder)  # which raises if there is no such bucket
    if any(name.endswith(".arrow") for name in names):
        return UsageError(
            f"{folder} has no {ARROW_INDEX}. Copy that hidden file too. If feedbench 0.5 or earlier wrote the data, "
            "run prepare again with --force."
        )
    if "arrow" in names:
        return UsageError(f"{folder} is a whole data set. Name its folder {folder}/arrow.")
    return UsageError(f"{folder} holds no .arrow files. Name the arrow folder of a prepared data set.")


class SharedRows:
    """All that a worker needs. Its memory has no name and is no part of /dev/shm."""

    is_remote = True

    def __init__(self, path: str, schema: pa.Schema, folder: str, lends_bytes: bool) -> None:
        self._arguments = path, schema, folder, lends_bytes
        with open(path, "r+b") as file:
            self.buffer = pa.py_buffer(mmap.mmap(file.fileno(), 0))
        self.columns = {field.name: Column(field, Memory([self.buffer]), folder, lends_bytes) for field in schema}

    def __reduce__(self) -> tuple[Any, ...]:
        return SharedRows, self._arguments


class _Slot:
    """A window's part of the memory, which is free again once nothing holds this."""

    def __init__(self, free: list[int]) -> None:
        if not free:
            raise UsageError("too many batches are on their way at once. Lower num_workers or prefetch_factor.")
        self.start = free.pop()
        weakref.finalize(self, free.append, self.start).atexit = False


class RemoteStore(SharedRows):
    def __init__(self, folder: str, lends_bytes: bool = False) -> None:
        self._folder, self._client = folder, _client(folder)
        try:
            index = orjson.loads(bytes(self._client.get(ARROW_INDEX).bytes()))
            self._schema = pa.ipc.read_schema(pa.py_buffer(bytes.fromhex(index["schema"])))
            self._names = [name for name, blocks in index["blocks"].items() for _ in blocks]
            self._offsets, self._sizes, rows = np.concatenate(list(index["blocks"].values())).T
        except FileNotFoundError:
            raise _lacks_an_index(folder) from None
        except BaseError as error:
            raise _cannot_read(f"{folder}/{ARROW_INDEX}", error) from error
        except (ValueError, KeyError, TypeError, OSError) as error:
            raise UsageError(f"{folder}/{ARROW_INDEX} is damaged, or not of the arrow format. {REMEDY}") from error
        self.blocks, self.rows = Blocks(np.append(0, rows.cumsum()), _BLOCKS_IN_A_WINDOW), int(rows.sum())
        self._rooms = -(-self._sizes // _ALIGNMENT) * _ALIGNMENT
        slot_bytes = int(np.sort(self._rooms)[-_BLOCKS_IN_A_WINDOW:].sum())
        self._free = [slot * slot_bytes for slot in reversed(range(_MOST_WINDOWS))]
        descriptor = ctypes.CDLL(None).memfd_create(
            b"feedbench-windows", _CLOSE_ON_EXEC
        )  # some builds of Python lack it
        weakref.finalize(self, os.close, descriptor).atexit = False
        os.ftruncate(descriptor, _MOST_WINDOWS * slot_bytes)
        super().__init__(f"/proc/{os.getpid()}/fd/{descriptor}", self._schema, folder, lends_bytes)
        self._bytes = np.frombuffer(self.buffer, np.uint8)

    @cached_property
    def _threads(self) -> ThreadPoolExecutor:
        return ThreadPoolExecutor(_REQUESTS_IN_FLIGHT, "feedbench-fetch")

    def request(self, blocks: np.ndarray) -> "_Window":
        slot, rooms = _Slot(self._free), self._rooms[blocks]
        places = zip(blocks.tolist(), (rooms.cumsum() - rooms).tolist(), strict=True)
        return _Window(self, slot, blocks, [self._threads.submit(self._fetch, block, slot, at) for block, at in places])

    def _fetch(self, block: int, slot: _Slot, at: int) -> list[tuple[int, int]]:
        """Returns the addresses of its columns."""
        name, size, start = self._names[block], int(self._sizes[block]), slot.start + at
        try:
            content = self._client.get_range(name, start=int(self._offsets[block]), length=size)
        except (BaseError, OSError) as error:
            raise _cannot_read(f"{self._folder}/{name}", error) from error
        try:
            self._bytes[start : start + size] = np.frombuffer(content, np.uint8)
            batch = pa.ipc.read_record_batch(self.buffer.slice(start, size), self._schema)
            batch.validate()
            ids = np.frombuffer(batch["id"].buffers()[1], np.int64, len(batch))
            pairs = list(zip(self.columns.values(), batch.columns, strict=True))
            if np.array_equal(ids, np.arange(*self.blocks.firsts[block : block + 2])) and all(
                has_sound_offsets(values) for column, values in pairs if column.varies
            ):
                return [column.addresses(values) for column, values in pairs]
        except (ValueError, OSError, EOFError, pa.ArrowException):
            pass
        raise UsageError(f"{self._folder}/{name} is damaged, or not the file that {ARROW_INDEX} describes. {REMEDY}")


class _Window:
    def __init__(self, store: RemoteStore, slot: _Slot, blocks: np.ndarray, fetches: list[Future[Any]]) -> None:
        self._store, self._slot, self._firsts, self._fetches = store, slot, store.blocks.firsts[blocks], fetches

    def __del__(self) -> None:
        for fetch in self._fetches:
            fetch.cancel()

    def locate(self, rows: np.ndarray) -> Located:
        for fetch in reversed(self._fetches):  # the last ends about last, so this wakes once
            fetch.exception()
        addresses = np.array([fetch.result() for fetch in self._fetches])
        batches = self._firsts.searchsorted(rows, "right") - 1
        within = rows - self._firsts[batches]
        columns = enumerate(self._store.columns.items())
        return {name: column.locate(addresses[:, index], batches, within) for index, (name, column) in columns}
