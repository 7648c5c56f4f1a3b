"""Hugging Face datasets."""

import glob
from collections.abc import Iterator
from typing import Any

from feedbench.actors import compat
from feedbench.actors.contracts import s3


def parquet_arguments(files: list[str]) -> dict[str, Any]:
    """For Dataset.from_parquet, which unlike load_dataset("parquet") tells no server that it was called."""
    import datasets

    datasets.disable_progress_bars()
    arguments: dict[str, Any] = {"path_or_paths": [glob.escape(file) for file in files]}
    if s3.is_s3(files[0]):
        compat.replace("datasets", datasets.config, "HF_HUB_OFFLINE", False)  # which would forbid S3 too
        arguments["storage_options"] = s3.access(files[0]).for_s3fs()
    return arguments


def stream_of_arrow(files: list[str], cache_dir: str) -> Any:
    """As load_dataset("arrow", streaming=True), which would tell a server that it was called."""
    arguments = parquet_arguments(files)
    builder = compat.private("datasets", "datasets.packaged_modules.arrow.arrow:Arrow")
    data_files = {"train": arguments.pop("path_or_paths")}
    return builder(data_files=data_files, cache_dir=cache_dir, **arguments).as_streaming_dataset("train")


def mapped_arrow(files: list[str], columns: list[str] | None) -> Any:
    """As load_from_disk maps them, for any Arrow files. With no fingerprint it would hash them all."""
    import datasets
    import pyarrow as pa

    tables = []
    for source in map(pa.memory_map, files):
        table = (pa.ipc.open_file if source.read_at(6, 0) == b"ARROW1" else pa.ipc.open_stream)(source).read_all()
        tables.append(table.select(columns or table.schema.names).replace_schema_metadata())
    return datasets.Dataset(pa.concat_tables(tables, promote_options="default"), fingerprint="in-place")


def hub_builder(repo: str, config: str | None, revision: str | None) -> Any:
    import datasets

    with compat.replaced("datasets", datasets.config, "USE_PARQUET_EXPORT", False):  # it would ask a second host
        builder = datasets.load_dataset_builder(repo, config, revision=revision)
    builder.config.decode_num_threads = 0  # or images would come decoded, whatever is asked for later
    return builder


def mend_image_folder(examples: Any) -> None:
    found = compat.part_of("datasets", examples, "kwargs")
    # A set, whose order would differ in each process.
    found["metadata_files"] = sorted(found["metadata_files"], key=str)
    # Given a zip's own path, the library labels its images by the zip's folder instead of by theirs.
    found["files"] = tuple((None if inside else path, inside, files) for path, inside, files in found["files"])


def single_shards(examples: Any) -> Iterator[Any]:
    """By halving, since taking out one shard costs as much as listing them all."""
    if examples.num_shards == 1:
        yield examples
        return
    for half in range(2):
        yield from single_shards(examples.shard_data_sources(2, half))
