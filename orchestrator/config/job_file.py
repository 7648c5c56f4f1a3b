"""Reading a job file."""

import os
import re
from collections.abc import Mapping
from datetime import date
from pathlib import Path
from typing import Any

from feedbench.actors.contracts.errors import UsageError
from feedbench.actors.contracts.job import Job
from feedbench.actors.contracts.record import RUN_FILE
from feedbench.actors.contracts.secrets import HIDDEN, leaves, was_hidden

_MOST_BYTES = 2 << 20  # with its aliases written out
_MOST_DEPTH = 30


def load_job(file: str | os.PathLike[str] | None, overrides: Mapping[str, Any]) -> Job:
    """A job file's settings, with flags or keyword arguments over them."""
    given = {key: value for key, value in overrides.items() if value is not None}
    if not file:
        return Job.build(given)
    from_file = {key: value for key, value in _read(Path(file)).items() if key not in given}
    _refuse_hidden_values(Path(file), from_file)
    try:
        Job.build(from_file)
    except UsageError as error:
        raise UsageError(f"{file}: {error}") from None
    return Job.build(from_file | given)


def _read(file: Path) -> dict[str, Any]:
    content = _load(file)
    if not isinstance(content, dict):
        raise UsageError(f"{file} should hold settings, such as `loader: [webdataset, ray]`.")
    settings: dict[str, Any] = {}
    for key, value in content.items():
        name = str(key).replace("-", "_")
        if name == "no_shuffle" and isinstance(value, bool):
            name, value = "shuffle", not value
        if name in settings:
            raise UsageError(f"{file} sets {name} twice.")
        # Lists take spaces on the command line, and people carry that over.
        is_list = name in ("batch_size", "num_workers", "ranks", "dataset", "imitate_storage") and isinstance(
            value, str
        )
        settings[name] = value.replace(",", " ").split() if is_list else value
    for name, value in leaves(settings):
        if isinstance(value, date):
            raise UsageError(f"{file}: YAML takes the value of {name} for a date. Put it in quotes.")
    return settings


def _refuse_hidden_values(file: Path, settings: dict[str, Any]) -> None:
    """A run saves its job without the secrets. Elsewhere, stars may well be what the user means."""
    is_saved = file.with_name(RUN_FILE).exists()
    for name, value in leaves(settings):
        if was_hidden(name, value) or (is_saved and isinstance(value, str) and HIDDEN in value):
            raise UsageError(
                f"{file}: {name} holds {HIDDEN} where a secret was left out when the job was saved. "
                "Use your own job file, or a copy of this one with the value put back."
            )


def _load(file: Path) -> Any:
    from ruamel.yaml import YAML, YAMLError

    try:
        with file.open("rb") as opened:
            text = opened.read(_MOST_BYTES + 1)
        _refuse_excess(file, len(text), YAML(typ="safe", pure=True).parse(text))
        return YAML(typ="safe", pure=True).load(text)
    except OSError as error:
        raise UsageError(f"cannot read the job file {file}: {error.strerror}.") from error
    except (YAMLError, ValueError, TypeError) as error:  # the last two for a date such as 2027-13-01, and odd keys
        mark, problem = getattr(error, "problem_mark", None), getattr(error, "problem", None) or error
        problem = str(problem).partition(" with value")[0]  # a repeated key's values may be secret
        if re.search(r"undefined alias|the tag|tag handle", problem):  # and so may what it took for a name
            problem = "a value that begins with * or ! needs quotes"
        raise UsageError(f"{file}{f', line {mark.line + 1}' if mark else ''}: not valid YAML: {problem}.") from None


def _refuse_excess(file: Path, file_bytes: int, events: Any) -> None:
    """Measured from the parser's events, before anything is built: a few lines of aliases can stand for gigabytes."""
    from ruamel.yaml.events import AliasEvent, CollectionEndEvent, CollectionStartEvent, ScalarEvent

    too_large = UsageError(f"{file} is past a job file's limit of {_MOST_BYTES >> 20} MiB, counting its aliases.")
    if file_bytes > _MOST_BYTES:
        raise too_large
    size, deepest = 0, [0]  # the greatest depth that was reached within each open collection
    opened: list[tuple[str | None, int]] = []
    anchors: dict[str | None, tuple[int, int]] = {}  # the size and the height of what each stands for
    for event in events:
        if isinstance(event, CollectionStartEvent):
            opened.append((event.anchor, size))
            anchors[event.anchor] = 0, _MOST_DEPTH + 1  # within itself, an alias nests without end
            deepest.append(len(opened))
            size += 4
        elif isinstance(event, CollectionEndEvent):
            (anchor, began), depth = opened.pop(), deepest.pop()
            anchors[anchor] = size - began, depth - len(opened)
            deepest[-1] = max(deepest[-1], depth)
        elif isinstance(event, ScalarEvent):
            anchors[event.anchor] = len(event.value) + 4, 0
            size += len(event.value) + 4
        elif isinstance(event, AliasEvent):
            more, height = anchors.get(event.anchor, (0, 0))
            size, deepest[-1] = size + more, max(deepest[-1], len(opened) + height)
        if size > _MOST_BYTES:
            raise too_large
        if deepest[-1] > _MOST_DEPTH:
            raise UsageError(f"{file}, line {event.start_mark.line + 1}: nested more than {_MOST_DEPTH} deep.")
