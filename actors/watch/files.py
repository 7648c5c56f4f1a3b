"""The files through which a watched script and `feedbench watch` speak."""

import json
import os
from functools import partial
from typing import Any

from feedbench.actors.contracts.packing import packed, stash

# Variables: a folder on this node, for the command's lifetime; where the record goes; and the batches' id field.
SCRATCH, RECORD, ID_KEY = "FEEDBENCH_WATCH", "FEEDBENCH_WATCH_RECORD", "FEEDBENCH_WATCH_ID_KEY"
STOP, FAULT = "stop", "fault"  # in the first


def in_scratch(name: str) -> str:
    return os.path.join(os.environ[SCRATCH], name)


def replace(path: str, content: bytes) -> None:
    with open(unfinished := f"{path}.part", "wb") as file:
        file.write(content)
    os.replace(unfinished, path)


def save(name: str, fields: dict[str, Any]) -> None:
    """One .npz file, which holds its own JSON."""
    members: dict[str, Any] = {}
    text = json.dumps(fields, default=partial(stash, members=members))
    replace(os.path.join(os.environ[RECORD], f"{name}.npz"), packed(members, json=bytearray(text.encode())))
