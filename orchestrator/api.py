"""The public Python calls. Their keyword arguments are the command line's flags, with underscores."""

import os
from typing import Any

from feedbench.actors.contracts import storage
from feedbench.actors.contracts.errors import UsageError
from feedbench.actors.contracts.job import Command, Job
from feedbench.actors.contracts.manifest import Prepared
from feedbench.actors.contracts.settings import DEFAULT_OUTPUT_DIR
from feedbench.analysis.report import export, page
from feedbench.analysis.results import Results
from feedbench.analysis.stats import compare as comparing
from feedbench.analysis.stats.compare import Comparison
from feedbench.orchestrator.config.job_file import load_job
from feedbench.orchestrator.config.paths import lasting
from feedbench.orchestrator.config.prepare_job import PrepareJob
from feedbench.orchestrator.config.signatures import takes
from feedbench.orchestrator.console import say
from feedbench.orchestrator.named_files import write_named
from feedbench.orchestrator.prepare import driver as preparing
from feedbench.orchestrator.sweep import run_folder
from feedbench.orchestrator.sweep.run import execute

PathLike = str | os.PathLike[str]


@takes(PrepareJob, "prepare")
def prepare(**settings: Any) -> Prepared:
    """Write data as shards in each format. Returns the data set: see its `folder`, `manifest` and `path(format)`."""
    return preparing.prepare(PrepareJob.build(settings))


def _job(file: PathLike | None, settings: dict[str, Any]) -> Job:
    job = load_job(file, settings)
    if job.dry_run:
        raise UsageError("dry_run only prints, so it is for the command line: feedbench run --dry-run.")
    return job


def _grid(command: Command, file: PathLike | None, settings: dict[str, Any]) -> Results:
    return execute(_job(file, settings), command)


@takes(Job, "run")
def run(job: PathLike | None = None, /, **settings: Any) -> Results:
    """Time and audit a grid. A cell that fails is in the results with its error; only bad input raises."""
    return _grid("run", job, settings)


@takes(Job, "audit")
def audit(job: PathLike | None = None, /, **settings: Any) -> Results:
    """Check delivery alone, on this machine."""
    return _grid("audit", job, settings)


@takes(Job, "tune")
def tune(job: PathLike | None = None, /, **settings: Any) -> Results:
    """Search the grid instead of running all of it. Each of the results' `advice` has a `script`."""
    return _grid("tune", job, settings)


def compare(old: PathLike, new: PathLike, max_loss: float = comparing.DEFAULT_MAX_LOSS_PCT) -> Comparison:
    """The latest runs of two output folders, or two runs' folders. See its `exit_status` and `cells`."""
    if not 0 <= max_loss < 100:
        raise UsageError(f"max_loss = {max_loss}: should be a percentage, from 0 to under 100.")
    return comparing.compare(_find_results(old), _find_results(new), max_loss)


def _find_results(location: PathLike) -> Results:
    folder = storage.absolute(location)
    return run_folder.load_results(
        run_folder.latest(folder if storage.exists(folder) else lasting(os.fspath(location)))
    )


def report(location: PathLike | None = None, html: PathLike | None = None, csv: PathLike | None = None) -> Results:
    """The results of a run's folder, or of the latest run in an output folder, optionally written to files."""
    results = _find_results(location or DEFAULT_OUTPUT_DIR)
    _refuse_overwriting(results.folder, [lasting(os.fspath(target)) for target in (html, csv) if target])
    for target, content in ((html, lambda: page.render(results)), (csv, lambda: export.as_csv(results.cells))):
        if target:
            try:
                write_named(path := lasting(os.fspath(target)), content())
            except OSError as error:
                raise UsageError(f"cannot write {target}: {error.strerror or error}.") from error
            say(f"Wrote {path}")
    return results


def _refuse_overwriting(folder: str, targets: list[str]) -> None:
    folder, *targets = (path if storage.is_remote(path) else os.path.realpath(path) for path in (folder, *targets))
    if len(set(targets)) < len(targets) and not targets[0].startswith(("/dev/", "/proc/")):
        raise UsageError(f"--html and --csv both name {targets[0]}. Give each a file of its own.")
    for target in targets:
        if target.startswith(f"{folder}/") and not target.endswith((".html", ".csv")) and storage.exists(target):
            raise UsageError(f"{target} is part of the run's record. Name another file.")


def load_results(location: PathLike | None = None) -> Any:
    """The same results as a pandas DataFrame, with a row for each cell."""
    return report(location).frame()
