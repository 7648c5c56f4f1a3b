"""The public loader."""

import os
import uuid
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset, get_worker_info

from actors.contracts import storage
from actors.contracts.context import declare
from actors.contracts.errors import UsageError
from actors.loaders.common import unchanged
from actors.loaders.exact.lending import Lender, shelf_of
from actors.loaders.exact.order import Order
from actors.loaders.exact.store import Store
from actors.loaders.shares import rank_sizes
from actors.workloads.pipeline import Columns, as_tensor

_BLOCK_BYTES = 256 << 10
_MOST_BLOCK_ROWS = 1024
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
        self._lenders: dict[str, Lender] = {}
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
        if name not in self._lenders:  # enough for the queue, the batch being made, and two that the loop holds
            self._lenders[name] = Lender(self.name, name, self._plan["prefetch_factor"] + 3)
        return self._lenders[name].send(values)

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


class ArrowLoader:
    """Batches from the `arrow` folder of a prepared data set: each sample once an epoch, in equal counts by rank.

    A batch maps each column's name to a tensor, or to a list for text and bytes. `transform`, if given, runs in the
    workers and maps a batch's columns, as NumPy arrays and lists, to the batch. Each pass is the next epoch, unless
    `set_epoch` or `load_state_dict` has said otherwise. `rank` and `world_size` default to torch.distributed's.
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
        prefetch_factor: int = 2,
        persistent_workers: bool = True,
    ) -> None:
        if storage.is_remote(os.fspath(path)):
            raise UsageError(f"{path} is remote, and ArrowLoader maps local files. Copy it to a disk, or mount it.")
        files = sorted(Path(path).glob("*.arrow"))
        if not files:
            raise UsageError(f"{path} holds no .arrow files. Write them with feedbench prepare --formats arrow.")
        distributed = torch.distributed.is_available() and torch.distributed.is_initialized()
        if world_size is None:
            world_size = torch.distributed.get_world_size() if distributed else 1
        if rank is None:
            rank = torch.distributed.get_rank() if distributed else 0
        if batch_size < 1 or seed < 0 or not 0 <= rank < world_size:
            raise UsageError(f"{batch_size=}, {seed=}, {rank=} and {world_size=} do not describe a loader.")
        store = Store(files)
        self._plan = {"samples": store.rows, "batch_size": batch_size, "world_size": world_size}
        self._plan |= {"seed": seed, "shuffle": shuffle, "drop_last": drop_last}
        self._batches = _Batches(store, self._plan | {"rank": rank, "prefetch_factor": prefetch_factor}, transform)
        self._keys, self._pin = _Keys(), pin_memory
        self._workers = None
        if num_workers:
            self._workers = DataLoader(
                self._batches,
                batch_size=None,
                sampler=self._keys,
                collate_fn=unchanged,
                num_workers=num_workers,
                pin_memory=pin_memory,
                prefetch_factor=prefetch_factor,
                persistent_workers=persistent_workers,
            )
        self._epoch, self._done, self._begun = 0, 0, False
        declare(self, shuffles=shuffle, max_missing=self.left_out)

    @property
    def left_out(self) -> int:
        """How many samples each epoch leaves out, over all ranks, to keep their batch counts equal."""
        return self._batches.left_out

    def __len__(self) -> int:
        return len(self._batches)

    def set_epoch(self, epoch: int) -> None:
        """Choose the next pass's epoch. A place that was restored within that epoch is kept."""
        if self._begun or epoch != self._epoch:
            self._epoch, self._done, self._begun = epoch, 0, False

    def __iter__(self) -> Iterator[Any]:
        if self._begun:
            self.set_epoch(self._epoch + 1)
        self._begun, self._shelf = True, shelf_of(self._batches.name)
        self._keys.epoch, self._keys.numbers = self._epoch, range(self._done, len(self))
        return self._deliver(
            map(self._batches.__getitem__, self._keys) if self._workers is None else iter(self._workers)
        )

    def _deliver(self, batches: Iterator[Any]) -> Iterator[Any]:
        for batch in batches:
            if isinstance(batch, Mapping):
                batch = {name: as_tensor(values) for name, values in batch.items()}
                if self._pin:
                    batch = {name: v.pin_memory() if torch.is_tensor(v) else v for name, v in batch.items()}
            self._done += 1
            yield batch
        self._epoch, self._done, self._begun = self._epoch + 1, 0, False

    def state_dict(self) -> dict[str, Any]:
        """The place after the last batch handed over. It is the same on every rank."""
        return {"epoch": self._epoch, "batches_done": self._done, **self._plan}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        for name, value in self._plan.items():
            if state[name] != value:
                raise UsageError(f"the state was saved with {name}={state[name]}, and this loader has {name}={value}.")
        self._epoch, self._done, self._begun = state["epoch"], state["batches_done"], False
