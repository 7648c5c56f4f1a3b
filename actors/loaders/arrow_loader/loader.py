"""The public loader."""

import os
import sys
import uuid
import warnings
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from numbers import Integral
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset

from feedbench.actors.contracts import s3, storage
from feedbench.actors.contracts.declaration import declare
from feedbench.actors.contracts.errors import UsageError
from feedbench.actors.loaders.arrow_loader.mapped import MappedStore
from feedbench.actors.loaders.arrow_loader.progress import Pass, Progress
from feedbench.actors.loaders.arrow_loader.share import Deal, Settings, Share, Store, count_batches, read_rows
from feedbench.actors.loaders.arrow_loader.shm_pool import ShmPool, segments_of
from feedbench.actors.loaders.common import pin_all, unchanged
from feedbench.actors.loaders.partition import rank_sizes
from feedbench.actors.modalities.pipeline import Columns, as_tensor

_PREFETCH_FACTOR = 2  # torch's default
_PIPE_BYTES = 512 << 10  # a smaller array crosses faster through the workers' pipe than through shared memory
_MAY_CHANGE = ("world_size", "batch_size")  # from a state to the loader that takes it up

Epoch = tuple[int, tuple[Deal, ...]]  # its number, and how it was divided before it was taken up here


class _Batches(Dataset[Any]):
    """In a worker. A key is an epoch and a batch's number in it, or else where that batch's rows lie."""

    def __init__(self, store: Store, settings: Settings, rank: int, transform: Any, prefetch_factor: int) -> None:
        self.store, self._settings, self._rank, self._transform = store, settings, rank, transform
        self._slots = prefetch_factor + 3  # enough for the queue, the batch being made, and two that the loop holds
        self._epoch: Epoch | None = None
        self._pools: dict[str, ShmPool] = {}
        self.name = uuid.uuid4().hex

    def share(self, epoch: Epoch) -> Share:
        return Share(self.store, self._settings, self._rank, *epoch)

    def __getitem__(self, key: Any) -> Any:
        if self.store.is_remote:
            columns = read_rows(self.store, key)
        else:
            if key[0] != self._epoch:
                self._epoch, self._share = key[0], self.share(key[0])
            columns = self._share.columns(key[1])
        batch = self._transform(columns) if self._transform else columns
        if isinstance(batch, dict):
            return {name: self._for_crossing(name, values) for name, values in batch.items()}
        return batch

    def _for_crossing(self, name: str, values: Any) -> Any:
        if not (isinstance(values, np.ndarray) and values.dtype.kind in "biuf" and values.nbytes > _PIPE_BYTES):
            return values
        if name not in self._pools:
            self._pools[name] = ShmPool(self.name, name, self._slots)
        return self._pools[name].send(values)


class _Keys:
    """Torch asks for one with each batch that it hands over, and keeps `ahead` of them with the workers."""

    def __init__(self, batches: _Batches, ahead: int) -> None:
        self._batches, self._held = batches, deque[Any](maxlen=ahead + 1)
        self.coming: tuple[Epoch, int] = (0, ()), 0

    def __iter__(self) -> Iterator[Any]:
        epoch, first = self.coming
        share = self._batches.share(epoch)
        for number in range(first, len(share)):
            if self._batches.store.is_remote:
                located = share.locate(number)
                self._held.append(share.windows)
                yield located
            else:
                yield epoch, number


class _Workers:
    """They make an epoch's batches in turn, ahead of the loop. Asked for any other batch, they start again there."""

    def __init__(self, batches: _Batches, **settings: Any) -> None:
        self._keys = _Keys(batches, settings["num_workers"] * max(settings["prefetch_factor"], 0))
        self._loader = DataLoader(batches, batch_size=None, sampler=self._keys, collate_fn=unchanged, **settings)
        self._coming: tuple[Epoch, int] | None = None

    def go_to(self, epoch: Epoch, number: int) -> None:
        if (epoch, number) != self._coming:
            self._coming, self._keys.coming = None, (epoch, number)
            self._made, self._coming = iter(self._loader), (epoch, number)

    def batch(self, epoch: Epoch, number: int) -> Any:
        self.go_to(epoch, number)
        self._coming = None  # after an error, nobody knows which batch is next
        batch = next(self._made)
        self._coming = epoch, number + 1
        return batch


