"""Images. A batch is `id`, `label` and `image`: uint8, batch x 3 x 224 x 224, laid out channels-last."""

from typing import Any

import numpy as np
import torch
from torch.nn.functional import interpolate

from feedbench.actors.compat import torch as torch_compat
from feedbench.actors.contracts.manifest import Prepared
from feedbench.actors.modalities import decode
from feedbench.actors.modalities.crops import SIDE, Box, random_box
from feedbench.actors.modalities.pipeline import Columns, Pipeline, Sample, rows_of

_resize_into = torch_compat.resizer()


def resized_crop(data: bytes, box: Box | None = None) -> torch.Tensor:
    """3 x 224 x 224. Torch resizes uint8 with vector instructions only while the channels lie last in memory."""
    return interpolate(_crop(data, box), (SIDE, SIDE), mode="bilinear", antialias=True)[0]


def _decoded(image: Any) -> np.ndarray:
    """What a library has decoded by itself: a PIL image, or pixels with the channels first or last."""
    if hasattr(image, "convert"):
        return np.array(image.convert("RGB"))
    pixels = np.atleast_3d(np.asarray(image))
    pixels = pixels.transpose(1, 2, 0) if pixels.shape[0] <= 4 < pixels.shape[2] else pixels
    return pixels[..., :3] if pixels.shape[2] > 2 else pixels[..., [0, 0, 0]]


def _crop(data: Any, box: Box | None = None) -> torch.Tensor:
    pixels = None if isinstance(data, bytes | memoryview) else _decoded(data)
    top, left, high, wide = box or random_box(*(decode.size_of(data) if pixels is None else pixels.shape[:2]))
    pixels = decode.decode(data, rows=top + high) if pixels is None else pixels
    crop = np.require(pixels[None, top : top + high, left : left + wide], requirements=["C", "W"])
    return torch.from_numpy(crop.transpose(0, 3, 1, 2))


class ImagePipeline(Pipeline):
    takes_views = True

    def others(self, sample: Sample) -> dict[str, Any]:
        """The sample's fields but the image."""
        return {"id": int(sample["id"]), "label": int(sample["label"])}

    def transform(self, sample: Sample) -> dict[str, Any]:
        return {**self.others(sample), "image": resized_crop(sample["image"])}

    def collate(self, samples: list[Any]) -> Any:
        image = samples[0].get("image") if isinstance(samples[0], dict) else None
        if not isinstance(image, torch.Tensor) or image.ndim != 3:
            return super().collate(samples)
        batch = super().collate([{**sample, "image": sample["image"].permute(1, 2, 0)} for sample in samples])
        return {**batch, "image": batch["image"].permute(0, 3, 1, 2)}

    def arrays(self, columns: Columns) -> Columns:
        samples = rows_of(columns)
        others = [self.others(sample) for sample in samples]
        images = np.empty((len(samples), SIDE, SIDE, 3), np.uint8)
        for place, sample in zip(torch.from_numpy(images).permute(0, 3, 1, 2).split(1), samples, strict=True):
            _resize_into(_crop(sample["image"]), (SIDE, SIDE), False, out=place)
        return {**{name: np.asarray([row[name] for row in others]) for name in others[0]}, "image": images}

    def contiguous(self, samples: list[Sample]) -> Columns:
        return super().tensors(self.arrays({name: [sample[name] for sample in samples] for name in samples[0]}))

    def tensors(self, arrays: Columns) -> dict[str, Any]:
        batch = super().tensors(arrays)
        return {**batch, "image": batch["image"].permute(0, 3, 1, 2)}

    def example(self, size: int) -> Any:
        image = torch.randint(256, (SIDE, SIDE, 3), dtype=torch.uint8).permute(2, 0, 1)
        return self.collate([{**self.others({"id": 0, "label": 0, "text": "a few words"}), "image": image}] * size)


def pipeline(data: Prepared, seq_len: int) -> ImagePipeline:
    return ImagePipeline()
