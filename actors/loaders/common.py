"""What the loaders on torch's DataLoader have in common."""

import multiprocessing
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from torch.utils.data import IterableDataset, get_worker_info

from feedbench.actors.contracts.context import LoaderContext
from feedbench.actors.contracts.manifest import Manifest
from feedbench.actors.contracts.modality import FIELDS
from feedbench.actors.loaders import TorchOptions
from feedbench.actors.loaders.partition import ShardRange, rank_sizes, stretches, worker_sizes


def worker_settings(ctx: LoaderContext) -> dict[str, Any]:
    settings = {"num_workers": ctx.num_workers, "pin_memory": ctx.device.type == "cuda"}
    if not ctx.num_workers:
        return settings
    options = {name: ctx.options.get(name, default) for name, default in TorchOptions().model_dump().items()}
    return settings | options | {"multiprocessing_context": "fork"}  # a fork server would pickle the data set


def padded_or_dropped(ctx: LoaderContext, share: int) -> dict[str, Any]:
    """What to declare where a DistributedSampler gives each rank `share` samples."""
    surplus = ctx.world_size * (share - share % ctx.batch_size if ctx.drop_last else share) - ctx.data.manifest.samples
    return {"max_missing": max(-surplus, 0), "max_duplicates": max(surplus, 0)}


def rank_share(ctx: LoaderContext) -> tuple[slice, int]:
    """This rank's part of an epoch's order, and how many samples are in no rank's."""
    sizes = rank_sizes(ctx.data.manifest.samples, ctx.world_size, ctx.batch_size, ctx.drop_last)
    return slice(sum(sizes[: ctx.rank]), sum(sizes[: ctx.rank + 1])), ctx.data.manifest.samples - sum(sizes)


def pinned(ctx: LoaderContext, batch: Any) -> Any:
    """Where there is a GPU, for a loader that has no pin_memory of its own."""
    return pin_all(batch) if ctx.device.type == "cuda" else batch


def pin_all(value: Any) -> Any:
    if hasattr(value, "pin_memory"):
        return value.pin_memory()
    if type(value) is dict:
        return {name: pin_all(each) for name, each in value.items()}
    if type(value) in (list, tuple):
        return type(value)(map(pin_all, value))
    return value


def unchanged(value: Any) -> Any:
    """Picklable, unlike a lambda: the collate function for whole batches, or the transform for a user's own data."""
    return value


def tar_decoder(manifest: Manifest) -> Callable[[dict[str, Any]], dict[str, Any]]:
    """From the members of a sample in a prepared tar file to its fields."""
    decoders: dict[str, Any] = {"text": bytes.decode, "label": int}
    if manifest.tokenizer and manifest.seq_len:  # np.load would spend half the epoch on parsing the same header
        kind, size = np.dtype(manifest.tokenizer.token_type), manifest.seq_len
        decoders["tokens"] = lambda data: np.frombuffer(data, kind, size, len(data) - size * kind.itemsize).copy()
    fields = [(name, FIELDS[name].tar_member, decoders.get(name, bytes)) for name in manifest.kind.fields]
    return lambda members: (
        {"id": int(members["__key__"])} | {name: decode(members[key]) for name, key, decode in fields}
    )


class ByShard(IterableDataset[Any]):
    """For libraries that deal out whole shards, and so leave ranks unequal unless the counts happen to divide.

    Here the epoch's shards are laid end to end and cut by samples, so two readers may share a shard.
    `read(ranges, seed)` yields one reader's batches.
    """

    def __init__(self, ctx: LoaderContext, read: Callable[[list[ShardRange], int], Iterator[Any]]) -> None:
        self._ctx, self._read, self.ranks = ctx, read, ctx.world_size
        self._shard_samples = ctx.data.manifest.shard_samples
        self._mine, self.left_out = rank_share(ctx)
        self._epoch = multiprocessing.RawValue("q")  # shared, so that persistent workers see it change

    @property
    def epoch(self) -> int:
        return self._epoch.value

    def set_epoch(self, epoch: int) -> None:
        self._epoch.value = epoch

    def __len__(self) -> int:
        return -((self._mine.start - self._mine.stop) // self._ctx.batch_size)

    def __iter__(self) -> Iterator[Any]:
        ctx, info = self._ctx, get_worker_info()
        worker, workers = (info.id, info.num_workers) if info else (0, 1)
        sizes = worker_sizes(self._mine.stop - self._mine.start, workers, ctx.batch_size)
        start = self._mine.start + sum(sizes[:worker])
        rng = np.random.default_rng([ctx.seed, self.epoch])
        order = (rng.permutation if ctx.shuffle else np.arange)(len(self._shard_samples))
        mine = stretches(self._shard_samples, order, start, start + sizes[worker])
        return self._read(mine, int(rng.integers(1 << 31)) + start) if mine else iter(())


class RandomBatches:
    """The ids of each of this rank's batches, from a true permutation. All ranks get as many batches."""

    def __init__(self, ctx: LoaderContext) -> None:
        self._ctx, self._samples, self.epoch = ctx, ctx.data.manifest.samples, 0
        self._mine, self.left_out = rank_share(ctx)

    def set_epoch(self, epoch: int) -> None:
        self.epoch = epoch

    def __len__(self) -> int:
        return -((self._mine.start - self._mine.stop) // self._ctx.batch_size)

    def __iter__(self) -> Iterator[np.ndarray]:
        ctx, rng = self._ctx, np.random.default_rng([self._ctx.seed, self.epoch])
        ids = (rng.permutation if ctx.shuffle else np.arange)(self._samples)[self._mine]
        return (ids[start : start + ctx.batch_size] for start in range(0, len(ids), ctx.batch_size))
