"""torchvision's usual recipes for images, with the same pixels and random draws in less time."""

import os
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image

from feedbench.actors.contracts.names import RECIPE_MOVES, RECIPE_RESIZES, RECIPE_STEPS
from feedbench.actors.modalities import decode

TOLERANCE_LEVELS = 2  # of 255


def read_bytes(path: str | os.PathLike[str]) -> bytes:
    """An ImageFolder's `loader`, which leaves the decoding to a Recipe."""
    return Path(path).read_bytes()


class Recipe:
    """Stands in for a Compose. It gives uint8, and `finish` does the converting and normalising, best on the device.

    It takes a file's bytes, of which it decodes no more than the crop needs, or a PIL image.
    """

    def __init__(self, compose: Any) -> None:
        steps = list(getattr(compose, "transforms", [compose]))
        for step in steps:
            if type(step).__name__ not in RECIPE_STEPS or not type(step).__module__.startswith("torchvision."):
                raise ValueError(
                    f"a Recipe has no stand-in for {type(step).__name__}. It knows {', '.join(RECIPE_STEPS)}"
                )
        self._moves = [step for step in steps if type(step).__name__ in RECIPE_RESIZES + RECIPE_MOVES]
        others = [step for step in steps if not any(step is move for move in self._moves)]
        for step in self._moves:
            manner = getattr(step, "interpolation", "bilinear")
            if getattr(manner, "value", manner) not in (
                "bilinear",
                "bicubic",
                Image.Resampling.BILINEAR,
                Image.Resampling.BICUBIC,
            ):
                raise ValueError(f"a Recipe resizes as bilinear or bicubic does, and not as {manner}")
            if getattr(step, "padding", None) or getattr(step, "pad_if_needed", False):
                _require_before_converting(step, steps, others)
        # What the other steps do to black and to white is all that they do.
        ends: Any = Image.fromarray(np.array([[[0] * 3, [255] * 3]], np.uint8))
        for step in others:
            ends = step(ends)
        if not isinstance(ends, torch.Tensor):
            raise ValueError("a Recipe stands in for a transform that ends in a tensor, as with ToTensor")
        black, white = ends.as_subclass(torch.Tensor).float().split(1, dim=-1)
        self._dtype, self._scale, self._offset = ends.dtype, (white - black) / 255, black
        self._on_devices: dict[torch.device, tuple[torch.Tensor, torch.Tensor]] = {}

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_on_devices": {}}

    def __call__(self, image: bytes | Image.Image) -> torch.Tensor:
        """Channels x height x width."""
        first, *moves = self._moves or [None]
        if type(first).__name__ == "RandomResizedCrop":
            pixels = _resized(first, _pixels(image, _box(first, _size_of(image))))
        else:
            pixels, moves = _pixels(image, (0, 0, *_size_of(image))), self._moves
        for step in moves:
            if type(step).__name__ == "RandomResizedCrop":
                top, left, high, wide = _box(step, pixels.shape[1:])
                pixels = pixels[:, top : top + high, left : left + wide]
            pixels = _resized(step, pixels) if type(step).__name__ in RECIPE_RESIZES else step(pixels.contiguous())
        return pixels.contiguous()

    def finish(self, images: torch.Tensor) -> torch.Tensor:
        """What the Compose would have given, for one image or a batch."""
        if self._dtype is torch.uint8:
            return images
        if images.device not in self._on_devices:
            self._on_devices[images.device] = self._scale.to(images.device), self._offset.to(images.device)
        scale, offset = self._on_devices[images.device]
        return images.to(torch.float32, copy=True).mul_(scale).add_(offset).to(self._dtype)


def _require_before_converting(step: Any, steps: list[Any], others: list[Any]) -> None:
    if others and steps.index(others[0]) < steps.index(step):
        raise ValueError("a Recipe pads only before the image is converted, since 0 means another colour after that")


def _size_of(image: bytes | Image.Image) -> tuple[int, int]:
    return decode.size_of(image) if isinstance(image, bytes) else (image.height, image.width)


def _box(crop: Any, size: Any) -> tuple[int, int, int, int]:
    return crop.get_params(torch.empty((0, *size)), crop.scale, crop.ratio)


def _pixels(image: bytes | Image.Image, box: tuple[int, int, int, int]) -> torch.Tensor:
    """With the channels last in memory, where torch resizes uint8 with vector instructions."""
    top, left, high, wide = box
    if isinstance(image, bytes):
        pixels = np.require(
            decode.decode(image, top + high)[top : top + high, left : left + wide], requirements=["C", "W"]
        )
    else:
        pixels = np.array(image.crop((left, top, left + wide, top + high)).convert("RGB"))
    return torch.from_numpy(pixels).permute(2, 0, 1)


def _resized(step: Any, pixels: torch.Tensor) -> torch.Tensor:
    from torchvision.transforms.v2.functional import resize  # which takes seconds, and only images need

    return resize(pixels, step.size, step.interpolation, getattr(step, "max_size", None), antialias=True)
