"""How many of a batch's positions hold real tokens, whoever made the batch."""

import random
import time
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

_NAMES = ("tokens", "token_ids", "input_tokens", "src_tokens")
_MASKS = ("attention_mask", "mask", "attn_mask")
_SHARE, _ADVANCE_SECONDS = 0.002, 0.01  # of the time, past which only some batches are counted
_LEAST_WIDTH, _LEAST_LONE_RUN = 8, 8


def _array(value: Any) -> np.ndarray | None:
    """To read a tensor on a device is to wait for it."""
    if isinstance(value, torch.Tensor):
        return value.numpy() if value.is_cpu and not value.is_floating_point() and not value.is_nested else None
    return value if isinstance(value, np.ndarray) and value.dtype.kind in "iub" else None


def _is_a_mask(array: np.ndarray) -> bool:
    return array.dtype.kind == "b" or (array.min(initial=0) >= 0 and array.max(initial=0) <= 1)


def _unnamed(parts: Any) -> tuple[Any, Any]:
    """Rows of whole numbers, in a batch that has no larger array, are taken for tokens."""
    shaped = [part for part in parts if len(getattr(part, "shape", ())) > 1]
    arrays = [array for array in map(_array, shaped) if array is not None and array.ndim == 2]
    tokens = next((each for each in arrays if each.itemsize > 1 and not _is_a_mask(each)), None)
    if tokens is None or tokens.shape[1] < _LEAST_WIDTH or any(np.prod(each.shape) > tokens.size for each in shaped):
        return None, None
    return tokens, next((each for each in arrays if each.shape == tokens.shape and _is_a_mask(each)), None)


def _tokens_and_masks(batch: Any) -> list[tuple[Any, Any]]:
    """Several where a batch has, say, chosen_input_ids and rejected_input_ids."""
    if isinstance(batch, Mapping):
        names = [name for name in batch if isinstance(name, str) and name.endswith("input_ids")]
        if found := [
            (batch[name], batch.get(name.replace("input_ids", "attention_mask"), batch.get("mask"))) for name in names
        ]:
            return found
        if name := next((name for name in _NAMES if name in batch), None):
            return [(batch[name], next((batch[name] for name in _MASKS if name in batch), None))]
        return [pair for each in batch.values() if isinstance(each, Mapping) for pair in _tokens_and_masks(each)]
    parts = batch[:8] if isinstance(batch, list | tuple) else [batch]
    if mappings := [part for part in parts if isinstance(part, Mapping)]:
        return _tokens_and_masks(mappings[0]) if len(mappings) < len(parts) else []
    return [_unnamed(parts)]


class TokenCount:
    """By batches, since a packed batch does not show its samples."""

    def __init__(self) -> None:
        self.batches = self.real = self.positions = 0
        self.next_batch: float = 0  # the number of the next one to count
        self._began, self._spent, self._chance = time.perf_counter(), 0.0, random.Random(0)
        self._pad: tuple[int, int, int] | None = None  # where no mask tells: the token, its axis, and -1 if it is last
        self._mask_marks_padding: bool | None = None

    def add(self, batch: Any, number: int) -> None:
        began = time.perf_counter()
        try:
            counts = list(filter(None, (self._count(*pair) for pair in _tokens_and_masks(batch))))
        except (TypeError, ValueError, RuntimeError, LookupError):  # a batch of some other kind
            counts = []
        if not counts:
            self.next_batch = number + 1 if self.batches else np.inf
            return
        self.batches += 1
        for real, positions in counts:
            self.real, self.positions = self.real + real, self.positions + positions
        self._spent += (now := time.perf_counter()) - began
        is_within = self._spent < _ADVANCE_SECONDS + _SHARE * (now - self._began)
        self.next_batch = number + (1 if is_within else self._chance.randint(8, 56))

    def _count(self, tokens: Any, mask: Any) -> tuple[int, int] | None:
        if isinstance(tokens, list) and tokens and not isinstance(tokens[0], int | str):  # not yet padded
            return (total := sum(map(len, tokens))), total
        if (tokens := _array(tokens)) is None or not tokens.size:
            return None
        if isinstance(mask, torch.Tensor) and mask.is_cpu and mask.is_floating_point():
            mask = mask.detach() == mask.max() if mask.min() < 0 else mask.detach().bool()
        if (mask := _array(mask)) is None or mask.shape != tokens.shape:
            return tokens.size - (self._padding(tokens) if tokens.ndim == 2 else 0), tokens.size
        marked = int(np.count_nonzero(mask))
        if self._mask_marks_padding is None and 1 < marked < tokens.size - 1:  # as torch's key_padding_mask does
            self._mask_marks_padding = bool(np.ptp(tokens[mask != 0]) == 0 != np.ptp(tokens[mask == 0]))
        return tokens.size - marked if self._mask_marks_padding or not marked else marked, tokens.size

    def _padding(self, tokens: np.ndarray) -> int:
        """With no mask, it is the one token that runs on to the edge of many rows, or of columns if time is first."""

        def runs(token: int, axis: int, side: int) -> np.ndarray:
            return ((tokens if axis else tokens.T)[:, ::side] != token).argmax(axis=1)

        found = []
        for axis, side in ((1, -1), (1, 1), (0, -1)) if not self._pad else ():
            inwards = (tokens if axis else tokens.T)[:, ::side]
            edge = inwards[:, 0][inwards[:, 0] == inwards[:, 1]] if inwards.shape[1] > 2 else inwards[:0, 0]
            if 4 * len(edge) >= len(inwards) and (edge == edge[0]).mean() > 0.9:
                lengths = runs(*(pad := (int(edge[0]), axis, side)))
                if np.count_nonzero(lengths > 1) > 1 or lengths.max() >= _LEAST_LONE_RUN:
                    found.append((lengths.sum(), pad))
        self._pad = max(found)[1] if found else self._pad
        return int(runs(*self._pad).sum()) if self._pad else 0

    def fields(self) -> dict[str, int] | None:
        return {"batches": self.batches, "real": self.real, "positions": self.positions} if self.batches else None
