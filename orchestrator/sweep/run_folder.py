"""A run's folder: making it, finding it again, and writing what is derived from it."""

import json
import os
import secrets
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime
from itertools import count
from pathlib import Path

from feedbench.actors.contracts import storage, watched
from feedbench.actors.contracts.errors import UsageError
from feedbench.actors.contracts.record import RUN_FILE, RunRecord, finished_trials, load_run, load_trial
from feedbench.analysis.report import export, page
from feedbench.analysis.results import Results
from feedbench.analysis.stats.trials import TrialSummary, summarise
from feedbench.analysis.watch.join import is_the_rest_of, ranks_lacking
from feedbench.analysis.watch.results import WatchResults

REPORT_FILE = "report.html"


def check_writable(output_dir: str) -> None:
    probe = f"{output_dir}/runs/.{secrets.token_hex(4)}"
    try:
        storage.write(probe, "")
        storage.filesystem(probe).rm_file(probe)
    except Exception as error:  # each store's client has errors of its own
        raise UsageError(f"cannot write to --output-dir {output_dir}: {storage.explain(error)}") from error


def new_name() -> str:
    """Names sort by time, and two runs at once get different ones."""
    return f"{datetime.now(UTC):%Y%m%d-%H%M%S-%f}"[:-3] + f"-{secrets.token_hex(2)}"


def save_run(folder: str, run: RunRecord) -> None:
    storage.write(f"{folder}/{RUN_FILE}", run.model_dump_json(indent=1))
    storage.write(f"{folder}/job.yaml", "".join(f"{key}: {json.dumps(value)}\n" for key, value in run.job.items()))


def runs_in(location: str) -> list[str]:
    """The run at a location, or those of an output folder, oldest first."""
    if storage.exists(f"{location}/{RUN_FILE}"):
        return [location]
    for parent in (f"{location}/runs", f"{location}/raw/runs", location):
        folders = [f"{parent}/{name}" for name in storage.children(parent)]
        if found := [folder for folder in folders if storage.exists(f"{folder}/{RUN_FILE}")]:
            return found
    return []


def latest(location: str) -> str:
    for folder in reversed(runs_in(location)):
        if finished_trials(folder) or any(
            name.endswith(".npz") for name in storage.children(f"{folder}/{watched.FOLDER}")
        ):
            return folder
    raise UsageError(
        f"{location} holds no run with a finished trial. Give the --output-dir of a run, or a run's folder."
    )


def load_trials(folder: str) -> list[TrialSummary]:
    return [summarise(load_trial(folder, name)) for name in finished_trials(folder)]


def load_results(folder: str) -> Results:
    if (run := load_run(folder)).command == "watch":
        return load_watched(folder)
    return Results(folder, run, load_trials(folder), storage.children(folder))


def load_watched(folder: str, script_of: Callable[[str], list[str] | None] = lambda _: None) -> WatchResults:
    """With the other nodes' runs of the same job, which lie beside it."""
    run, ranks, folders = load_run(folder), watched.load_ranks(folder), [folder]
    if ranks_lacking(ranks):
        others = runs_in(folder.rpartition("/")[0])
        here = others.index(folder) if folder in others else len(others)
        for _, other in sorted(enumerate(others), key=lambda pair: abs(pair[0] - here))[: 4 * ranks[0].ranks]:
            if ranks_lacking(ranks) and is_the_rest_of(ranks, watched.load_ranks(other, with_passes=False)):
                ranks += watched.load_ranks(other)
                folders.append(other)
    return WatchResults(folder, run, ranks, list(filter(None, map(watched.load_node, folders))), script_of)


def keep_experiment(scratch: str, folder: str) -> None:
    """Ray Tune's own account of the trials. Each --resume adds one."""
    taken = storage.children(folder)
    name = next(name for number in count(1) if (name := "tune" if number == 1 else f"tune-{number}") not in taken)
    files = {
        f"{folder}/{name}/{path.relative_to(scratch)}": path for path in Path(scratch).rglob("*") if path.is_file()
    }
    with ThreadPoolExecutor(16) as pool:
        list(pool.map(storage.write, files, map(Path.read_bytes, files.values())))


def write_derived(output_dir: str, results: Results) -> None:
    """The report, and each cell's latest result under the names that llm-data-bench gave them."""
    storage.write(f"{results.folder}/{REPORT_FILE}", page.render(results))
    if results.run.command != "run":
        return
    earlier = storage.children(output_dir)
    for result in results.results:
        if "missing" in result.marks:  # an earlier run's numbers are still the cell's latest
            continue
        stem, epochs = export.epoch_files(result)
        files = {f"{stem}_epoch{row['epoch']}.json": row for row in epochs}
        for name, row in files.items():
            storage.write(f"{output_dir}/{name}", json.dumps(row, indent=2))
        for name in earlier:  # an earlier run's further epochs, or its numbers for a cell that has now failed
            number = name.removeprefix(f"{stem}_epoch").removesuffix(".json")
            if number.isdigit() and name == f"{stem}_epoch{number}.json" and name not in files:
                storage.filesystem(output_dir).rm_file(f"{output_dir}/{name}")
        traces = f"{results.folder}/profiles/{result.cell.name}"
        for name in storage.children(traces) if results.run.job["profile"] else ():
            target = os.path.join(output_dir, "profiles", export.file_stem(result)[0], name)
            storage.write(target, storage.read(f"{traces}/{name}"))
