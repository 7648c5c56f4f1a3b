"""Hugging Face data sets by name, streamed."""

import os
import re
from unittest import mock

from actors.contracts.errors import UsageError
from actors.prepare.pieces import File, Part, Rows, Wanted

_NAME = re.compile(r"(?P<marked>hf:)?(?P<repo>[\w-][\w.-]*/[\w.-]+)(:(?P<config>[\w.-]*)(:(?P<split>\w+))?)?")
_FILE_ENDING = re.compile(r"\.[a-z]{2,7}$", re.IGNORECASE)


def is_name(text: str) -> bool:
    """`owner/name[:config[:split]]`, unless it looks like a mistyped path. `hf:` in front settles it."""
    match = _NAME.fullmatch(text)
    if not match:
        return False
    return bool(match["marked"]) or not (os.path.exists(text.partition("/")[0]) or _FILE_ENDING.search(text))


def find(text: str, wanted: Wanted, piece_bytes: int) -> tuple[list[File], list[Part]]:
    """The data set's revision, and a part for each of its shards."""
    import datasets
    from huggingface_hub import HfApi

    match = _NAME.fullmatch(text)
    assert match
    datasets.disable_progress_bars()
    try:
        revision = HfApi().dataset_info(match["repo"]).sha
        which = {"name": match["config"] or None, "split": match["split"] or "train", "revision": revision}
        with mock.patch.object(datasets.config, "USE_PARQUET_EXPORT", False):  # it asks a second host, beside the hub
            dataset = datasets.load_dataset(match["repo"], streaming=True, **which)
    except Exception as error:
        raise UsageError(
            f"{text} is not a path here, and the Hugging Face Hub did not give it as a data set: {error}\n"
            "A data set is named owner/name, or owner/name:config:split."
        ) from error
    if dataset.features:
        dataset = dataset.select_columns(wanted.columns(list(dataset.features))).decode(False)
    count = dataset.num_shards
    parts = [Part(read, f"{text} shard {i}", piece_bytes, extra=dataset.shard(count, i)) for i in range(count)]
    return [File(text, 0, str(revision))], parts


def read(part: Part, wanted: Wanted) -> Rows:
    for row in part.extra:
        part.lines += 1
        yield part.lines, row
