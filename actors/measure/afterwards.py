"""What an audit tries with a user's loader once its epochs are over."""

from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import numpy as np
import psutil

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
    return found | {"help": Help(set_epoch_on=owner, unprompted=unprompted, **given_help)}


def _contents_changed(epochs: list[RankEpoch]) -> bool:
    """Reading a stream again may take seconds, and is of use only then."""
    if len(epochs) < 2 or epochs[0].ids is None or epochs[1].ids is None:
        return False
    first, second = (epoch.fetched for epoch in epochs)
    _, here, there = np.intersect1d(epochs[0].ids, epochs[1].ids, return_indices=True)
    return any((first[name][here] != second[name][there]).any() for name in first.keys() & second.keys())
