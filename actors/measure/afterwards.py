"""What an audit tries with a user's loader once its epochs are over."""

import os
import pickle
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import numpy as np
import psutil
import torch
from torch.utils.data import DataLoader

from feedbench.actors.contracts.observed import Help
from feedbench.actors.contracts.record import RankEpoch
from feedbench.actors.measure.loop import Loop, epoch_owner
from feedbench.actors.probe.opened_files import is_data
from feedbench.actors.probe.reread import reread

BATCHES_TO_TELL_ORDERS = 8


def file_offsets() -> dict[tuple[str, int], int]:
    with suppress(psutil.Error, AttributeError):  # only Linux tells them
        files = psutil.Process().open_files()
        return {(each.path, each.fd): each.position for each in files if is_data(each.path) and "r" in each.mode}
    return {}


def afterwards(
    loader: Any, loop: Loop, epochs: list[RankEpoch], offsets: dict[tuple[str, int], int], **given_help: Any
) -> dict[str, Any]:
    """Fields of the rank's record. `offsets` are from before the epochs."""
    probe, found = loop.probe, dict[str, Any]()
    if epochs[0].worker_batches:
        found["shared_files"] = [key[0] for key, at in file_offsets().items() if offsets.get(key, at) != at]
    owner, unprompted = epoch_owner(loader)[0], None
    if owner and len(epochs) > 1 and not isinstance(loader, Iterator):
        unprompted = loop.epoch(loader, None, BATCHES_TO_TELL_ORDERS).first(None)
        loop.iterator = iter(())
    if probe.setup and (not probe.setup["is_stream"] or _contents_changed(epochs[:2])):
        found["reread"] = reread(probe.dataset, probe.setup["is_stream"], probe.id_key)
    given_help["needs_fork"] = bool(epochs[0].worker_batches) and _needs_fork(loader)
    return found | {"help": Help(set_epoch_on=owner, unprompted=unprompted, **given_help)}


class _Glancing(pickle.Pickler):
    """Passes over arrays and long lists, which take time and hold no functions."""

    def persistent_id(self, value: Any) -> int | None:
        is_long = isinstance(value, list | dict | tuple | bytes) and len(value) > 1000
        return 0 if is_long or isinstance(value, np.ndarray | torch.Tensor) else None


def _needs_fork(loader: Any) -> bool:
    """Whether a DataLoader that names no start method holds a function that a fork server could not be sent."""
    if not isinstance(loader, DataLoader) or loader.multiprocessing_context:
        return False
    try:
        with open(os.devnull, "wb") as nowhere:
            _Glancing(nowhere).dump((loader.dataset, loader.collate_fn, loader.worker_init_fn))
    except Exception as error:  # locks and shared values can be pickled only while a process is started
        return isinstance(error, pickle.PicklingError) and ("<lambda>" in str(error) or "local object" in str(error))
    return False


def _contents_changed(epochs: list[RankEpoch]) -> bool:
    """Reading a stream again may take seconds, and is of use only then."""
    if len(epochs) < 2 or epochs[0].ids is None or epochs[1].ids is None:
        return False
    first, second = (epoch.fetched for epoch in epochs)
    _, here, there = np.intersect1d(epochs[0].ids, epochs[1].ids, return_indices=True)
    return any((first[name][here] != second[name][there]).any() for name in first.keys() & second.keys())
