"""A trial's imitated store: one server on each node, which ends with the rank that started it."""

import asyncio
import errno
import mmap
import os
import secrets
import socket
import traceback
from collections.abc import Callable
from typing import Any

import psutil

from feedbench.actors.contracts import storage
from feedbench.actors.contracts.imitation import BUCKET, Imitation
from feedbench.actors.contracts.manifest import MANIFEST_FILE, Prepared
from feedbench.actors.contracts.names import INDEX_FILE
from feedbench.actors.imitation.server import REGION, REQUESTS, SENT_BYTES, Server
from feedbench.actors.metrics.family import STRANGERS

_LOOPBACK = "127.0.0.1"
_PREFIX = "data"


def as_imitated(data: Prepared) -> Prepared:
    return data.model_copy(update={"folder": f"s3://{BUCKET}/{_PREFIX}"})


def served_files(data: Prepared) -> dict[str, str]:
    """The data set's own files, by their keys."""
    paths = data.files_of({*data.manifest.entries, *data.manifest.formats})
    described = f"{data.folder}/{INDEX_FILE if data.is_in_place else MANIFEST_FILE}"
    paths += [described] if storage.exists(described) else []
    return {_PREFIX + path.removeprefix(data.folder): path for path in paths}


def start_server(files: dict[str, str], imitation: Imitation, key: tuple[str, str], listener: socket.socket) -> Any:
    """Returns its process and its counts."""
    counts, parent = memoryview(mmap.mmap(-1, 16)).cast("q"), os.getpid()

    async def parent_has_ended() -> None:
        while os.getppid() == parent:
            await asyncio.sleep(1)

    if not (pid := os.fork()):
        try:
            asyncio.run(Server(files, imitation, key, counts).serve(listener, parent_has_ended))
        except Exception:
            traceback.print_exc()
        finally:
            os._exit(0)
    listener.close()
    return psutil.Process(pid), counts


def variables_for(port: int, key: tuple[str, str]) -> dict[str, str]:
    """What points every S3 client here."""
    endpoint = f"http://{_LOOPBACK}:{port}"
    variables = dict.fromkeys(("AWS_ENDPOINT_URL", "AWS_ENDPOINT_URL_S3", "S3_ENDPOINT_URL"), endpoint)
    variables |= dict.fromkeys(("AWS_CONFIG_FILE", "AWS_SHARED_CREDENTIALS_FILE"), os.devnull)
    variables |= {
        name: f"{_LOOPBACK},{os.environ.get(name, os.environ.get(name.swapcase(), ''))}"
        for name in ("no_proxy", "NO_PROXY")
    }
    variables |= {"AWS_REGION": REGION, "AWS_DEFAULT_REGION": REGION, "AWS_ALLOW_HTTP": "true"}
    return variables | {
        "AWS_ACCESS_KEY_ID": key[0],
        "AWS_SECRET_ACCESS_KEY": key[1],
        "AWS_EC2_METADATA_DISABLED": "true",
    }


class ImitatedStore:
    """Every rank makes one. All nodes use one port, since Ray Data's tasks are told the address by rank 0."""

    def __init__(self, data: Prepared, imitation: Imitation, is_first_here: bool, share: Callable[[Any], Any]) -> None:
        listener: socket.socket | None = None

        def choose() -> tuple[int, tuple[str, str]]:
            nonlocal listener
            listener = socket.create_server((_LOOPBACK, 0))
            return listener.getsockname()[1], (secrets.token_hex(10).upper(), secrets.token_hex(20))

        port, key = share(choose)
        if is_first_here and not listener:
            try:
                listener = socket.create_server((_LOOPBACK, port))
            except OSError as error:  # nodes that share a machine share its server. Any other would refuse the key
                if error.errno != errno.EADDRINUSE:
                    raise
        self._process, self._counts, self._counted = None, [0, 0], [0, 0]
        if listener:
            self._process, self._counts = start_server(served_files(data), imitation, key, listener)
            STRANGERS.add(self._process.pid)
        for name in [name for name in os.environ if name.startswith(("AWS_", "FSSPEC_S3"))]:
            del os.environ[name]
        os.environ.update(variables_for(port, key))

    def cpu_seconds(self) -> float:
        return sum(self._process.cpu_times()[:2]) if self._process else 0

    def since_last_asked(self) -> tuple[int, int]:
        """The bytes that this node's server sent, and the requests."""
        before, self._counted = self._counted, list(self._counts)
        return self._counted[SENT_BYTES] - before[SENT_BYTES], self._counted[REQUESTS] - before[REQUESTS]
