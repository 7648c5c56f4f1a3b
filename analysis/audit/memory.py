"""Memory that grows with each epoch, or with each worker."""

from collections.abc import Iterator

import numpy as np

from feedbench.analysis.audit.delivery import Delivery
from feedbench.analysis.audit.findings import Finding
from feedbench.analysis.text import count, size

_LEAST_GROWTH, _LEAST_COPY = 32 << 20, 64 << 20
_OWN_BYTES_FOR_A_SAMPLE, _OWN_BYTES_FOR_A_BATCH = 400, 2000  # the most that the audit's own notes take
_BATCHES_HELD = 3  # that the allocator may keep in each process at one epoch's end, and not at another's


def memory_growth(delivery: Delivery) -> Iterator[Finding]:
    whole = [epoch for epoch in delivery.epochs if all(rank.memory for rank in epoch)]
    heaps = np.array([sum(rank.memory.heap_bytes for rank in epoch if rank.memory) for epoch in whole])
    if len(heaps) > 1:
        first = whole[0][0].memory
        assert first
        lasting = delivery.workers if delivery.setup and delivery.setup.persistent else 0
        noise = _BATCHES_HELD * first.batch_bytes * len(delivery.ranks) * (1 + lasting) / (len(heaps) - 1)
        ours = [
            sum(_OWN_BYTES_FOR_A_SAMPLE * r.samples + _OWN_BYTES_FOR_A_BATCH * len(r.sizes) for r in e) for e in whole
        ]
        growth = np.diff(heaps)
        if (growth > np.array(ours[1:]) + _LEAST_GROWTH + noise).all():
            yield Finding(
                "memory_growth",
                "warn",
                f"Memory grew by about {size(growth.mean())} in each epoch after the first, over "
                f"{count(len(heaps), 'epoch')}. Look for a list or a cache that the loader adds to. A cache stops "
                "growing once it is full, which more --epochs would show.",
                "grows_each_epoch",
            )
    for rank in delivery.ranks:
        copied = memory.copied_bytes if (memory := rank.epochs[0].memory) else 0
        if (
            memory
            and copied >= _LEAST_COPY + _BATCHES_HELD * memory.batch_bytes
            and (rank.built_bytes or 0) >= copied / 2
        ):
            yield Finding(
                "memory_growth",
                "warn",
                f"Memory grows by about {size(copied)} for each worker: each comes to own a copy of what the rank "
                "built, since merely reading a Python object writes to its page. Keep large lists in NumPy arrays or "
                "Arrow tables.",
                "copied_by_workers",
            )
