"""LitData. The layout of its chunks is private too: see actors/prepare/formats/lit.py."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from feedbench.actors import compat
from feedbench.actors.contracts import s3, storage
from feedbench.actors.contracts.context import LoaderContext

_private = partial(compat.private, "litdata")
_ID_BYTES = slice(8, 16)


def as_blocks(ctx: LoaderContext) -> tuple[Any, Callable[[list[Any]], Any]]:
    """TokensLoader, LitData's fast path for packed tokens, on the chunks that prepare wrote; and its collate function.

    It reads blocks of equal length, and has no place for an id. But each stored sample is such a block: two sizes, the
    id, the tokens. So the index is described to LitData that way, and the id is taken off the front of each block.
    """
    from litdata.streaming.item_loader import TokensLoader

    manifest = ctx.data.manifest
    assert manifest.tokenizer and manifest.seq_len
    head = _ID_BYTES.stop // np.dtype(manifest.tokenizer.token_type).itemsize
    block, load = head + manifest.seq_len, _private("litdata.utilities.dataset_utilities:load_index_file")

    def load_as_blocks(folder: str) -> dict[str, Any]:
        index = load(folder)
        if index["config"].get("types") != {"id": "int", "tokens": "json"}:  # some other data set of the user's
            return index
        index["config"] |= {"item_loader": "TokensLoader", "data_format": index["config"]["data_format"][-1:]}
        index["chunks"] = [chunk | {"dim": chunk["chunk_size"] * block} for chunk in index["chunks"]]
        return index

    def collate(blocks: list[np.ndarray]) -> Any:
        rows = np.array(blocks)
        ids = rows.view(np.uint8)[:, _ID_BYTES].copy().view(np.int64).ravel()
        return ctx.pipeline.tensors(ctx.pipeline.arrays({"id": ids, "tokens": rows[:, head:].copy()}))

    for module in ("litdata.utilities.dataset_utilities", "litdata.streaming.config"):  # for good: workers read it too
        compat.replace("litdata", _private(module), "load_index_file", load_as_blocks)
    return TokensLoader(block), collate


def source(path: str, scratch: str, is_compressed: bool = False, block_size: int | None = None) -> dict[str, Any]:
    """StreamingDataset's arguments. It unpacks local chunks beside them, unless it is told to copy them first."""
    from litdata.streaming.item_loader import TokensLoader

    is_remote = storage.is_remote(path)
    return {
        "input_dir": f"local:{path}" if is_compressed and not is_remote else path,
        "cache_dir": f"{scratch}/litdata" if is_compressed or is_remote else None,
        "item_loader": TokensLoader(block_size) if block_size else None,
        "storage_options": storage_options(path),
    }


def source_of(path: str, ctx: LoaderContext) -> dict[str, Any]:
    return source(path, ctx.scratch, ctx.data.is_compressed, getattr(ctx.data, "block_size", None))


def with_ids(base: Any) -> Any:
    from feedbench.actors.loaders.numbering import with_id

    class Numbered(base):
        def __getitem__(self, index: Any) -> Any:
            return with_id(super().__getitem__(index), getattr(index, "index", index))

    return Numbered


def storage_options(path: str) -> dict[str, Any] | None:
    """For boto3, which fetches the index. obstore fetches the chunks, and LitData has no settings for it."""
    if not s3.is_s3(path):
        return None
    from botocore import UNSIGNED
    from botocore.config import Config
    from obstore.store import S3Store

    access, client = s3.access(path), _private("litdata.streaming.downloader:_OBSTORE_CLIENT_OPTIONS")
    if (access.endpoint or "").startswith("http://"):
        client["allow_http"] = True
    options: dict[str, Any] = {"region_name": access.region}  # obstore follows no redirect to another region
    if access.anonymous:
        options["config"] = Config(signature_version=UNSIGNED)
        place: Any = {"region": access.region} | ({"endpoint": access.endpoint} if access.endpoint else {})

        def unsigned(bucket: str, _: Any) -> S3Store:
            return S3Store(bucket, config=place, skip_signature=True, client_options=client)

        compat.replace("litdata", _private("litdata.streaming.downloader"), "_build_obstore_s3_store", unsigned)
    return options
