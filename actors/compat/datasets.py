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
