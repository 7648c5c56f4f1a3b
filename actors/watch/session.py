"""The watch of one process: its loaders, the passes over them, and the thread that saves what they note.

Whatever fails here ends the watch, and never the script.
"""

import atexit
import os
import threading
import time
import traceback
import weakref
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.util import Finalize
from typing import Any

import torch

from feedbench.actors.compat import cpython
from feedbench.actors.probe import callers
from feedbench.actors.probe.batches import size_of
from feedbench.actors.probe.threads import cpu_seconds_of
from feedbench.actors.watch import files
from feedbench.actors.watch.careful import batches_in
from feedbench.actors.watch.fetching import Fetch
from feedbench.actors.watch.loader import WatchedLoader
from feedbench.actors.watch.timeline import BEGUN, ENDED, GpuClock, gpu_in_use

MOST_LOADERS = 32
IS_AUDITED = "feedbench_audits"  # what a worker is told
_TICK_SECONDS, _SHARE_FOR_SAVING = 0.25, 0.003
BETWEEN_LOOKS_AT_THE_CPU = 16  # batches


def note_fault(error: Exception) -> None:
    """Its kind and place only: its text might hold a sample."""
    frame = traceback.extract_tb(error.__traceback__)[-1]
    with suppress(OSError):
        said = f"{type(error).__name__} at {callers.place_of(frame.filename, frame.lineno)}, torch {torch.__version__}"
        files.replace(files.in_scratch(files.FAULT), said.encode())


class Pass:
    """One iterator's way through its loader. It holds neither, since their end is what ends the workers."""

    def __init__(self, watched: WatchedLoader, loader: Any) -> None:
        self.watched, audited = watched, watched.begin(loader)
        self.audited: Callable[[], Any] = weakref.ref(audited) if audited else lambda: None
        self.watch: Any = audited and audited.probe.watch
        self.batches, self.is_abandoned = 0, False
        self.fetches: dict[Fetch, Fetch] = {}
        self.pinning_seconds = 0.0


