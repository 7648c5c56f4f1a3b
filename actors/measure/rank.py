"""What one rank does in one stage of a trial, in a process of its own."""

import multiprocessing
import os
import random
import re
import sys
import tempfile
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import cloudpickle
import numpy as np
import torch

from feedbench.actors import modalities
from feedbench.actors.contracts import storage
from feedbench.actors.contracts.context import LoaderContext, declaration_of
from feedbench.actors.contracts.manifest import Prepared
from feedbench.actors.contracts.record import RankEpoch, RankRecord
from feedbench.actors.contracts.trial import TrialSpec
from feedbench.actors.loaders.common import unchanged
from feedbench.actors.measure.loop import Loop, set_epoch
from feedbench.actors.measure.steps import make_step
from feedbench.actors.metrics import page_cache
from feedbench.actors.metrics.downloads import Downloads
from feedbench.actors.metrics.host import TrialProcesses
from feedbench.actors.modalities.pipeline import IdsOnly, Pipeline, UserPipeline, columns_of, rows_of
from feedbench.actors.probe.shard_count import count_shards
from feedbench.actors.runtime import process_group
from feedbench.actors.runtime.messages import (
    EPOCH,
    PHASE,
    SET_UP_BYTES,
    USES_RAY,
    Measured,
    Phase,
    ResumeSegment,
    Start,
)

_PROFILE_SKIPS, _PROFILE_KEEPS = 2, 5
_ALONE_SECONDS = 3


def run_rank(start: Start, counters: Any) -> Any:
    rank = Rank(start, counters)
    stages = {"sample": rank.sample, "measure": rank.measure, "resume": rank.resume, "alone": rank.alone}
    result = stages[start.purpose]()
    rank.meet()  # none may leave while another still reads from it, as Ray Data's ranks do from the first
    return result


def pipeline_for(spec: TrialSpec) -> Pipeline:
    if spec.transform:
        return UserPipeline(spec.transform)
    if not spec.data:
        return Pipeline()
    if not spec.decode:
        return IdsOnly()
    return modalities.shared_pipeline(spec.data, spec.seq_len)


