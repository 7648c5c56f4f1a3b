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
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn

import cloudpickle
import numpy as np
import torch

from feedbench.actors import modalities
from feedbench.actors.contracts import storage
from feedbench.actors.contracts.context import LoaderContext
from feedbench.actors.contracts.declaration import declaration_of
from feedbench.actors.contracts.imitation import Imitation
from feedbench.actors.contracts.in_place import InPlace
from feedbench.actors.contracts.manifest import Prepared
from feedbench.actors.contracts.observed import Stopped
from feedbench.actors.contracts.record import WARM_UP_SHARE, RankEpoch, RankRecord, Work
from feedbench.actors.contracts.trial import TrialSpec
from feedbench.actors.loaders.common import unchanged
from feedbench.actors.measure.afterwards import BATCHES_TO_TELL_ORDERS, afterwards, file_offsets
from feedbench.actors.measure.cache import TrialCache
from feedbench.actors.measure.loop import Loop, set_epoch
from feedbench.actors.measure.saving import Saver
from feedbench.actors.measure.steps import make_step
from feedbench.actors.measure.window import Window, deadline, while_it_can_finish
from feedbench.actors.metrics import page_cache
from feedbench.actors.metrics.downloads import Downloads
from feedbench.actors.metrics.host import TrialProcesses
from feedbench.actors.metrics.memory import heap_bytes
from feedbench.actors.modalities.as_stored import AsStored
from feedbench.actors.modalities.batching import with_batching
from feedbench.actors.modalities.pipeline import IdsOnly, Pipeline, UserPipeline, columns_of, rows_of
from feedbench.actors.probe import generators
from feedbench.actors.probe.callers import package_of
from feedbench.actors.probe.probe import Probe
from feedbench.actors.probe.shard_count import count_shards
from feedbench.actors.probe.stages import ForkedStages
from feedbench.actors.probe.transform_use import notice_use
from feedbench.actors.runtime import process_group
from feedbench.actors.runtime.counters import ASKED_FOR_DATA, ASKED_FOR_TRANSFORM, EPOCH, PHASE, SAMPLES, USES_RAY
from feedbench.actors.runtime.messages import Asked, Measured, Phase, Saved, Start
from feedbench.actors.script import changing
from feedbench.actors.script.taking import NoLoader, Taken, take_loader

if TYPE_CHECKING:
    from feedbench.actors.imitation.store import ImitatedStore

_PROFILE_SKIPS, _PROFILE_KEEPS = 2, 5
_ALONE_SECONDS = 3
_MOST_SMALL_EPOCHS = 100
_ASKING = {"data": ASKED_FOR_DATA, "transform": ASKED_FOR_TRANSFORM, "pipeline": ASKED_FOR_TRANSFORM}


def run_rank(start: Start, counters: Any, answer: Callable[[Callable[[], Any]], NoReturn]) -> Any:
    """A script's trial cannot return, so it gives its work to `answer`."""
    rank = Rank(start, counters)

    def work() -> Any:
        result = getattr(rank, start.purpose)()
        if start.purpose != "ask":  # in which a rank may have failed
            rank.meet()  # none may leave while another still reads from it, as Ray Data's ranks do from the first
        return result

    def work_on(taken: Taken | NoLoader) -> Any:
        if isinstance(taken, NoLoader):
            raise taken
        rank.taken, rank.make = taken, partial(changing.with_settings, taken)
        return work()

    if start.spec.script:
        counters[PHASE] = Phase.BUILDING
        take_loader(start.spec.script, start.spec.use_gpu, lambda taken: answer(partial(work_on, taken)))
    return work()


