"""Loaders of known pace on any number of samples, and loaders of a user's own files."""

import io
import threading
import time
from pathlib import Path

import numpy as np
import pyarrow as pa
import torch
from PIL import Image
from torch.utils.data import DataLoader

from feedbench.actors.metrics import page_cache


class Paced:
    """A batch each `seconds`, on a schedule, after a start of 0.2 s. With `lost`, the epoch's end never comes."""

    def __init__(self, ctx, seconds, lost=0):
        self.ctx, self.seconds, self.lost = ctx, seconds, lost

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __iter__(self):
        ctx, samples, began = self.ctx, self.ctx.options["samples"], time.perf_counter() + 0.2
        for number in range((samples - self.lost) // (ctx.batch_size * ctx.world_size)):
            time.sleep(max(began + number * self.seconds - time.perf_counter(), 0))
            first = (number * ctx.world_size + ctx.rank) * ctx.batch_size
            yield (np.arange(first, first + ctx.batch_size) * 1_000_003 + self.epoch) % samples


def fast(ctx):
    return Paced(ctx, 0.01)


def slow(ctx):
    return Paced(ctx, 0.05)


def loses_the_end(ctx):
    return Paced(ctx, 0, lost=1000)


def whole(ctx):
    return Paced(ctx, 0.006)


class Files:
    def __init__(self, read):
        self.read, self.paths = read, sorted(Path("mine").iterdir())

    def __len__(self):
        return len(self.paths)

    def __getitem__(self, index):
        self.read(self.paths[index])
        return index


def opens(ctx):
    return DataLoader(Files(Path.read_bytes), 8, shuffle=True, num_workers=1, persistent_workers=True)


def opens_in_c(ctx):
    return DataLoader(Files(lambda path: pa.OSFile(str(path)).read()), 8, shuffle=True)


def maps(ctx):
    mapped = {path: np.memmap(path, mode="r") for path in Path("mine").iterdir()}
    return DataLoader(Files(lambda path: mapped[path].sum()), 8, shuffle=True, num_workers=1, persistent_workers=True)


def outgrows_memory(ctx):
    """Slowly enough for a window to end first, on a machine that seems to have `room` bytes."""
    page_cache.room = lambda: ctx.options["room"]
    if ctx.prepared:
        return [ctx.path("parquet") and np.arange(211)]
    return DataLoader(Files(lambda path: (path.read_bytes(), time.sleep(0.15))), 1)


def reads_nothing(ctx):
    return DataLoader(range(64), 8, shuffle=True)


def transform(sample):
    time.sleep(0.004)
    pixels = np.asarray(Image.open(io.BytesIO(sample["image"])).resize((8, 8)), np.float32)
    return {"id": sample["id"], "image": pixels}


class Pictures:
    def __init__(self, folder):
        self.paths = sorted(Path(folder).rglob("*.png"))

    def __len__(self):
        return len(self.paths)

    def __getitem__(self, index):
        return transform({"id": index, "image": self.paths[index].read_bytes()})


def pictures(ctx):
    """As people begin: with no workers."""
    return DataLoader(Pictures(ctx.options["folder"]), ctx.batch_size, shuffle=True)


class Model(torch.nn.Module):
    """Its pace is the interpreter's."""

    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.ones(2))

    def forward(self, batch):
        end = time.thread_time() + 0.01
        while time.thread_time() < end:
            pass
        return self.weight.sum()


def with_a_busy_thread(ctx):
    def spin():
        while True:
            pass

    threading.Thread(target=spin, daemon=True).start()
    return list(np.arange(64).reshape(-1, 2))


def with_no_thread(ctx):
    return list(np.arange(64).reshape(-1, 2))
