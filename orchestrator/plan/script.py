"""`--script` in a plan: its words, its loader's name, and the settings that are tried."""

import os
import re
import shlex
from typing import Any

from feedbench.actors.contracts.errors import UsageError
from feedbench.actors.contracts.job import Command, Job
from feedbench.actors.contracts.reference import Reference
from feedbench.actors.contracts.script import SCRIPT, ScriptLoader
from feedbench.actors.contracts.secrets import HIDDEN
from feedbench.orchestrator.plan import references

_LAUNCHERS = ("torchrun", "accelerate", "deepspeed", "srun", "mpirun", "bash", "sh")


def words_of(script: str) -> list[str]:
    try:
        words = shlex.split(script)
    except ValueError as error:
        raise UsageError(f"--script cannot be split into words: {error}.") from error
    if words and re.fullmatch(r"python[\d.]*", os.path.basename(words[0])):
        words = words[1 + (words[1:2] == ["-u"]) :]
    if not words or words == ["-m"] or os.path.basename(words[0]) in _LAUNCHERS:
        raise UsageError(
            '--script takes the script and its arguments, as in --script "train.py --lr 0.1". '
            "feedbench starts the ranks: see --ranks."
        )
    if any(HIDDEN in word or word == "ARGS" for word in words):
        raise UsageError(f"--script has {HIDDEN} or ARGS in place of arguments that were not stored. Fill them in.")
    return words if words[0] == "-m" else [os.path.expanduser(words[0]), *words[1:]]


def reference_to(words: list[str]) -> Reference:
    name = words[words[0] == "-m"]
    found = Reference(
        label=f"{os.path.basename(name)}:{SCRIPT}", source=name if words[0] == "-m" else os.path.abspath(name)
    )
    if not references.file_of(found):
        raise UsageError(f"--script: there is no {'module' if words[0] == '-m' else 'file'} {name}.")
    return found


def with_its_settings(job: Job, command: Command, loader: ScriptLoader) -> Job:
    """They are the defaults, and a search always has them, as what the gains are held against."""
    sizes = job.batch_size if job.given("batch_size") else [loader.batch_size]
    if sizes != [loader.batch_size] and not loader.can_change_batch_size:
        raise UsageError(
            "--batch-size cannot change this script's batches, which its own sampler or data set makes. "
            "Give the size in the script's arguments."
        )
    if command == "tune":
        return job.model_copy(update={"batch_size": list(dict.fromkeys([*sizes, loader.batch_size]))})
    return job.model_copy(update={"batch_size": sizes, "num_workers": job.num_workers or [loader.settings.num_workers]})


def axes(
    loader: ScriptLoader, given: dict[str, list[Any]], is_search: bool, copies_to_a_gpu: bool
) -> dict[str, list[Any]]:
    """In a search the likeliest come first. Pinning shows only where a real step takes the batches."""
    own = loader.options.model_dump()
    if "recipe" in given.get("transform", ()) and loader.recipe_levels is None:
        why = loader.recipe_refusal or "its data set has no Compose as its `transform`"
        raise UsageError(f"a Recipe cannot stand in for this script's transform: {why}.")
    if not is_search:
        return {name: [value] for name, value in own.items()} | given
    tried: dict[str, list[Any]] = {
        "prefetch_factor": [own["prefetch_factor"], 4 * own["prefetch_factor"]],
        "persistent_workers": [] if loader.settings.is_stream else [True],  # a stream's epoch may not reach them
        "pin_memory": [True, False] if copies_to_a_gpu else [],
        "transform": [] if loader.recipe_levels is None else ["recipe"],
    }
    return {
        name: values if own.get(name, values[:1]) in values or name not in own else [*values, own[name]]
        for name, values in (tried | given).items()
    }
