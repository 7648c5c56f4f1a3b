"""The loader that everyone starts from: torch's DataLoader over image files, read one at a time in random order."""

import json
from pathlib import Path
from typing import Any

from torch.utils.data import DataLoader, Dataset, DistributedSampler

from feedbench import LoaderContext, declare
from feedbench.helpers import padded_or_dropped, worker_settings


class ImageFiles(Dataset[Any]):
    def __init__(self, ctx: LoaderContext) -> None:
        self._folder, self._transform = ctx.path("files"), ctx.transform
        self._rows = [row for listing in ctx.shards("files") for row in json.loads(Path(listing).read_bytes())]

    def __len__(self) -> int:
        return len(self._rows)

    def __getitem__(self, index: int) -> Any:
        row = self._rows[index]
        with open(f"{self._folder}/{row['image']}", "rb") as file:
            return self._transform(row | {"image": file.read()})


def make(ctx: LoaderContext) -> Any:
    dataset = ImageFiles(ctx)
    sampler = DistributedSampler[int](dataset, ctx.world_size, ctx.rank, ctx.shuffle, ctx.seed, ctx.drop_last)
    loader = DataLoader(
        dataset,
        ctx.batch_size,
        sampler=sampler,
        drop_last=ctx.drop_last,
        collate_fn=ctx.collate,
        **worker_settings(ctx),
    )
    return declare(loader, shuffles=ctx.shuffle, **padded_or_dropped(ctx, len(sampler)))
