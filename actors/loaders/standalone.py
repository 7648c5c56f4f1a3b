"""A loader's context in a user's own program: alone, under torchrun, or in Ray Train."""

import atexit
import os
import shutil
import socket
import sys
import tempfile
import uuid
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from feedbench.actors.contracts.context import LoaderContext
from feedbench.actors.contracts.errors import UsageError
from feedbench.actors.contracts.in_place import InPlace
from feedbench.actors.contracts.manifest import Prepared, require_prepared
from feedbench.actors.modalities.as_stored import AsStored
from feedbench.actors.modalities.pipeline import Pipeline
from feedbench.actors.runtime.process_group import share


def loader_context(
    data: str | os.PathLike[str] | Prepared,
    pipeline: Pipeline,
    *,
    batch_size: int,
    num_workers: int = 0,
    options: dict[str, Any] | None = None,
    shuffle: bool = True,
    drop_last: bool = False,
    seed: int = 0,
    torch_threads: int | None = None,
) -> LoaderContext:
    """Call it on every rank, after your own `init_process_group`. Under a launcher that has none, it makes one."""
    if not isinstance(pipeline, Pipeline):
        raise UsageError("loader_context takes transforms.own(function) or transforms.shared(data) as its pipeline.")
    if isinstance(data, InPlace):
        pipeline = AsStored(pipeline, data, is_numbered=True)
    if torch_threads:
        torch.set_num_threads(torch_threads)
        if arrow := sys.modules.get("pyarrow"):  # each worker would have a pool as large as the machine
            arrow.set_cpu_count(torch_threads)
    has_gpu = torch.cuda.is_available()
    if int(os.environ.get("WORLD_SIZE", 1)) > 1 and not dist.is_initialized():
        if has_gpu:
            torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
        dist.init_process_group("cpu:gloo,cuda:nccl" if has_gpu else "gloo")
    rank, world_size = (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)
    return LoaderContext(
        rank=rank,
        world_size=world_size,
        batch_size=batch_size,
        num_workers=num_workers,
        seed=seed,
        shuffle=shuffle,
        drop_last=drop_last,
        device=torch.device("cuda", torch.cuda.current_device()) if has_gpu else torch.device("cpu"),
        options=options or {},
        transform=pipeline.transform,
        collate=pipeline.collate,
        share=share,
        scratch=_scratch(rank),
        pipeline=pipeline,
        prepared=require_prepared(data),
    )


def wait_for_ranks() -> None:
    if dist.is_initialized():
        dist.barrier()


def _scratch(rank: int) -> str:
    """One folder for a machine's ranks, which the last of them to exit removes."""
    folder = Path(tempfile.gettempdir(), f"feedbench-{share(lambda: uuid.uuid4().hex)}-{socket.gethostname()}")
    folder.mkdir(mode=0o700, exist_ok=True)
    (mine := folder / f"rank-{rank}").touch()
    owner = os.getpid()

    def leave() -> None:
        if os.getpid() == owner:
            mine.unlink(missing_ok=True)
            if not any(folder.glob("rank-*")):
                shutil.rmtree(folder, ignore_errors=True)

    atexit.register(leave)
    return str(folder)
