"""Does the audit name the right cause, and what does it cost to know the samples?

python -m benchmarks.faults [causes cost]
"""

import gc
import time
import warnings
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from itertools import chain
from statistics import median

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset, IterableDataset

from benchmarks import planted
from benchmarks.common import main, row, timed
from feedbench.actors.measure.loop import Loop
from feedbench.actors.prepare import sample
from feedbench.actors.probe.probe import Probe


def _outcomes(seed):
    """Of one planted fault, and perhaps of its twin. Prints any that is not as it should be."""
    warnings.simplefilter("ignore")
    fault, has_ids = list(planted.FAULTS)[seed % len(planted.FAULTS)], bool(seed % 2)
    expected, shape = planted.FAULTS[fault][0], planted.shape_for(fault, seed, False, has_ids)
    found = planted.causes(planted.audited(fault, shape, False))
    outcomes = [
        "wrong" if found - {expected, "unknown"} else "right" if expected in found else "unknown" if found else "missed"
    ]
    if not seed % 3:
        outcomes.append(f"twin: {planted.audited(fault, planted.shape_for(fault, seed, True, has_ids), True).verdict}")
    if set(outcomes) - {"right", "twin: pass"}:
        row(fault.__name__, shape, found, *outcomes)
    return [("ids" if has_ids else "no ids", outcome) for outcome in outcomes]


def causes():
    """1,026 planted faults, half of them with no ids, and a mended twin for every third"""
    gc.freeze()
    with ProcessPoolExecutor() as pool:
        counts = Counter(chain.from_iterable(pool.map(_outcomes, range(1026))))
    for outcome, number in sorted(counts.items()):
        row(*outcome, number)


class _Table(Dataset):
    """Whole batches, each of which takes the same time."""

    def __init__(self, with_ids, seconds):
        self.with_ids, self.seconds, self.x = with_ids, seconds, torch.zeros(64, 8)

    def __len__(self):
        return 64 * 400

    def __getitems__(self, indices):
        end = time.perf_counter() + self.seconds
        while time.perf_counter() < end:
            pass
        return {"id": torch.tensor(indices), "x": self.x} if self.with_ids else (self.x, self.x)


class _Photos(IterableDataset):
    def __init__(self):
        self.files = [sample.picture(seed, 480, 640) for seed in range(64)]

    def __iter__(self):
        import simplejpeg

        for number in range(64 * 20):
            pixels = simplejpeg.decode_jpeg(self.files[number % 64])[number % 200 :, :224][:224]
            yield torch.from_numpy(pixels.transpose(2, 0, 1).astype(np.float32)), number % 10


class _TimedProbe(Probe):
    seconds = 0.0

    def look_at(self, batch, size):
        self.seconds += timed(super().look_at, batch, size)


def _bare(loader):
    for _ in loader:
        pass


def cost():
    """the timed loop against a bare one, with no workers: the median of 21 alternating pairs"""
    torch.set_num_threads(1)
    loaders = {
        "ids": DataLoader(_Table(True, 0.0006), 64, shuffle=True, collate_fn=lambda batch: batch),
        "indices": DataLoader(_Table(False, 0.00062), 64, shuffle=True, collate_fn=lambda batch: batch),
    }
    for name, loader in loaders.items():
        loop, ratios, rates = Loop(Probe("id"), 10**6), [], []
        for _ in range(21):
            began = time.perf_counter()
            _bare(loader)
            bare = time.perf_counter() - began
            epoch = loop.epoch(loader, 0)
            ratios.append(epoch.finished[-1] / bare)
            rates.append(epoch.samples / bare)
        low, high = np.quantile(ratios, [0.25, 0.75]) - 1
        row(name, f"{median(rates):,.0f}/s", f"{median(ratios) - 1:+.1%}", f"{low:+.1%} to {high:+.1%}")
    loop = Loop(probe := _TimedProbe("id"), 10**6)  # decoding varies by more than this costs, so its time is counted
    seconds = sum(loop.epoch(DataLoader(_Photos(), 64), 0).finished[-1] for _ in range(3))
    row("fingerprints of images", f"{3 * 1280 / seconds:,.0f}/s", f"{probe.seconds / seconds:+.1%}")


if __name__ == "__main__":
    main([causes, cost])
