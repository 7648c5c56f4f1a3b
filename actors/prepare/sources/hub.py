"""Hugging Face data sets by name, streamed."""

import os
import re
from collections.abc import Iterator
from itertools import islice
from typing import Any, NamedTuple

from feedbench.actors.compat import datasets as datasets_compat
from feedbench.actors.compat.datasets_shards import examples_of
from feedbench.actors.contracts.errors import UsageError
from feedbench.actors.contracts.secrets import redact
from feedbench.actors.prepare.pieces import BadSample, FieldSpec, File, FileRange, Rows
from feedbench.actors.prepare.sources import hub_images

_NAME = re.compile(r"(?P<marked>hf:)?(?P<repo>[\w-][\w.-]*/[\w.-]+)(:(?P<config>[\w.-]*)(:(?P<split>[\w.]+))?)?")
_FILE_ENDING = re.compile(r"\.[a-z]{2,7}$", re.IGNORECASE)
_IMAGES_IN_A_PART = 128


class _Shard(NamedTuple):
    """Not an IterableDataset: each of those holds a descriptor, and carries the listing of the whole repository."""

    examples: Any
    features: Any


def is_name(text: str) -> bool:
    """`owner/name[:config[:split]]`, unless it looks like a mistyped path. `hf:` in front settles it."""
    match = _NAME.fullmatch(text)
    if not match:
        return False
    looks_like_file = match["config"] is None and _FILE_ENDING.search(text)
    return bool(match["marked"]) or not (os.path.exists(text.partition("/")[0]) or looks_like_file)


def find(text: str, wanted: FieldSpec, piece_bytes: int) -> tuple[list[File], list[FileRange]]:
    """The data set's revision, and a part for each of its shards, or for each run of its image files."""
    import datasets
    from huggingface_hub import HfApi

    match = _NAME.fullmatch(text)
    assert match
    datasets.disable_progress_bars()
    try:
        revision = HfApi().dataset_info(match["repo"]).sha
        builder = datasets_compat.hub_builder(match["repo"], match["config"] or None, revision)
        dataset = builder.as_streaming_dataset(match["split"] or "train")
        whole = _Shard(examples_of(dataset), dataset.features)
        if builder.name == "imagefolder":  # its rows only name their images, so tasks can share out the fetching
            datasets_compat.mend_image_folder(whole.examples)
            rows = _rows(whole, wanted)
            runs = iter(lambda: list(islice(rows, _IMAGES_IN_A_PART)), [])
            parts = [FileRange(read, text, piece_bytes, extra=run, continues=i > 0) for i, run in enumerate(runs)]
        else:
            builder.config.data_files = None  # or each shard would carry the names of all to its task
            shards = (whole._replace(examples=examples) for examples in datasets_compat.single_shards(whole.examples))
            parts = [FileRange(read, f"{text} shard {i}", piece_bytes, extra=shard) for i, shard in enumerate(shards)]
    except Exception as error:
        raise UsageError(
            f"{text} is not a path here, and the Hugging Face Hub did not give it as a data set: {redact(str(error))}\n"
            "A data set is named owner/name, or owner/name:config:split."
        ) from error
    return [File(text, 0, str(revision))], parts


def _rows(shard: _Shard, wanted: FieldSpec) -> Iterator[dict[str, Any]]:
    import datasets

    dataset = datasets.IterableDataset(shard.examples, datasets.DatasetInfo(features=shard.features))
    if shard.features:
        dataset = dataset.select_columns(wanted.columns(list(shard.features))).decode(False)
    return iter(dataset)


def read(part: FileRange, wanted: FieldSpec) -> Rows:
    for row in _rows(part.extra, wanted) if isinstance(part.extra, _Shard) else part.extra:
        part.lines += 1
        try:
            fetched = hub_images.with_images(row) if "image" in wanted.names else row
        except BadSample as bad:
            yield part.lines, bad
        else:
            yield part.lines, fetched
