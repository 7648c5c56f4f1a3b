"""How many of a batch's positions hold real tokens, whoever made the batch."""

import random
import time
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

_NAMES = ("input_ids", "tokens", "token_ids", "input_tokens", "src_tokens")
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


def _tokens_and_mask(batch: Any) -> tuple[Any, Any]:
    if isinstance(batch, Mapping):
        if (name := next((name for name in _NAMES if name in batch), None)) is None:
            inner = (_tokens_and_mask(each) for each in batch.values() if isinstance(each, Mapping))
            return next((found for found in inner if found[0] is not None), (None, None))
        return batch[name], next((batch[name] for name in _MASKS if name in batch), None)
    parts = batch[:8] if isinstance(batch, list | tuple) else [batch]
    if mappings := [part for part in parts if isinstance(part, Mapping)]:
        return _tokens_and_mask(mappings[0]) if len(mappings) < len(parts) else (None, None)
    return _unnamed(parts)


class TokenCount:
    def __init__(self) -> None:
        self.samples = self.real = self.positions = 0
        self.next_batch: float = 0  # the number of the next one to count
        self._began, self._spent, self._chance = time.perf_counter(), 0.0, random.Random(0)
        self._pad: tuple[int, int] | None = None  # where no mask tells: the token, and -1 for right or 1 for left

    def add(self, batch: Any, size: int, number: int) -> None:
        began = time.perf_counter()
        try:
            counts = self._count(*_tokens_and_mask(batch))
        except (TypeError, ValueError, RuntimeError, LookupError):  # a batch of some other kind
            counts = None
        if not counts:
            self.next_batch = number + 1 if self.samples else np.inf
            return
        self.samples, self.real, self.positions = self.samples + size, self.real + counts[0], self.positions + counts[1]
        self._spent += (now := time.perf_counter()) - began
        is_within = self._spent < _ADVANCE_SECONDS + _SHARE * (now - self._began)
        self.next_batch = number + (1 if is_within else self._chance.randint(8, 56))

    def _count(self, tokens: Any, mask: Any) -> tuple[int, int] | None:
        if isinstance(tokens, list) and tokens and not isinstance(tokens[0], int | str):  # not yet padded
            return (total := sum(map(len, tokens))), total
        if (tokens := _array(tokens)) is None or not tokens.size:
            return None
        if isinstance(mask, torch.Tensor) and mask.is_cpu and mask.is_floating_point():
            mask = mask.detach().bool()
        if (mask := _array(mask)) is not None and mask.shape == tokens.shape:
            return int(np.count_nonzero(mask)), tokens.size
        return tokens.size - (self._padding(tokens) if tokens.ndim == 2 else 0), tokens.size

    def _padding(self, rows: np.ndarray) -> int:
        """With no mask, it is the one token that runs on to the edge of many rows."""
        for side in (-1, 1) if not self._pad and rows.shape[1] > 2 else ():
            inwards = rows[:, ::side]
            edge = inwards[:, 0][inwards[:, 0] == inwards[:, 1]]
            if 4 * len(edge) >= len(rows) and (edge == edge[0]).mean() > 0.9:
                runs = (inwards != edge[0]).argmax(axis=1)
                if np.count_nonzero(runs > 1) > 1 or runs.max() >= _LEAST_LONE_RUN:
                    self._pad = int(edge[0]), side
                    break
        return int((rows[:, :: self._pad[1]] != self._pad[0]).argmax(axis=1).sum()) if self._pad else 0

    def fields(self) -> dict[str, int] | None:
        return {"samples": self.samples, "real": self.real, "positions": self.positions} if self.samples else None
