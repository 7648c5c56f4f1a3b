"""The loaders of `feedbench doctor`, whose right results are known."""

import time
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch.utils.data import DataLoader

from feedbench.actors.contracts.context import LoaderContext

_REDUCED_NUMBERS = 1 << 20


def all_reduce(ctx: LoaderContext) -> Any:
    """Runs a kernel and an all-reduce on each rank's device, then has a worker hand over a batch."""
    numbers = torch.full((_REDUCED_NUMBERS,), ctx.rank + 1.0, device=ctx.device)
    dist.all_reduce(numbers)
    expected = ctx.world_size * (ctx.world_size + 1) / 2
    if not bool((numbers == expected).all()):
        raise ArithmeticError(f"the all-reduce gave {numbers.min():g} to {numbers.max():g}, and not {expected:g}")
    return DataLoader([ctx.rank], num_workers=1, pin_memory=ctx.device.type == "cuda")  # type: ignore[arg-type]


def paced(ctx: LoaderContext) -> Iterator[Any]:
    """Batch n is ready n periods after the first was asked for, whatever the loop does meanwhile, as with workers."""
    batch = {"input_ids": torch.randint(1000, (ctx.batch_size, ctx.options["seq_len"]))}
    if ctx.device.type == "cuda":
        batch = {name: values.pin_memory() for name, values in batch.items()}

    def batches() -> Iterator[Any]:
        began = time.perf_counter()
        for number in range(1, ctx.options["batches"] + 1):
            time.sleep(max(began + number * ctx.options["period_seconds"] - time.perf_counter(), 0))
            yield batch

    return batches()
