"""Commands for the user to copy."""

import shlex
from typing import Any

from feedbench.actors.contracts.imitation import NOT_IMITATED
from feedbench.actors.contracts.job import Job
from feedbench.actors.contracts.names import OWN_DATA
from feedbench.actors.contracts.script import is_script
from feedbench.actors.contracts.trial import Cell

_OF_SHARDS = ("input", "text_field", "label_field", "image_field", "tokenizer")
_OF_DELIVERY = ("samples", "data_dir", "id_key", "shuffle", "drop_last", "seed", "stored_shuffled", *_OF_SHARDS)


def _with_flags(command: str, job: dict[str, Any]) -> str:
    words = ["feedbench", command]
    for name, setting in Job.described().items():
        value = job.get(name)
        if value is not None and value != Job.model_fields[name].default and setting.is_flag_of(command):
            values = value if isinstance(value, list) else [] if isinstance(value, bool) else [value]
            words += Job.flag(name), *map(str, values)
    return shlex.join(words)


def run_again(command: str, job: dict[str, Any], folder: str) -> str:
    """Options have no flags, so with any of those it takes the job file."""
    if command == "watch":
        return f"feedbench watch -- {shlex.quote(job['program'])} ..."
    if not job["options"]:
        return _with_flags(command, job)
    return shlex.join(["feedbench", command, "job.yaml" if "://" in folder else f"{folder}/job.yaml"])


def audit_of(cell: Cell, job: dict[str, Any], folder: str) -> str:
    shape: dict[str, Any] = {"batch_size": cell.batch_size, "num_workers": cell.num_workers, "ranks": cell.ranks}
    shape |= {"dataset": None if cell.dataset == OWN_DATA else cell.dataset}
    shape |= {"imitate_storage": cell.storage or NOT_IMITATED} if job.get("imitate_storage") else {}
    if not job["options"]:
        which = (
            {"script": job["script"], "dataset": None, "imitate_storage": None}
            if is_script(cell.loader)
            else {"loader": cell.loader}
        )
        return _with_flags("audit", {name: job.get(name) for name in _OF_DELIVERY} | shape | which)
    once = {"repeats": 1} if job.get("repeats") else {}
    return run_again("audit", job, folder) + _with_flags("audit", shape | once).removeprefix("feedbench audit")