def pipeline_for(spec: TrialSpec) -> Pipeline:
    pipeline: Pipeline
    if spec.transform:
        pipeline = UserPipeline(spec.transform)
    elif not spec.data:
        return Pipeline()
    elif spec.decode:
        pipeline = modalities.shared_pipeline(spec.data, spec.seq_len)
    else:
        pipeline = IdsOnly("label" in spec.data.manifest.kind.fields)
    if not isinstance(pipeline, IdsOnly):
        pipeline = with_batching(pipeline, spec.padding, spec.collate)
    return AsStored(pipeline, spec.data, spec.cell.is_built_in) if isinstance(spec.data, InPlace) else pipeline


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
        device, self.peers = process_group.join_group(start)
        self.seed = (spec.seed + start.rank) % (1 << 32)
        for seed in (random.seed, np.random.seed, torch.manual_seed):  # the last, for the GPUs too
            seed(self.seed)
        if start.purpose == "threaded":
            _start_thread_pool()
        self.as_seeded, self.heap_before = generators.states(generators.generators()), heap_bytes(os.getpid())

        counters[PHASE] = Phase.IMPORTING
        asked = {"measure": spec.cache, "alone": start.given}.get(start.purpose)
        self.cache = TrialCache(asked, start, tempfile.gettempdir(), self.peers, counters)
        self.taken: Taken | None = None
        self.make: Callable[[LoaderContext], Any] = unchanged if spec.script else spec.loader.load()
        pipeline, data = pipeline_for(spec), spec.data
        self.downloads: Downloads | ImitatedStore | None = None
        if data and spec.cell.storage:
            data = self._imitate_storage(data, spec.cell.storage)
        self.used_transform = notice_use(type(pipeline)) if asked and not spec.cell.is_built_in else lambda: True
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
            collate=spec.collate.load() if spec.collate and not spec.data else pipeline.collate,
            share=process_group.share,
            scratch=tempfile.gettempdir(),
            pipeline=pipeline,
            node_ids=start.node_ids,
            prepared=data,
        )
        probe = Probe(spec.id_key, spec.depth, spec.cell.ranks, counters)
        self.loop = Loop(probe, spec.samples if spec.samples_are_known else None, counters=counters)
        self.epochs, self.traces = list[RankEpoch](), dict[int, bytes]()

    def _imitate_storage(self, data: Prepared, setting: str) -> Prepared:
        """The server reads from memory where it can, so that this node's disk is no part of the imitation."""
        from feedbench.actors.imitation.store import ImitatedStore, as_imitated

        is_first_here = not self.start.placement.local_rank
        self.downloads = ImitatedStore(data, Imitation.of(setting), is_first_here, process_group.share)
        if self.processes:
            self.processes.store_cpu_seconds = self.downloads.cpu_seconds
        if is_first_here and self.spec.cache:
            self.counters[PHASE] = Phase.CACHING
            files = data.files_of(self.spec.formats)
            if page_cache.total_bytes(files) < page_cache.room():
                page_cache.warm(files, self.cache.count)
        return as_imitated(data)

    def meet(self) -> None:
        self.counters[PHASE] = Phase.WAITING
        self.peers.meet()

    def build(self) -> Any:
        self.meet()
        self.counters[PHASE] = Phase.BUILDING
        with self.loop.probe.watch.watching():  # some start their workers at once
            loader = self.make(self.ctx)
        if not hasattr(loader, "__iter__") and not hasattr(loader, "__getitem__"):
            raise TypeError(f"{self.spec.loader.label} returned {loader!r:.60}, not an iterable of batches")
        self.meet()
        return loader

    def epoch(self, loader: Any, number: int | None, max_batches: int | None, *stopping: Any) -> RankEpoch:
        self.meet()
        self.counters[EPOCH], self.counters[PHASE] = number or 0, Phase.LOOPING
        return self.loop.epoch(loader, number, max_batches, *stopping)

    def sample(self) -> bytes | None:
        """One real batch, for another process to warm the model with."""
        loader = self.build()
        self.counters[PHASE] = Phase.LOOPING
        set_epoch(loader, 0)
        return next(map(cloudpickle.dumps, loader), None)

    def measure(self) -> Measured:
        spec, ctx = self.spec, self.ctx
        self.counters[PHASE] = Phase.SETTING_UP
        imported_bytes = heap_bytes(os.getpid()) - self.heap_before
        self.loop.step = make_step(spec, ctx, self.peers, self.start.given and cloudpickle.loads(self.start.given))
        watch = self.loop.probe.watch
        if spec.depth == "timed" and not spec.cell.is_built_in:
            watch.stages = ForkedStages(Path(ctx.scratch, f"stages-{ctx.rank}"))
        self.meet()
        if spec.count_downloads:
            self.downloads = Downloads(ctx.scratch)
        heap, began = heap_bytes(os.getpid()), time.perf_counter()
        loader = self.build()
        build_seconds = time.perf_counter() - began
        built_bytes = imported_bytes + heap_bytes(os.getpid()) - heap
        looks_further = spec.depth == "thorough" and not spec.cell.is_built_in
        offsets, used = (file_offsets(), self._generators_used()) if looks_further else ({}, [])
        has_downloaded = _holds_a_download(ctx)
        self.cache.prepare(ctx)
        settled = None
        if spec.probe == "audit":
            self._quick_audit(loader, time.monotonic() + (spec.max_seconds or 0) - build_seconds)
        elif spec.window_seconds:  # a user's loader may have begun to fill a queue while it was built
            head_start = 0 if spec.cell.is_built_in else time.perf_counter() - began
            settled = self._window(loader, spec.window_seconds, head_start)
        for _ in range(spec.epochs or 0):
            self._add_epoch(loader, spec.max_batches, deadline(spec.max_seconds) if spec.max_seconds else None)
        self.cache.finish(self.counters[SAMPLES], was_cut=self.epochs[0].stopped != "drained")
        dtype, shape = self.loop.layout or (None, [])
        work = Work(used_transform=self.used_transform(), formats=sorted(ctx.formats_read), dtype=dtype, shape=shape)
        transform_seconds = None
        if spec.cache and (settled is False or not spec.repeat) and not ctx.rank:
            with suppress(Exception):  # a user's transform may be made for their loader's samples, not for ours
                transform_seconds = _time_transform(spec.data, ctx.pipeline)
        further = {}
        if looks_further:
            further = afterwards(loader, self.loop, self.epochs, offsets, seeded=not spec.script, used_in_building=used)
        record = RankRecord(
            rank=ctx.rank,
            node=self.start.placement.node,
            gpu_uuid=f"GPU-{torch.cuda.get_device_properties(ctx.device).uuid}" if spec.use_gpu else None,
            build_seconds=build_seconds,
            download_seconds=build_seconds if has_downloaded else 0,
            declaration=declaration_of(loader),
            work=work,
            settled=settled,
            shards=count_shards(watch.dataset, ctx.rank, ctx.world_size),
            setup=self.loop.probe.setup,
            stages=watch.stages.stages() if watch.stages else [],
            id_key=spec.id_key,
            built_bytes=built_bytes,
            cache=self.cache.state,
            resident_fraction=self.cache.resident_fraction,
            step_alone_seconds=self.loop.step.alone_seconds,
            transform_alone_seconds=transform_seconds,
            epochs=self.epochs,
            **further,
        )
        return Measured(record, self.traces)

    def _generators_used(self) -> list[str]:
        used = [name for name, now in generators.states(generators.generators()).items() if now != self.as_seeded[name]]
        return [name for name in used if name != "torch" or torch.initial_seed() == self.seed]

    def _add_epoch(
        self, loader: Any, max_batches: int | None = None, stop: Any = None, stopped_by: Stopped = "deadline"
    ) -> bool:
        """Returns whether every rank came to its end."""
        number = len(self.epochs)
        if number and isinstance(loader, Iterator):  # a generator is spent after one pass
            loader = self.build()
        self.cache.before_epoch()
        with self._profiled(number, stop) as after_step:
            if self.processes:
                self.processes.start()
            epoch = self.epoch(loader, number, max_batches, after_step, stopped_by if stop else None)
            self.counters[PHASE] = Phase.WAITING
            was_cut = self.peers.meet(epoch.stopped != "drained")
            fetched = self.downloads.since_last_asked() if self.downloads else ()
            self.epochs.append(epoch.model_copy(update={"usage": self.processes and self.processes.stop(*fetched)}))
        self.loop.iterator = iter(())
        return not was_cut

    def _window(self, loader: Any, seconds: float, head_start: float) -> bool | None:
        """A part of a large epoch, or many small ones after the first. Returns whether the rate settled."""
        in_warm_up = self.processes.note_early if self.processes else bool
        window = Window(seconds, self.ctx.num_workers, head_start, self.counters, self.peers.arrive, in_warm_up)
        self.loop.at_end = self.peers.arrive
        if not self._add_epoch(loader, stop=window, stopped_by="window") or self.spec.whole_samples:
            self.epochs[0] = self.epochs[0].model_copy(update={"batches_before_window": window.batches_before})
            return window.settled
        is_over = deadline(0 if self.spec.is_remote else seconds * (1 - WARM_UP_SHARE))  # then only the first counts
        while self._add_epoch(loader) and len(self.epochs) < _MOST_SMALL_EPOCHS and not self.peers.meet(is_over()):
            pass
        return None

    def _quick_audit(self, loader: Any, end: float) -> None:
        """One whole epoch, and of the next only as much as shows that its order is new."""

        def whole_epoch() -> bool:
            share = self.spec.samples / self.ctx.world_size
            return self._add_epoch(loader, stop=while_it_can_finish(share, end, self.counters))

        if whole_epoch():
            self._add_epoch(loader, BATCHES_TO_TELL_ORDERS)
            first, second = (epoch.indices if epoch.ids is None else epoch.ids for epoch in self.epochs)
            if self.peers.meet(
                first is not None and second is not None and np.array_equal(first[: len(second)], second)
            ):
                whole_epoch()

    @contextmanager
    def _profiled(self, epoch: int, stop: Any) -> Iterator[Any]:
        """Yields what to call after each step."""
        if not self.spec.profile or self.ctx.rank or epoch >= (self.spec.epochs or 1):
            yield stop
            return

        def keep(profile: Any) -> None:
            profile.export_chrome_trace(path := f"{self.ctx.scratch}/trace.json")
            self.traces[epoch] = Path(path).read_bytes()

        def after_step() -> bool:
            profile.step()
            return bool(stop and stop())

        schedule = torch.profiler.schedule(wait=1, warmup=_PROFILE_SKIPS - 1, active=_PROFILE_KEEPS, repeat=1)
        with torch.profiler.profile(schedule=schedule, on_trace_ready=keep) as profile:
            yield after_step

    def unbroken(self) -> Saved:
        return self._saver().unbroken(self.start.given)

    def restore(self) -> Saved:
        return self._saver().restore(self.start.given)

    def _saver(self) -> Saver:
        return Saver(self.build(), self.epoch, lambda error: describe(error, self.start))

    def ask(self) -> Asked:
        """Whether the loader wants prepared data. There is none, so it fails if it does."""
        counters, failed = self.counters, False

        class Watched(LoaderContext):
            def __getattribute__(self, name: str) -> Any:
                if counter := _ASKING.get(name):
                    counters[counter] = 1
                return super().__getattribute__(name)

        self.ctx = Watched(**vars(self.ctx))
        try:
            first = self.epoch(self.build(), 0, 1)
        except Exception:
            if self.taken:
                raise
            failed = True
        script = changing.describe(self.taken, max(first.samples, 1)) if self.taken else None
        length = self.loop.probe.setup and self.loop.probe.setup["length"]
        return Asked(bool(counters[ASKED_FOR_DATA]), bool(counters[ASKED_FOR_TRANSFORM]), length or 0, failed, script)

    def threaded(self) -> None:
        """The first batches, in a process with no limit on its threads."""
        self.epoch(self.build(), 0, self.spec.cell.num_workers)

    def alone(self) -> RankEpoch:
        """The loader with no step, for a few seconds."""
        loader = self.build()
        self.cache.prepare(self.ctx)
        self.cache.before_epoch()
        epoch = self.epoch(loader, 0, self.spec.max_batches, deadline(_ALONE_SECONDS))
        return epoch.model_copy(update={"ids": None, "indices": None, "contents": {}})


