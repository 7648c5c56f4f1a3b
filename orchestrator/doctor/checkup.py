"""`feedbench doctor`. On one machine it needs no Ray."""

import configparser
import os
import uuid
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from importlib import metadata
from pathlib import Path
from typing import Any

from packaging.requirements import Requirement

from feedbench.actors.contracts import storage
from feedbench.actors.contracts.errors import UsageError
from feedbench.actors.contracts.manifest import MANIFEST_FILE, all_prepared, entry_of
from feedbench.actors.loaders import BUILT_IN, DEFAULT_LOADERS
from feedbench.actors.metrics.facts import gather_facts
from feedbench.actors.metrics.versions import LIBRARIES, versions
from feedbench.analysis.health.check import Check, Health
from feedbench.analysis.health.gpu import gpu_checks
from feedbench.analysis.health.node import room_checks, supported_versions
from feedbench.analysis.health.trials import ranks_check
from feedbench.analysis.text import listed
from feedbench.orchestrator.cluster import connection
from feedbench.orchestrator.config.doctor_job import DoctorJob
from feedbench.orchestrator.config.paths import lasting
from feedbench.orchestrator.config.signatures import takes
from feedbench.orchestrator.console import say
from feedbench.orchestrator.doctor import trials
from feedbench.orchestrator.plan import datasets
from feedbench.orchestrator.prepare.integrity import corrupt_files
from feedbench.orchestrator.sweep.local_ranks import local_ranks


@takes(DoctorJob, "doctor")
def doctor(**settings: Any) -> Health:
    """Is this machine, or the cluster at RAY_ADDRESS, fit to measure on? See the result's `fit` and `checks`."""
    job = DoctorJob.build(settings)
    with ExitStack() as stack:
        paths: list[str] = []  # that every node must see
        checks = [supported_versions(versions(), _requirements()), _data(job, paths), _output(job, paths, stack)]
        if connection.is_embedded():
            return Health([*checks, *_this_machine()])
        stack.enter_context(connection.connect())
        from feedbench.orchestrator.doctor.on_cluster import cluster_checks

        return Health([*checks, *cluster_checks(paths, job.node_timeout, stack)])


def _this_machine() -> Iterator[Check]:
    say("Looking this machine over")
    facts = gather_facts([], thorough=True)
    of_gpus = list(gpu_checks(facts, None))
    yield from (*room_checks(facts), *of_gpus)
    if any(check.status == "fail" for check in of_gpus):
        yield Check("all_reduce", "skip", "No ranks were started, since they would fail for the cause above.")
        return
    on_gpu = bool(facts.visible_gpus and facts.driver_cuda)
    model = trials.GPU_MODEL if on_gpu else None
    say("Starting ranks, and timing a loader of known pace")
    with local_ranks(trials.preload(model), connection.STAY_ON_THIS_MACHINE) as transport:
        record = transport.run(trials.all_reduce_spec("ranks", facts.visible_gpus if on_gpu else 2, 1, on_gpu))
        yield from ranks_check(record, on_gpu, 1, {card.uuid for card in facts.cards})
        yield from trials.step_checks(transport.run, model, on_gpu)


def _requirements() -> list[Requirement]:
    """A checkout runs without being installed, as a submitted job's copy does."""
    config = configparser.ConfigParser()
    config.read(Path(__file__).parents[3] / "setup.cfg")
    if config.get("metadata", "name", fallback="") == "feedbench":
        lines = config.get("options", "install_requires").split()
    else:
        lines = metadata.requires("feedbench") or []
    lines += [BUILT_IN[name].installed_apart[-1] for name in DEFAULT_LOADERS if BUILT_IN[name].installed_apart]
    return [each for each in map(Requirement, lines) if each.name in LIBRARIES]


def _data(job: DoctorJob, paths: list[str]) -> Check:
    try:
        folder = datasets.folder_of(job.data_dir)
        found = list(all_prepared(folder).values())
        damaged = [
            f"{data.folder}/{entry}"
            for data in found
            for entry in sorted(set(map(entry_of, corrupt_files(data, map(entry_of, data.manifest.files), True))))
        ]
    except (OSError, UsageError) as error:
        message = f"--data-dir {job.data_dir} cannot be read: {storage.explain(error)}"
        return Check("data", "fail", message, "Check the path, and your access to it.")
    paths += [f"{data.folder}/{MANIFEST_FILE}" for data in found]
    if damaged:
        return Check("data", "fail", f"Files are gone or damaged in {listed(damaged)}.", "Run prepare again.")
    if not found:
        message = f"{folder} holds no prepared data."
        return (
            Check("data", "fail", message, "Run prepare.") if job.given("data_dir") else Check("data", "skip", message)
        )
    return Check("data", "pass", f"{folder} holds {listed(data.manifest.modality for data in found)}.")


def _output(job: DoctorJob, paths: list[str], stack: ExitStack) -> Check:
    """Writes in the nearest folder that exists, so as to leave nothing behind."""
    output_dir = folder = lasting(job.output_dir)
    while not storage.is_remote(folder) and not os.path.lexists(folder):
        folder = os.path.dirname(folder)
    name = f".feedbench-doctor-{uuid.uuid4().hex}"
    try:
        storage.write(f"{folder}/{name}", bytes(1 << 20))
    except (OSError, UsageError) as error:
        is_store = isinstance(error, storage.StoreError)
        message = f"Results cannot be written to {output_dir}: {storage.explain(error)}"
        remedy = "Give an --output-dir that you may write to, and that has room."
        return Check("output", "fail", message, "Mend that, or give another --output-dir." if is_store else remedy)
    stack.callback(_remove, folder, name)
    paths.append(f"{folder}/{name}")
    return Check("output", "pass", f"Results can be written to {output_dir}.")


def _remove(folder: str, name: str) -> None:
    with suppress(OSError, UsageError):
        storage.remove_files(folder, [name])
