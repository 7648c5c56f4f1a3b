"""Which prepared data a job reads, or whether the built-in sample stands in for it."""

from dataclasses import dataclass, field

from feedbench.actors.contracts import storage
from feedbench.actors.contracts.errors import UsageError
from feedbench.actors.contracts.job import Job
from feedbench.actors.contracts.manifest import Prepared, all_prepared, open_prepared
from feedbench.actors.contracts.modality import MODALITIES
from feedbench.actors.contracts.settings import suggest
from feedbench.actors.contracts.trial import Cell
from feedbench.analysis.text import size
from feedbench.orchestrator.config.paths import lasting
from feedbench.orchestrator.config.prepare_job import DEFAULT_INPUT, has_default_input

_SMALL_SHARD_BYTES, _AMPLE_SHARD_BYTES = 20e6, 50e6


@dataclass
class Datasets:
    folder: str
    # None where the built-in sample is yet to be prepared.
    chosen: dict[str, Prepared | None] = field(default_factory=dict)


def folder_of(data_dir: str) -> str:
    """Under `ray job submit`, data that came along in the job's copy is taken before data that lasts."""
    folder = storage.absolute(data_dir)
    return folder if storage.exists(folder) else lasting(data_dir)


def find(job: Job) -> Datasets:
    try:
        folder = folder_of(job.data_dir)
        present = all_prepared(folder)
        for name in set(job.dataset or ()) - present.keys():
            open_prepared(f"{folder}/{name}")  # which says so if it is damaged
    except UsageError:
        raise
    except Exception as error:  # each store's client has errors of its own
        raise UsageError(f"cannot read --data-dir {job.data_dir}: {error}") from error
    real = [name for name, data in present.items() if not data.manifest.built_in_sample]
    may_use_sample = not (job.given("data_dir") or real or has_default_input())
    fallback: list[str] = ["text", "images"] if job.all else ["text"]
    datasets = Datasets(folder)
    for name in job.dataset or real or list(present) or fallback:
        data = datasets.chosen[name] = present.get(name)
        if not data and not (may_use_sample and name in MODALITIES):
            raise UsageError(_missing(job, folder, name, list(present)))
        if data and data.manifest.built_in_sample and has_default_input() and not job.given("data_dir"):
            raise UsageError(
                f"{data.folder} holds only the built-in sample, and there is input in ./{DEFAULT_INPUT}. "
                f"Run feedbench prepare --modality {data.manifest.modality}, or give --data-dir {job.data_dir} "
                "to measure the sample."
            )
    return datasets


def _missing(job: Job, folder: str, name: str, present: list[str]) -> str:
    if storage.exists(f"{folder}/manifest.json"):
        return f"{folder} is one data set. Give the folder above it as --data-dir."
    if name not in MODALITIES:
        there = suggest(name, present or list(MODALITIES))
        return f"{folder} has no data set called {name!r}. {there}"
    there = f", only {', '.join(present)}" if present else ""
    source = "" if has_default_input() else " --input PATH"
    target = f" --output-dir {job.data_dir}" if job.given("data_dir") else ""
    return (
        f"{folder} has no prepared {name} data{there}. Run: feedbench prepare --modality {name}{source}{target}\n"
        "If your loader brings its own data, say how many samples with --samples N."
    )


def of_small_shards(data: Prepared, cells: list[Cell]) -> str | None:
    """From an object store each shard costs a wait, and two libraries wait several times for each."""
    shards = len(data.manifest.shard_samples)
    far = [cell for cell in cells if cell.storage or storage.is_remote(data.folder)]
    slowed = sorted({cell.loader for cell in far if cell.loader in ("hf", "ray")})
    each = data.bytes_of(data.format_of("parquet", "arrow")) / shards
    if not slowed or each >= _SMALL_SHARD_BYTES:
        return None
    fewer = int(each * shards // _AMPLE_SHARD_BYTES)
    remedy = (
        f"prepare with --shards {fewer}"
        if fewer >= 8 and not data.is_in_place
        else "measure on more data in shards of 50 MB"
    )
    return (
        f"The shards of {cells[0].dataset} are small for an object store, at {size(each)} each. That can halve "
        f"the speed of {' and '.join(slowed)}, against shards of 50 MB. For a fair ranking, {remedy}."
    )
