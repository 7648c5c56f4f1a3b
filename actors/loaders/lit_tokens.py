"""LitData's TokensLoader, its fast path for packed tokens, on the chunks that prepare wrote.

It reads blocks of equal length, and has no place for an id. But each stored sample is such a block: two sizes, the id,
the tokens. So the index is described to LitData that way, and the id is taken off the front of each block.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
from litdata.streaming import config
from litdata.streaming.item_loader import TokensLoader
from litdata.utilities import dataset_utilities

from feedbench.actors.contracts.context import LoaderContext

_ID_BYTES = slice(8, 16)


def as_blocks(ctx: LoaderContext) -> tuple[TokensLoader, Callable[[list[Any]], Any]]:
    """The item loader, and the collate function for its blocks."""
    manifest = ctx.data.manifest
    assert manifest.tokenizer and manifest.seq_len
    head = _ID_BYTES.stop // np.dtype(manifest.tokenizer.token_type).itemsize
    block, load = head + manifest.seq_len, dataset_utilities.load_index_file

    def load_as_blocks(folder: str) -> dict[str, Any]:
        index = load(folder)
        index["config"] |= {"item_loader": "TokensLoader", "data_format": index["config"]["data_format"][-1:]}
        index["chunks"] = [chunk | {"dim": chunk["chunk_size"] * block} for chunk in index["chunks"]]
        return index

    def collate(blocks: list[np.ndarray]) -> Any:
        rows = np.array(blocks)
        ids = rows.view(np.uint8)[:, _ID_BYTES].copy().view(np.int64).ravel()
        return ctx.pipeline.tensors(ctx.pipeline.arrays({"id": ids, "tokens": rows[:, head:].copy()}))

    # For good, since the process is this trial's alone, and its workers read the index too.
    dataset_utilities.load_index_file = config.load_index_file = load_as_blocks
    return TokensLoader(block), collate