def _start_thread_pool() -> None:
    """As a script's first large operation on the CPU does."""
    os.environ.pop("OMP_NUM_THREADS", None)
    torch.set_num_threads(4)
    torch.ones(1 << 20).sum()


def _notice_ray(counters: Any) -> None:
    """A loader that joins the cluster needs the node's CPUs for its tasks, and the trial then lends them."""
    while not getattr(sys.modules.get("ray"), "is_initialized", bool)():
        time.sleep(0.25)
    counters[USES_RAY] = 1


def _holds_a_download(ctx: LoaderContext) -> bool:
    """Whether the scratch folder holds a good part of a format that lies on an object store."""
    if not ctx.prepared or not storage.is_remote(ctx.prepared.folder) or not ctx.formats_read:
        return False
    copied = page_cache.total_bytes([str(path) for path in Path(ctx.scratch).rglob("*")])
    return 2 * ctx.world_size * copied > min(map(ctx.prepared.bytes_of, ctx.formats_read))


def _time_transform(data: Prepared | None, pipeline: Pipeline) -> float | None:
    """Seconds for one sample, from some that lie in memory. Timing it within the loop would slow the loop."""
    if data and data.manifest.kind.is_packed and not isinstance(pipeline, UserPipeline):
        return 0  # they are stored as the model takes them
    if not data or data.is_in_place or "parquet" not in data.manifest.formats:
        return None
    import pyarrow.parquet as pq

    with storage.open_stream(data.shards("parquet")[0]) as file:
        table = pq.ParquetFile(file, pre_buffer=False).read_row_group(0, use_threads=False)
    first, *samples = rows_of(columns_of(table.slice(0, 65)))
    pipeline.transform(first)
    expired, began, done = deadline(0.1), time.perf_counter(), 0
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
    if isinstance(error, NoLoader):
        return message
    if isinstance(error, MemoryError | torch.OutOfMemoryError) or "can't allocate memory" in text:
        return f"out of memory at batch size {start.spec.cell.batch_size}: {text[:300]}"
    theirs = {part.source for part in (start.spec.loader, start.spec.model, start.spec.transform) if part}
    frames = traceback.extract_tb(error.__traceback__)
    frames = [
        each for each in frames if each.filename in theirs or (start.spec.script and not package_of(each.filename))
    ]  # type: ignore[assignment]
    place = f" ({os.path.basename(frames[-1].filename)}, line {frames[-1].lineno})" if frames else ""
    return text[:1000] + place
