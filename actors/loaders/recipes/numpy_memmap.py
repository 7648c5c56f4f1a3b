"""A bare NumPy memory map of packed tokens: a true permutation, and each batch gathered by one call."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from torch.utils.data import DataLoader

from feedbench import LoaderContext, declare
from feedbench.helpers import RandomBatches, pinned, unchanged, worker_settings


class Tokens:
    def __init__(self, ctx: LoaderContext) -> None:
        manifest, self._pipeline = ctx.data.manifest, ctx.pipeline
        assert manifest.tokenizer and manifest.seq_len
        mapped = np.memmap(f"{ctx.path('memmap')}/tokens.bin", manifest.tokenizer.token_type, "r")
        self._rows = np.asarray(mapped).reshape(-1, manifest.seq_len)  # a plain array is quicker to index

    def __getitem__(self, ids: np.ndarray) -> Any:
        return self._pipeline.tensors(self._pipeline.arrays({"id": ids, "tokens": self._rows.take(ids, 0)}))


class InTheLoop:
    """With no workers, a DataLoader would take as long as the gather does."""

    def __init__(self, tokens: Tokens, sampler: RandomBatches, ctx: LoaderContext) -> None:
        self._tokens, self._ctx, self.sampler = tokens, ctx, sampler

    def __len__(self) -> int:
        return len(self.sampler)

    def __iter__(self) -> Iterator[Any]:
        batches = map(self._tokens.__getitem__, self.sampler)
        return (pinned(self._ctx, batch) for batch in batches) if self._ctx.device.type == "cuda" else batches


def make(ctx: LoaderContext) -> Any:
    tokens: Any = Tokens(ctx)
    sampler = RandomBatches(ctx)
    loader: Any = InTheLoop(tokens, sampler, ctx)
    if ctx.num_workers:
        loader = DataLoader(tokens, batch_size=None, sampler=sampler, collate_fn=unchanged, **worker_settings(ctx))
    return declare(loader, shuffles=ctx.shuffle, max_missing=sampler.left_out)
