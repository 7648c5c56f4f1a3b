"""The public loader."""

import os
import sys
import uuid
import warnings
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from numbers import Integral
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset, get_worker_info

from feedbench.actors.contracts import storage
from feedbench.actors.contracts.declaration import declare
from feedbench.actors.contracts.errors import UsageError
from feedbench.actors.loaders.arrow_loader.files import find_shards
from feedbench.actors.loaders.arrow_loader.order import Order
from feedbench.actors.loaders.arrow_loader.progress import Pass, Progress
from feedbench.actors.loaders.arrow_loader.shm_pool import ShmPool, segments_of
from feedbench.actors.loaders.arrow_loader.store import Store
from feedbench.actors.loaders.common import unchanged
from feedbench.actors.loaders.partition import rank_sizes
from feedbench.actors.modalities.pipeline import Columns, as_tensor

_BLOCK_BYTES = 256 << 10
_MOST_BLOCK_ROWS = 1024
_PREFETCH_FACTOR = 2  # torch's default
_PIPE_BYTES = 512 << 10  # a smaller array crosses faster through the workers' pipe than through shared memory


class _Batches(Dataset[Any]):
    """Item (epoch, n) is this rank's batch n. Nothing else decides it, so any worker can make any batch."""

    def __init__(self, store: Store, plan: dict[str, Any], transform: Callable[[Columns], Any] | None) -> None:
        self._store, self._plan, self._transform = store, plan, transform
        sizes = rank_sizes(store.rows, plan["world_size"], plan["batch_size"], plan["drop_last"])
        self.left_out = store.rows - sum(sizes)
        self._first, self._size = sum(sizes[: plan["rank"]]), sizes[plan["rank"]]
        self._block_rows = int(np.clip(_BLOCK_BYTES * store.rows // store.bytes, 1, _MOST_BLOCK_ROWS))
        self._epoch: int | None = None
        self._pools: dict[str, ShmPool] = {}
        self.name = uuid.uuid4().hex

    def __len__(self) -> int:
        return -(-self._size // self._plan["batch_size"])

    def __getitem__(self, key: Any) -> Any:
        epoch, number = key
        plan = self._plan
        if epoch != self._epoch:
            self._epoch, self._asked = epoch, set[int]()
            self._order = Order(self._store.rows, self._block_rows, plan["seed"], epoch, plan["shuffle"])
        # Unshuffled, each epoch begins with what the last left out. Shuffled, that changes by itself.
        first = self._first + (0 if plan["shuffle"] else -epoch * self.left_out % self._store.rows)
        start = first + number * plan["batch_size"]
        self._read_ahead(start, first + self._size)
        columns = self._store.gather(self._order.between(start, min(start + plan["batch_size"], first + self._size)))
        batch = self._transform(columns) if self._transform else columns
        if get_worker_info() and isinstance(batch, dict):
            return {name: self._for_crossing(name, values) for name, values in batch.items()}
        return batch

    def _for_crossing(self, name: str, values: Any) -> Any:
        if not (isinstance(values, np.ndarray) and values.dtype.kind in "biuf" and values.nbytes > _PIPE_BYTES):
            return values
        if name not in self._pools:  # enough for the queue, the batch being made, and two that the loop holds
            self._pools[name] = ShmPool(self.name, name, self._plan["prefetch_factor"] + 3)
        return self._pools[name].send(values)

    def _read_ahead(self, position: int, end: int) -> None:
        window = self._order.window_at(position % self._store.rows)
        if window in self._asked:
            return
        last = self._order.window_at(min(end, self._store.rows) - 1)
        for ahead in range(window + (window - 1 in self._asked), min(window + 1, last) + 1):
            for span in self._order.spans(ahead):
                self._store.read_ahead(*span)
        self._asked.add(window)


class _Keys:
    def __init__(self) -> None:
        self.epoch, self.numbers = 0, range(0)

    def __iter__(self) -> Iterator[tuple[int, int]]:
        epoch = self.epoch
        return ((epoch, number) for number in self.numbers)


class _Workers:
    """They make an epoch's batches in turn, ahead of the loop. Asked for any other batch, they start again there."""

    def __init__(self, batches: _Batches, **settings: Any) -> None:
        self._keys, self._count = _Keys(), len(batches)
        self._loader = DataLoader(batches, batch_size=None, sampler=self._keys, collate_fn=unchanged, **settings)
        self._coming: tuple[int, int] | None = None

    def go_to(self, key: tuple[int, int]) -> None:
        if key != self._coming:
            self._coming = None
            self._keys.epoch, self._keys.numbers = key[0], range(key[1], self._count)
            self._made, self._coming = iter(self._loader), key

    def __getitem__(self, key: tuple[int, int]) -> Any:
        self.go_to(key)
        self._coming = None  # after an error, nobody knows which batch is next
        batch = next(self._made)
        self._coming = key[0], key[1] + 1
        return batch


def _can_pin() -> bool:
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    if accelerator and accelerator.type != "mps":
        return True
    warnings.warn("pin_memory=True has no effect: there is no accelerator that takes pinned memory.", stacklevel=3)
    return False


def _pinned(value: Any) -> Any:
    if hasattr(value, "pin_memory"):
        return value.pin_memory()
    if type(value) is dict:
        return {name: _pinned(each) for name, each in value.items()}
    if type(value) in (list, tuple):
        return type(value)(map(_pinned, value))
    return value


class ArrowLoader:
    """Batches from the `arrow` folder of a prepared data set: each sample once an epoch, in equal counts by rank.

    A batch maps each column's name to a tensor, or to a list for text and bytes. `transform`, if given, runs in the
    workers and maps a batch's columns, as NumPy arrays and lists, to the batch. Each pass is the next epoch, unless
    `set_epoch` or `load_state_dict` has said otherwise; a peek, `next(iter(loader))`, uses up none. `rank`
    and `world_size` default to torch.distributed's.
    """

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
        if storage.is_remote(os.fspath(path)):
            raise UsageError(f"{path} is remote, and ArrowLoader maps local files. Copy it to a disk, or mount it.")
        distributed = torch.distributed.is_available() and torch.distributed.is_initialized()
        if world_size is None:
            world_size = torch.distributed.get_world_size() if distributed else 1
        if rank is None:
            rank = torch.distributed.get_rank() if distributed else 0
        are_whole = all(isinstance(each, Integral) for each in (batch_size, seed, rank, world_size))
        if not are_whole or batch_size < 1 or seed < 0 or not 0 <= rank < world_size:
            raise UsageError(f"{batch_size=}, {seed=}, {rank=} and {world_size=} do not describe a loader.")
        store = Store(find_shards(Path(os.path.abspath(path))))
        self._plan = {"samples": store.rows, "batch_size": batch_size, "world_size": world_size}
        self._plan |= {"seed": seed, "shuffle": shuffle, "drop_last": drop_last}
        if prefetch_factor is None:
            prefetch_factor = _PREFETCH_FACTOR
        self._batches = _Batches(store, self._plan | {"rank": rank, "prefetch_factor": prefetch_factor}, transform)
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
        return self._batches.left_out

    def __len__(self) -> int:
        return len(self._batches)

    def set_epoch(self, epoch: int) -> None:
        """Choose the next pass's epoch. A place that was restored within that epoch is kept."""
        self._progress.choose(int(epoch))

    def __iter__(self) -> Iterator[Any]:
        one, self._segments = self._progress.begin(), segments_of(self._batches.name)
        if self._workers is None:
            return self._deliver(one, self._batches)
        workers = self._workers if self._persistent else self._new_workers()
        workers.go_to((one.epoch, one.done))
        return self._deliver(one, workers)

    def _deliver(self, one: Pass, batches: _Batches | _Workers) -> Iterator[Any]:
        progress, count = self._progress, len(self)
        try:
            progress.check(one)
            progress.start(one)
            while one.done < count:
                batch = batches[one.epoch, one.done]
                if isinstance(batch, Mapping):
                    batch = {name: as_tensor(values) for name, values in batch.items()}
                if self._pin:
                    batch = _pinned(batch)
                progress.count_batch(one)
                yield batch
                progress.check(one)
            progress.finish(one)
        finally:
            one.is_open = False

    def state_dict(self) -> dict[str, Any]:
        """The place after the last batch that the loop was handed. It is the same on every rank."""
        epoch, done = self._progress.place()
        return {"epoch": epoch, "batches_done": done, **self._plan}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        if missing := [name for name in ("epoch", "batches_done", *self._plan) if name not in state]:
            raise UsageError(f"the state has no {missing[0]!r}. Pass what ArrowLoader.state_dict() returned.")
        for name, value in self._plan.items():
            if state[name] != value:
                raise UsageError(f"the state was saved with {name}={state[name]}, and this loader has {name}={value}.")
        epoch, done = int(state["epoch"]), int(state["batches_done"])
        if epoch < 0 or not 0 <= done <= len(self):
            raise UsageError(f"the state is at batch {done} of epoch {epoch}, and an epoch has {len(self)} batches.")
        self._progress.restore(epoch, done)
