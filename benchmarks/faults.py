"""Does the audit name the right cause, and what does it cost to know the samples?

python -m benchmarks.faults [causes cost]
"""

import time
import warnings
from collections import Counter
from itertools import cycle
from statistics import median

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset, IterableDataset

from benchmarks import planted
from benchmarks.common import main, row
from feedbench.actors.measure.loop import Loop
from feedbench.actors.prepare import sample
from feedbench.actors.probe.probe import Probe


def causes():
    """1,026 planted faults, half of them with no ids, and a mended twin for every third"""
    warnings.simplefilter("ignore")
    counts = Counter()
    for seed, fault in zip(range(1026), cycle(planted.FAULTS)):
        has_ids, expected = bool(seed % 2), planted.FAULTS[fault][0]
        found = planted.causes(planted.audited(fault, shape := planted.shape_for(fault, seed, False, has_ids), False))
        outcome = (
            "wrong"
            if found - {expected, "unknown"}
            else "right"
            if expected in found
            else "unknown"
            if found
            else "missed"
        )
        counts[has_ids, outcome] += 1
        if outcome != "right":
            row(outcome, fault.__name__, shape, found)
        if not seed % 3:
            twin = planted.audited(fault, shape := planted.shape_for(fault, seed, True, has_ids), True)
            counts[has_ids, f"twin: {twin.verdict}"] += 1
            if twin.verdict != "pass":
                row("twin", fault.__name__, shape, *twin.findings, twin.unmade)
    for (has_ids, outcome), number in sorted(counts.items()):
        row("ids" if has_ids else "no ids", outcome, number)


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


def _bare(loader):
    for _ in loader:
        pass


def cost():
    """the timed loop against a bare one, with no workers: the median of 21 alternating pairs"""
    torch.set_num_threads(1)
    loaders = {
        "ids": DataLoader(_Table(True, 0.0006), 64, shuffle=True, collate_fn=lambda batch: batch),
        "indices": DataLoader(_Table(False, 0.00062), 64, shuffle=True, collate_fn=lambda batch: batch),
        "fingerprints of images": DataLoader(_Photos(), 64),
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


if __name__ == "__main__":
    main([causes, cost])
