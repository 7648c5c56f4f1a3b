"""Hugging Face datasets: how many shards a stream has left, and why."""

from typing import Any

from feedbench.actors import compat


def examples_of(dataset: Any) -> Any:
    """The chain of iterables behind an IterableDataset."""
    return compat.part_of("datasets", dataset, "_ex_iterable")


def count_shards(dataset: Any) -> dict[str, Any]:
    files, reduced_by = _steps(examples_of(dataset))
    if dataset.num_shards < examples_of(dataset).num_shards:
        reduced_by.append(f"split_dataset_by_node() left {dataset.num_shards} for each rank")
    return {"library": "datasets", "files": files, "effective": dataset.num_shards, "reduced_by": reduced_by}


def _steps(stage: Any) -> tuple[int | None, list[str]]:
    """The files that a chain of iterables began with, and each step on the way that left fewer shards."""
    below = getattr(stage, "ex_iterables", None) or ([stage.ex_iterable] if hasattr(stage, "ex_iterable") else [])
    if not below:
        files = _files_of(stage)
        return files, [f".shard() kept {stage.num_shards} of {files}"] if files and stage.num_shards < files else []
    found = [_steps(source) for source in below]
    total = sum(source.num_shards for source in below)
    steps = [step for _, steps in found for step in steps]
    if stage.num_shards < total:
        steps.append(f"interleaving or joining data sets left {stage.num_shards}, as many as the smallest has")
    return sum(files or 0 for files, _ in found) or None, steps


def _generator(leaf: Any) -> Any:
    return getattr(leaf, "generate_tables_fn", None) or getattr(leaf, "generate_examples_fn", None)


def _files_of(leaf: Any) -> int | None:
    """Sharding forgets the other files, but the builder that reads them still lists them all."""
    splits = getattr(getattr(getattr(_generator(leaf), "__self__", None), "config", None), "data_files", None) or {}
    mine = str(leaf.kwargs.get("files", ""))
    matching = [files for files in splits.values() if len(splits) == 1 or any(str(file) in mine for file in files)]
    return len(matching[0]) if matching else None