class Rank:
    def __init__(self, start: Start, counters: Any) -> None:
        self.start, self.spec, self.counters = start, start.spec, counters
        spec = self.spec
        with suppress(OSError):  # a node need not have the driver's folder
            os.chdir(spec.folder)
        sys.path[:] = dict.fromkeys([spec.folder, *spec.python_path, *sys.path])
        os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [spec.folder, os.environ.get("PYTHONPATH")]))
        multiprocessing.set_start_method("fork", force=True)
        self.processes = TrialProcesses() if start.node_ids and not start.placement.local_rank else None
        if start.cpus_reserved:
            threading.Thread(target=_notice_ray, args=(counters,), daemon=True).start()
        device = process_group.join_group(start)
        self.peers = process_group.Peers()
        for seed in (random.seed, np.random.seed, torch.manual_seed):
            seed((spec.seed + start.rank) % (1 << 32))

        counters[PHASE] = Phase.IMPORTING
        self.make = spec.loader.load()
        pipeline = pipeline_for(spec)
        self.ctx = LoaderContext(
            rank=start.rank,
            world_size=spec.cell.ranks,
            batch_size=spec.cell.batch_size,
            num_workers=spec.cell.num_workers,
            seed=spec.seed,
            shuffle=spec.shuffle,
            drop_last=spec.drop_last,
            device=device,
            options=dict(spec.options),
            transform=pipeline.transform if spec.data else spec.transform.load() if spec.transform else unchanged,
            collate=pipeline.collate,
            share=process_group.share,
            scratch=tempfile.gettempdir(),
            pipeline=pipeline,
            node_ids=start.node_ids,
            prepared=spec.data,
        )
        self.loop = Loop(spec.id_key, spec.samples, counters=counters)

    def meet(self) -> None:
        self.counters[PHASE] = Phase.WAITING
        self.peers.meet()

    def build(self) -> Any:
        self.meet()
        self.counters[PHASE] = Phase.BUILDING
        loader = self.make(self.ctx)
        if not hasattr(loader, "__iter__") and not hasattr(loader, "__getitem__"):
            raise TypeError(f"{self.spec.loader.label} returned {loader!r:.60}, not an iterable of batches")
        self.meet()
        return loader

    def set_cache(self, state: str | None) -> float | None:
        """Warm or empty the page cache for what the loader reads. Returns how much of that is then resident."""
        data = self.spec.data
        if not state or not data or self.start.placement.local_rank:
            return None
        self.counters[PHASE] = Phase.CACHING
        # A loader that copied the data to its scratch folder reads that copy.
        files = [str(path) for path in Path(self.ctx.scratch).rglob("*.arrow")]
        if not files and not storage.is_remote(data.folder):
            files = [f"{data.folder}/{n}" for n in data.manifest.files if n.partition("/")[0] in self.ctx.formats_read]
        (page_cache.warm if state == "warm" else page_cache.empty)(files, self._count_set_up)
        return page_cache.resident_fraction(files)

    def _count_set_up(self, size: int) -> None:
        self.counters[SET_UP_BYTES] += size

    def epoch(self, loader: Any, number: int | None, max_batches: int | None, after_step: Any = None) -> RankEpoch:
        self.meet()
        self.counters[EPOCH], self.counters[PHASE] = number or 0, Phase.LOOPING
        return self.loop.epoch(loader, number, max_batches, after_step)

    def sample(self) -> bytes | None:
        """One real batch, for another process to warm the model with."""
        loader = self.build()
        self.counters[PHASE] = Phase.LOOPING
        set_epoch(loader, 0)
        return next(map(cloudpickle.dumps, loader), None)

    def measure(self) -> Measured:
        spec, ctx = self.spec, self.ctx
        self.counters[PHASE] = Phase.SETTING_UP
        self.loop.step = make_step(spec, ctx, self.peers, self.start.given and cloudpickle.loads(self.start.given))
        self.meet()
        downloads = Downloads(ctx.scratch) if spec.count_downloads else None
        began = time.perf_counter()
        loader = self.build()
        build_seconds = time.perf_counter() - began
        resident = self.set_cache(spec.cache)
        epochs, traces = [], dict[int, bytes]()
        for number in range(spec.epochs):
            if number and isinstance(loader, Iterator):  # a generator is spent after one pass
                loader = self.build()
            with self._profiled(number, traces) as after_step:
                if self.processes:
                    self.processes.start()
                epoch = self.epoch(loader, number, spec.max_batches, after_step)
                self.meet()
                usage = self.processes and self.processes.stop(downloads.since_last_asked() if downloads else None)
                epochs.append(epoch.model_copy(update={"usage": usage}))
            self.loop.iterator = iter(())
        transform_seconds = None
        if spec.cache and not spec.repeat and not ctx.rank:
            with suppress(Exception):  # a user's transform may be made for their loader's samples, not for ours
                transform_seconds = _time_transform(spec.data, ctx.pipeline)
        record = RankRecord(
            rank=ctx.rank,
            node=self.start.placement.node,
            gpu_uuid=f"GPU-{torch.cuda.get_device_properties(ctx.device).uuid}" if spec.use_gpu else None,
            build_seconds=build_seconds,
            declaration=declaration_of(loader),
            shards=count_shards(self.loop.watch.dataset, ctx.world_size),
            resident_fraction=resident,
            step_alone_seconds=self.loop.step.alone_seconds,
            transform_alone_seconds=transform_seconds,
            epochs=epochs,
        )
        return Measured(record, traces)

    @contextmanager
    def _profiled(self, epoch: int, traces: dict[int, bytes]) -> Iterator[Any]:
        """Yields what to call after each step."""
        if not self.spec.profile or self.ctx.rank:
            yield _deadline(self.spec.max_seconds) if self.spec.max_seconds else None
            return

        def keep(profile: Any) -> None:
            profile.export_chrome_trace(path := f"{self.ctx.scratch}/trace.json")
            traces[epoch] = Path(path).read_bytes()

        schedule = torch.profiler.schedule(wait=1, warmup=_PROFILE_SKIPS - 1, active=_PROFILE_KEEPS, repeat=1)
        with torch.profiler.profile(schedule=schedule, on_trace_ready=keep) as profile:
            yield profile.step

    def resume(self) -> ResumeSegment:
        """Restore a state if there is one, take some batches or all, and save the state."""
        state, batches = self.start.given
        loader = self.build()
        if not all(callable(getattr(loader, name, None)) for name in ("state_dict", "load_state_dict")):
            return ResumeSegment(not_offered="the loader has no state_dict() and load_state_dict()")
        try:
            if state:  # it holds the epoch, and to some loaders set_epoch() would mean starting over
                loader.load_state_dict(cloudpickle.loads(state))
        except Exception as error:
            return ResumeSegment(not_offered=f"load_state_dict() raised {describe(error, self.start)}")
        ids = self.epoch(loader, None if state else 0, batches).ids
        try:
            return ResumeSegment(ids, cloudpickle.dumps(loader.state_dict()) if batches else None)
        except Exception as error:
            return ResumeSegment(not_offered=f"state_dict() raised {describe(error, self.start)}")

    def alone(self) -> RankEpoch:
        """The loader with no step, for a few seconds."""
        loader = self.build()
        self.set_cache(self.start.given)
        epoch = self.epoch(loader, 0, self.spec.max_batches, _deadline(_ALONE_SECONDS))
        return epoch.model_copy(update={"ids": None})


