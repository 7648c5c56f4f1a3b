"""Reading some samples again, to learn what their contents depend on. Each reading is in a fork of its own."""

import multiprocessing
from collections.abc import Callable
from contextlib import suppress
from itertools import islice
from typing import Any

import numpy as np
import torch

from feedbench.actors.contracts.fingerprint import Columns
from feedbench.actors.contracts.observed import Reread
from feedbench.actors.probe import fingerprints
from feedbench.actors.probe.generators import generators, seed

_SAMPLES = 24
_PATIENCE_SECONDS = 5


def _in_a_fork(work: Callable[[], list[Columns]]) -> list[Columns] | None:
    """None if it fails or takes too long."""
    context = multiprocessing.get_context("fork")
    ours, theirs = context.Pipe(duplex=False)

    def answer() -> None:
        torch.set_num_threads(1)
        with suppress(Exception):  # a data set may work only inside a DataLoader's worker
            theirs.send(work())

    process = context.Process(target=answer, daemon=True)
    with ours:
        with theirs:
            process.start()
        try:
            return ours.recv() if ours.poll(_PATIENCE_SECONDS) else None
        except EOFError:
            return None
        finally:
            process.kill()
            process.join()


def _changed(a: Columns, b: Columns) -> int:
    if a.keys() != b.keys() or any(len(a[name]) != len(b[name]) for name in a):
        return _SAMPLES
    return int(np.any([a[name] != b[name] for name in a], axis=0).sum())


def reread(dataset: Any, is_stream: bool, id_key: str) -> Reread | None:
    """A sample that is changed in place differs at its second reading, yet not by what was read before it."""
    found = generators(dataset=dataset)

    def read(offset: int = 0, step: int = 1) -> Columns:
        if is_stream:
            seed(found, offset)
            return fingerprints.of_samples(list(islice(dataset, _SAMPLES)))
        samples = []
        for index in np.unique(np.linspace(0, len(dataset) - 1, _SAMPLES).astype(int))[::step].tolist():
            seed(found, (2 * index + offset) % (1 << 32))
            samples.append(fingerprints.of_samples([dataset[index]]))  # at once: the next may reuse its memory
        log = fingerprints.FingerprintLog()
        for sample in samples[::step]:
            log.add(sample, 1)
        return log.columns()

    twice = _in_a_fork(lambda: [read(), read()])
    backwards = twice and _in_a_fork(lambda: [read(step=-1)])
    reseeded = backwards and _in_a_fork(lambda: [read(offset=1)])
    if not (twice and backwards and reseeded):
        return None
    first, again = twice
    is_reordered = is_stream and not (id_key in first and np.array_equal(first[id_key], again.get(id_key, ())))
    return Reread(
        first=first,
        repeatable=not _changed(first, backwards[0]),
        follows_seeds=bool(_changed(first, reseeded[0])),
        changed_by_reading=0 if is_reordered else _changed(first, again),
    )