class Session:
    def __init__(self) -> None:
        self.loaders: list[WatchedLoader] = []
        self.current: dict[int, Pass] = {}  # that each thread is inside
        self.is_over = False
        self._latest: dict[WatchedLoader, Pass] = {}
        self._lock, self._ending, self._pid = threading.RLock(), threading.Event(), os.getpid()
        self._gpu: GpuClock | None = None
        self._last_role: str | None = None
        self._saver: threading.Thread | None = None
        self._main = threading.main_thread().ident

    def failed(self, error: Exception) -> None:
        if not self.is_over:
            self.is_over = True
            note_fault(error)

    def begin(self, loader: Any) -> tuple[Pass, Any] | None:
        """Before iter(). Returns the pass, and the time."""
        role, place = callers.role(), callers.own_place()
        with self._lock:
            watched = next((each for each in self.loaders if each.is_for(loader, role, place)), None)
            if not watched:
                if len(self.loaders) == MOST_LOADERS:
                    return None
                self.loaders.append(watched := WatchedLoader(loader, role, place, len(self.loaders)))
            if earlier := self._latest.get(watched):
                earlier.watch = None
            self._latest[watched] = one = Pass(watched, loader)
            if audited := one.audited():
                audited.declared_batches = batches_in(loader)
        cpython.tell_children(IS_AUDITED, bool(audited))
        return one, self.ask(one)

    def has_begun(self, one: Pass, asked: Any, iterator: Any) -> None:
        with self._lock:
            self._time(one.watched, asked, self._now(), BEGUN)
            one.watched.has_begun(iterator)
        weakref.finalize(iterator, setattr, one, "is_abandoned", True).atexit = False
        if not self._saver:
            self._saver = threading.Thread(target=self._keep_saving, name="feedbench", daemon=True)
            self._saver.start()
            atexit.register(self.finish)
            Finalize(None, self.finish, exitpriority=0)  # a forked rank runs no exit functions

    _now = staticmethod(time.perf_counter)

    def ask(self, one: Pass) -> Any:
        """Before next(). Returns the time, on the GPU's clock once there is one."""
        if self._gpu is None and torch.cuda.is_initialized() and (device := gpu_in_use()) is not None:
            self._gpu = GpuClock(device)
        if threading.get_ident() != self._main:
            one.watched.facts["in_a_thread"] = True
        elif self._gpu:
            return self._gpu.mark()
        return self._now()

    def answer(self, one: Pass, asked: Any, batch: Any) -> None:
        """After next()."""
        watched = one.watched
        with self._lock:
            audited = one.audited()
            size = audited.add(batch) if audited else size_of(batch)
            watched.answered = self._now()
            self._time(watched, asked, watched.answered, size)
            watched.passes += not one.batches
            one.batches += 1

    def end(self, one: Pass, asked: Any) -> None:
        with self._lock:
            self._time(one.watched, asked, self._now(), ENDED)
            if audited := one.audited():
                audited.is_drained, one.watch = True, None
                one.watched.close_pass()

    def took(self, one: Pass, iterator: Any, cpu_seconds: float) -> None:
        """What one batch cost the rank to take over from a worker, and to pin."""
        pinned = cpu_seconds_of(getattr(iterator, "_pin_memory_thread", None))
        if one.batches > BETWEEN_LOOKS_AT_THE_CPU:
            cpu_seconds += max(pinned - one.pinning_seconds, 0) / BETWEEN_LOOKS_AT_THE_CPU
        one.pinning_seconds = pinned
        one.watched.taking_seconds += cpu_seconds
        one.watched.takings += 1

    def _time(self, watched: WatchedLoader, asked: Any, answered: float, size: int) -> None:
        """What lies between two batches is a step, unless a loader of the other role was asked meanwhile."""
        clock = None if type(asked) is float else self._gpu
        follows_a_step = self._last_role == watched.role and watched.clock is clock
        if clock is not watched.clock:
            watched.clock = clock
            uuid = clock and getattr(torch.cuda.get_device_properties(clock.device), "uuid", None)
            watched.facts |= {"on_gpu": bool(clock), "gpu_uuid": uuid and f"GPU-{uuid}"}
        self._last_role = watched.role
        if clock:
            clock.add(watched.timeline, asked, size, follows_a_step)
        else:
            watched.timeline.add(asked, answered, size, follows_a_step)

    def fetch_in_rank(self, one: Pass, fetch: Fetch) -> Fetch:
        if fetch not in one.fetches:
            one.fetches[fetch] = one.watched.wrap_fetch(fetch, self.failed)
        return one.fetches[fetch]

    def _keep_saving(self) -> None:
        due, saved = 0.0, dict[WatchedLoader, int]()
        while not self._ending.wait(_TICK_SECONDS):
            is_told_to_stop = os.path.exists(files.in_scratch(files.STOP))
            if is_told_to_stop or self.is_over:
                break
            if time.monotonic() >= due:
                began = time.thread_time()
                self._save([each for each in self.loaders if saved.get(each) != each.progress], saved)
                due = time.monotonic() + (time.thread_time() - began) / _SHARE_FOR_SAVING
        self.is_over = True
        self._save(self.loaders, {}, is_last=True)

    def _save(self, loaders: list[WatchedLoader], saved: dict[WatchedLoader, int], is_last: bool = False) -> None:
        try:
            with self._lock:
                for watched, one in self._latest.items():
                    if watched.audited and (one.is_abandoned or is_last or not watched.has_room()):
                        watched.close_pass()
                    if not watched.audited and one.watch:
                        one.watch, one.fetches = None, {}
                unsaved = []
                for watched in loaders:
                    saved[watched] = watched.progress
                    watched.facts |= {"last_batch": time.time() - (self._now() - watched.answered), "is_last": is_last}
                    unsaved += watched.unsaved()
                    if is_last:
                        watched.stop()
            for name, fields in unsaved:
                files.save(name, fields)
        except Exception as error:
            self.is_over = True
            note_fault(error)

    def finish(self) -> None:
        if self._pid == os.getpid() and self._saver and not self._ending.is_set():
            with suppress(Exception), self._lock:  # CUDA may have failed, and be why the script ends
                if self._gpu and not self.is_over:
                    self._gpu.finish()
            self._ending.set()
            self._saver.join(5)