def _notice_ray(counters: Any) -> None:
    """A loader that joins the cluster needs the node's CPUs for its tasks, and the trial then lends them."""
    while not getattr(sys.modules.get("ray"), "is_initialized", bool)():
        time.sleep(0.25)
    counters[USES_RAY] = 1


def _deadline(seconds: float) -> Callable[[], bool]:
    end = time.monotonic() + seconds
    return lambda: time.monotonic() > end


def _time_transform(data: Prepared | None, pipeline: Pipeline) -> float | None:
    """Seconds for one sample, from some that lie in memory. Timing it within the loop would slow the loop."""
    if data and data.manifest.kind.is_packed and not isinstance(pipeline, UserPipeline):
        return 0  # they are stored as the model takes them
    if not data or "parquet" not in data.manifest.formats:
        return None
    import pyarrow.parquet as pq

    with storage.open_stream(data.shards("parquet")[0]) as file:
        table = pq.ParquetFile(file, pre_buffer=False).read_row_group(0, use_threads=False)
    first, *samples = rows_of(columns_of(table.slice(0, 65)))
    pipeline.transform(first)
    expired, began, done = _deadline(0.1), time.perf_counter(), 0
    while done < len(samples) and not expired():
        pipeline.transform(samples[done])
        done += 1
    return (time.perf_counter() - began) / done if done else None


def describe(error: BaseException, start: Start) -> str:
    """An error in one line, with the place in the user's code where that has one."""
    message = start.spec.redact(str(error))
    # An error from a DataLoader's or Ray's worker has that worker's traceback in its text, and the cause below it.
    relayed = re.findall(r'^  File "[^\n]*\n(?: [^\n]*\n)*(\S[^\n]*)', message, re.MULTILINE)
    first_line = message.strip().partition("\n")[0]
    text = relayed[-1] if relayed else f"{type(error).__name__}: {first_line}".removesuffix(": ")
    if isinstance(error, MemoryError | torch.OutOfMemoryError) or "can't allocate memory" in text:
        return f"out of memory at batch size {start.spec.cell.batch_size}: {text[:300]}"
    theirs = {part.source for part in (start.spec.loader, start.spec.model, start.spec.transform) if part}
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if frame.filename in theirs]
    place = f" ({os.path.basename(frames[-1].filename)}, line {frames[-1].lineno})" if frames else ""
    return text[:1000] + place