def _open(path: str, lends_bytes: bool) -> Store:
    if s3.is_s3(path):
        from feedbench.actors.loaders.arrow_loader.remote import RemoteStore

        return RemoteStore(path.rstrip("/"), lends_bytes)
    if storage.is_remote(path):
        raise UsageError(f"ArrowLoader reads a folder or an s3:// URI, and not {path}. Copy it to a disk, or mount it.")
    return MappedStore(os.path.abspath(path), lends_bytes)


def _can_pin() -> bool:
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    if accelerator and accelerator.type != "mps":
        return True
    warnings.warn("pin_memory=True has no effect: there is no accelerator that takes pinned memory.", stacklevel=3)
    return False


class ArrowLoader:
    """Batches from the `arrow` folder of a prepared data set: each sample once an epoch, in equal counts by rank.

    A batch maps each column's name to a tensor, or to a list for text and bytes. `transform`, if given, runs in the
    workers and maps a batch's columns, as NumPy arrays and lists, to the batch. Each pass is the next epoch, unless
    `set_epoch` or `load_state_dict` has said otherwise; a peek, `next(iter(loader))`, uses up none. `rank`
    and `world_size` default to torch.distributed's. `path` may be an s3:// URI.
    """

    _lends_bytes = False

    def __init__(
        self,
        path: str | os.PathLike[str],
        batch_size: int,
        *,
        shuffle: bool = True,
        seed: int = 0,
        drop_last: bool = False,
        transform: Callable[[Columns], Any] | None = None,
        num_workers: int = 0,
        rank: int | None = None,
        world_size: int | None = None,
        pin_memory: bool = False,
        prefetch_factor: int | None = None,
        persistent_workers: bool = True,
        timeout: float = 0,
        worker_init_fn: Callable[[int], None] | None = None,
        multiprocessing_context: Any = "fork" if sys.platform == "linux" else None,
    ) -> None:
        distributed = torch.distributed.is_available() and torch.distributed.is_initialized()
        if world_size is None:
            world_size = torch.distributed.get_world_size() if distributed else 1
        if rank is None:
            rank = torch.distributed.get_rank() if distributed else 0
        are_whole = all(isinstance(each, Integral) for each in (batch_size, seed, rank, world_size))
        if not are_whole or batch_size < 1 or seed < 0 or not 0 <= rank < world_size:
            raise UsageError(f"{batch_size=}, {seed=}, {rank=} and {world_size=} do not describe a loader.")
        store = _open(os.fspath(path), self._lends_bytes)
        self._settings = Settings(store.rows, batch_size, world_size, seed, shuffle, drop_last)
        self._transform, self._process = transform, os.getpid()
        if prefetch_factor is None:
            prefetch_factor = _PREFETCH_FACTOR
        self._batches = _Batches(store, self._settings, rank, transform, prefetch_factor)
        self._pin = pin_memory and _can_pin()
        self._new_workers = partial(
            _Workers,
            self._batches,
            num_workers=num_workers,
            pin_memory=self._pin,
            prefetch_factor=prefetch_factor,
            persistent_workers=persistent_workers,
            timeout=timeout,
            worker_init_fn=worker_init_fn,
            multiprocessing_context=multiprocessing_context,
        )
        self._workers = self._new_workers() if num_workers else None  # torch checks the settings here
        self._persistent = persistent_workers
        self._progress = Progress(shuffle, world_size)
        declare(self, shuffles=shuffle, max_missing=self.left_out)

    @property
    def left_out(self) -> int:
        """How many samples each epoch leaves out, over all ranks, to keep their batch counts equal."""
        samples, batch_size, world_size, *_, drop_last = self._settings
        return samples - sum(rank_sizes(samples, world_size, batch_size, drop_last))

    def __len__(self) -> int:
        return count_batches(self._settings, ())

    def set_epoch(self, epoch: int) -> None:
        """Choose the next pass's epoch. A place that was restored within that epoch is kept."""
        self._progress.choose(int(epoch))

    def __iter__(self) -> Iterator[Any]:
        if self._batches.store.is_remote and os.getpid() != self._process:
            raise UsageError("an ArrowLoader on S3 must be made in the process that loops over it.")
        one, self._segments = self._progress.begin(), segments_of(self._batches.name)
        workers = self._workers and (self._workers if self._persistent else self._new_workers())
        if workers:
            workers.go_to((one.epoch, one.earlier), one.done)
        return self._deliver(one, workers)

    def _deliver(self, one: Pass, workers: _Workers | None) -> Iterator[Any]:
        progress, finish, transform = self._progress, self._finish, None if workers else self._transform
        try:
            progress.check(one)
            progress.start(one)
            epoch, count = (one.epoch, one.earlier), count_batches(self._settings, one.earlier)
            make = partial(workers.batch, epoch) if workers else self._batches.share(epoch).columns
            while one.done < count:
                batch = finish(transform(make(one.done)) if transform else make(one.done))
                if self._pin:
                    batch = pin_all(batch)
                progress.count_batch(one)
                yield batch
                progress.check(one)
            progress.finish(one)
        finally:
            one.is_open = False

    def _finish(self, batch: Any) -> Any:
        return {name: as_tensor(values) for name, values in batch.items()} if isinstance(batch, Mapping) else batch

    def state_dict(self) -> dict[str, Any]:
        """The place after the last batch that the loop was handed. It is the same on every rank."""
        epoch, done, earlier = self._progress.place()
        state = {"epoch": epoch, "batches_done": done, **self._settings._asdict()}
        state["blocks"] = self._blocks()
        return state | ({"earlier": list(map(list, earlier))} if earlier else {})

    def _blocks(self) -> list[int]:
        """Beside the settings, these decide an epoch's order."""
        blocks = self._batches.store.blocks
        return [len(blocks.firsts) - 1, blocks.in_a_window]

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """With other ranks or another batch size, what is left of the state's epoch is divided anew."""
        if missing := [name for name in ("epoch", "batches_done", *Settings._fields) if name not in state]:
            raise UsageError(f"the state has no {missing[0]!r}. Pass what ArrowLoader.state_dict() returned.")
        for name, value in self._settings._asdict().items():
            if state[name] != value and name not in _MAY_CHANGE:
                raise UsageError(f"the state was saved with {name}={state[name]}, and this loader has {name}={value}.")
        saved = self._settings._replace(world_size=int(state["world_size"]), batch_size=int(state["batch_size"]))
        epoch, done = int(state["epoch"]), int(state["batches_done"])
        earlier = tuple(Deal(*map(int, deal)) for deal in state.get("earlier", ()))
        count = count_batches(saved, earlier)
        if epoch < 0 or not 0 <= done <= count:
            raise UsageError(f"the state is at batch {done} of epoch {epoch}, and an epoch has {count} batches.")
        blocks = list(state.get("blocks", [] if self._batches.store.is_remote else self._blocks()))
        if (done or earlier) and done < count and blocks != self._blocks():
            raise UsageError(
                "the state was saved within an epoch that had another order: a disk and S3 each have their own, and "
                "so may data that was prepared again. Go on from the same place, or begin the next epoch."
            )
        if saved != self._settings and done:
            earlier, done = (*earlier, Deal(saved.world_size, saved.batch_size, done)), 0
        self._progress.restore(epoch, done, earlier)
