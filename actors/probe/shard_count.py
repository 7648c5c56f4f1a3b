"""Asks a data set how many shards it can deal out to workers, to explain why some of them sat idle."""

import sys
from collections.abc import Iterator
from typing import Any

from feedbench.actors.contracts.record import ShardCount


def count_shards(dataset: Any, ranks: int) -> ShardCount | None:
    """This reads the libraries' private fields. If they have changed, the finding goes without its explanation."""
    for candidate in _nearby(dataset, depth=2):
        try:
            if _is(candidate, "datasets", "IterableDataset"):
                return _hugging_face(candidate)
            if _is(candidate, "webdataset", "DataPipeline") and hasattr(candidate.pipeline[0], "urls"):
                return _webdataset(candidate, ranks)
        except (AttributeError, LookupError, TypeError):
            return None
    return None


def _is(value: Any, module: str, kind: str) -> bool:
    return isinstance(value, getattr(sys.modules.get(module), kind, ()))


def _nearby(value: Any, depth: int) -> Iterator[Any]:
    """The data set, and what a thin wrapper around it holds."""
    yield value
    if depth:
        for held in list(getattr(value, "__dict__", {}).values()):
            yield from _nearby(held, depth - 1)


def _hugging_face(dataset: Any) -> ShardCount:
    files, reduced_by = _steps(dataset._ex_iterable, None)
    if dataset.num_shards < dataset._ex_iterable.num_shards:
        reduced_by.append(f"split_dataset_by_node() left {dataset.num_shards} for each rank")
    return ShardCount(library="datasets", files=files, effective=dataset.num_shards, reduced_by=reduced_by)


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


def _webdataset(pipeline: Any, ranks: int) -> ShardCount:
    import torch.distributed as dist

    files = len(pipeline.pipeline[0].urls)
    by_node = ranks > 1 and any(getattr(stage, "__name__", "") == "split_by_node" for stage in pipeline.pipeline)
    effective = len(range(dist.get_rank(), files, ranks)) if by_node else files
    reduced_by = [f"split_by_node left {effective} for this rank"] * by_node
    return ShardCount(library="webdataset", files=files, effective=effective, reduced_by=reduced_by)
