"""Hugging Face datasets: how many shards a stream has left, and why."""

from typing import Any

from feedbench.actors import compat


def examples_of(dataset: Any) -> Any:
    """The chain of iterables behind an IterableDataset."""
    return compat.part_of("datasets", dataset, "_ex_iterable")


def count_shards(dataset: Any) -> dict[str, Any]:
    files, reduced_by = _steps(examples_of(dataset), None)
    if dataset.num_shards < examples_of(dataset).num_shards:
        reduced_by.append(f"split_dataset_by_node() left {dataset.num_shards} for each rank")
    return {"library": "datasets", "files": files, "effective": dataset.num_shards, "reduced_by": reduced_by}


def _steps(stage: Any, above: Any) -> tuple[int | None, list[str]]:
    """The files that a chain of iterables began with, and each step on the way that left fewer shards."""
    below = getattr(stage, "ex_iterables", None) or ([stage.ex_iterable] if hasattr(stage, "ex_iterable") else [])
    if not below:
        files = _files_of(stage)
        return files, [f".shard() kept {stage.num_shards} of {files}"] if files and stage.num_shards < files else []
    found = [_steps(source, stage) for source in below]
    total = sum(source.num_shards for source in below)
    if len(below) > 1 and type(above).__name__ == "BufferShuffledExamplesIterable" and _one_source(below):
        # shuffle() split one source into these, so each looks sharded by itself.
        files = found[0][0]
        steps = [f".shard() kept {total} of {files}"] if files and total < files else []
        mixed = f".shuffle() read {len(below)} at once and left {stage.num_shards} (pass max_buffer_input_shards=1)"
        return files, [*steps, mixed]
    steps = [step for _, steps in found for step in steps]
    if stage.num_shards < total:
        steps.append(f"interleaving or joining data sets left {stage.num_shards}, as many as the smallest has")
    return sum(files or 0 for files, _ in found) or None, steps


def _leaf(stage: Any) -> Any:
    while hasattr(stage, "ex_iterable") or hasattr(stage, "ex_iterables"):
        stage = stage.ex_iterable if hasattr(stage, "ex_iterable") else stage.ex_iterables[0]
    return stage


def _generator(leaf: Any) -> Any:
    return getattr(leaf, "generate_tables_fn", None) or getattr(leaf, "generate_examples_fn", None)


def _one_source(stages: list[Any]) -> bool:
    return all(_generator(_leaf(stage)) == _generator(_leaf(stages[0])) for stage in stages)


def _files_of(leaf: Any) -> int | None:
    """Sharding forgets the other files, but the builder that reads them still lists them all."""
    splits = getattr(getattr(getattr(_generator(leaf), "__self__", None), "config", None), "data_files", None) or {}
    mine = str(leaf.kwargs.get("files", ""))
    matching = [files for files in splits.values() if len(splits) == 1 or any(str(file) in mine for file in files)]
    return len(matching[0]) if matching else None
