"""Resizing and encoding pictures anew, and measuring what that loses."""

import io
import math
import random
import time
from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np
import pyarrow as pa
import simplejpeg
from PIL import Image

from feedbench.actors.contracts.layout import RESIZED_JPEG_QUALITY, Layout, Loss
from feedbench.actors.modalities import decode
from feedbench.actors.modalities.crops import SIDE, random_box
from feedbench.actors.prepare.arrays import from_bytes

_BATCH_BYTES = 4 << 20
_MEASURED_PICTURES = 128  # over all shards, and at least one in each
_CROPS = 2  # of each of those
_MOST_DB = 99


@dataclass
class Changes:
    """Of one shard."""

    pictures: int = 0  # whose pixels are no longer the source's
    squared_errors: list[float] = field(default_factory=list)  # the mean of each that was measured
    measuring_seconds: float = 0


def loss_of(shards: list[Changes]) -> Loss | None:
    changed = [each for each in shards if each.pictures]
    if not changed:
        return None
    pictures = sum(each.pictures for each in changed)
    error = sum(each.pictures * float(np.mean(each.squared_errors)) for each in changed) / pictures
    return Loss(pictures=pictures, psnr_db=decibels(error))


def decibels(squared_error: float) -> float:
    return round(min(10 * math.log10(255**2 / squared_error), _MOST_DB) if squared_error else _MOST_DB, 1)


def squared_error(decibels: float) -> float:
    return 255**2 / 10 ** (decibels / 10)


class Recoder:
    def __init__(self, layout: Layout, shard: int = 0, shards: int = 1) -> None:
        self._layout, self._random = layout, random.Random(shard)
        self._to_measure = math.ceil(_MEASURED_PICTURES / shards)
        self.changes = Changes()

    def batches(self, batch: pa.RecordBatch) -> Iterator[pa.RecordBatch]:
        """In parts, since pixels can be a hundred times the size of their file."""
        column, start, held, size = batch.schema.get_field_index("image"), 0, list[bytes](), 0
        for stop, data in enumerate(batch["image"].to_pylist(), 1):
            held.append(self.picture(data))
            size += len(held[-1])
            if size >= _BATCH_BYTES or stop == len(batch):
                yield batch.slice(start, stop - start).set_column(column, "image", from_bytes(held, pa.binary()))
                start, held, size = stop, [], 0

    def picture(self, data: bytes) -> bytes:
        encoding, size = self._layout.encoding, decode.size_of(data)
        scale = min((self._layout.resize or math.inf) / min(size), 1)
        if scale == 1 and encoding == "source":
            return data
        pixels = source = decode.decode(data)
        if scale < 1:
            wanted = round(size[1] * scale), round(size[0] * scale)
            pixels = np.asarray(Image.fromarray(source).resize(wanted, Image.Resampling.BICUBIC, reducing_gap=2))
        if encoding == "source":
            encoding = "jpeg" if decode.is_jpeg(data) else "raw" if decode.raw_pixels(data) is not None else "png"
        kind, _, quality = encoding.partition(":")
        recoded = _encoded(pixels, kind, int(quality or RESIZED_JPEG_QUALITY))
        if scale < 1 or kind != "raw":
            self.changes.pictures += 1
            if len(self.changes.squared_errors) < self._to_measure:
                began = time.perf_counter()
                self.changes.squared_errors.append(self._squared_error(source, decode.decode(recoded)))
                self.changes.measuring_seconds += time.perf_counter() - began
        return recoded

    def _squared_error(self, source: np.ndarray, stored: np.ndarray) -> float:
        """Between the same random crops of both, each resized as the model gets it."""
        height, width = source.shape[:2]
        pictures, errors = (Image.fromarray(source), Image.fromarray(stored)), []
        for _ in range(_CROPS):
            top, left, high, wide = random_box(height, width, self._random)
            corners = np.array([left, top, left + wide, top + high]) / (2 * [width, height])
            first, second = (
                np.asarray(each.resize((SIDE, SIDE), Image.Resampling.BILINEAR, tuple(corners * (2 * each.size))), int)
                for each in pictures
            )
            errors.append(np.mean((first - second) ** 2))
        return float(np.mean(errors))


def _encoded(pixels: np.ndarray, kind: str, quality: int) -> bytes:
    if kind == "raw":
        return decode.as_raw(pixels)
    if kind == "jpeg" and max(pixels.shape) <= decode.MOST_JPEG_SIDE:
        return simplejpeg.encode_jpeg(np.ascontiguousarray(pixels), quality, colorsubsampling="420", fastdct=False)
    Image.fromarray(pixels).save(file := io.BytesIO(), "PNG", compress_level=1)
    return file.getvalue()


def recoded_bytes(layout: Layout, some: list[bytes], pictures: int, source_bytes: int) -> int:
    """About how large all the pictures become. Only a JPEG of the same size follows the size of its source."""
    if not some:
        return source_bytes
    recoder = Recoder(layout, shards=_MEASURED_PICTURES)
    size = sum(len(recoder.picture(data)) for data in some)
    follows = layout.encoding != "raw" and not layout.resize
    return size * source_bytes // sum(map(len, some)) if follows else size * pictures // len(some)
