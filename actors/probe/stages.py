"""Where the time in making a batch goes, by looking at the stack some hundred times a second.

A thread looks, and not a signal's handler: a signal would cut short the waits of a library that does not expect it.
"""

import os
import pickle
import random
import sys
import threading
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from types import FrameType
from typing import Any

from feedbench.actors.probe.callers import package_of, place_of
from feedbench.actors.probe.threads import cpu_seconds_of, wake_on_time

_SHORTEST_PERIOD, _LONGEST_PERIOD = 0.005, 0.05
_LOOKS_BEFORE_SLOWING = 400
# Python lets another thread in after 5 ms, or at the next call that releases its lock, which would get all the blame.
_SWITCH_SECONDS = 5e-6
_BUSY_THREADS, _BETWEEN_WEIGHINGS = 0.1, 0.2  # of a core, and seconds
_MOST_LINES, _BETWEEN_SAVES = 2000, 0.3
_CONTAINERS = ("Compose", "Sequential", "RandomApply", "RandomChoice", "RandomOrder", "OneOf", "SomeOf")
_PASSING_ON = ("FilterFunction", "RestCurried", "python", "feedbench")  # classes and packages that only call others
_DECODING = ("load", "decode_image", "decode_jpeg", "decode_png", "imagehandler")
_DECODERS = ("PIL", "torchvision", "webdataset")
_UNNAMED = ("<listcomp>", "<dictcomp>", "<setcomp>", "<genexpr>")
_USUAL: list[float] = []  # the process's own interval

Place = tuple[str, str, str]  # a stage's name, its kind, and the user's line


def _place(frames: list[FrameType]) -> Place | None:
    """The innermost function of the user's or step of a library's. `frames` go inwards from the fetch."""
    place, ours = ("reading", "reading", ""), False
    for frame in frames:
        code = frame.f_code
        package, name = package_of(code.co_filename), code.co_name
        if package == "feedbench":
            ours = "/probe/" in code.co_filename or "/watch/" in code.co_filename
            place = ("collating", "collating", "") if name == "collating" else place
            if "/modalities/" in code.co_filename and name != "read_bytes" and place[1] != "collating":
                is_decoding = code.co_filename.endswith("decode.py") or name == "_pixels"
                step = "Recipe" if code.co_filename.endswith("recipe.py") else "the shared transform"
                place = ("decoding", "decoding", "") if is_decoding or place[1] == "decoding" else (step, "step", "")
        elif name in ("fetch", "default_collate", "default_convert") and package == "torch":
            place, ours = place if name == "fetch" else ("collating", "collating", ""), False
        elif not package:
            where, ours = place_of(code.co_filename, frame.f_lineno), False
            if name == "<lambda>":
                place = f"lambda at {where}", "own", where
            elif name not in _UNNAMED or place[1] != "own":  # a generator expression goes by what holds it
                qualified = getattr(code, "co_qualname", name).removesuffix(f".<locals>.{name}" * (name in _UNNAMED))
                place = qualified.rpartition("<locals>.")[2], "own", where
            else:
                place = place[0], "own", where
        elif name in _DECODING and package in _DECODERS and place[1] != "own":
            if package != "PIL" or code.co_filename.endswith(("ImageFile.py", "Plugin.py")):
                place = "decoding", "decoding", ""
        elif name in ("__call__", "forward") and place[1] not in ("step", "decoding") and package not in _PASSING_ON:
            step = type(frame.f_locals.get("self")).__name__
            if step not in (*_CONTAINERS, *_PASSING_ON, "NoneType"):
                place, ours = (step, "collating" if place[1] == "collating" else "step", ""), False
    return None if ours and frames[-1].f_code.co_name != "collating" else place


def _switch_as_usual() -> None:
    if _USUAL and sys.getswitchinterval() <= _SWITCH_SECONDS:
        sys.setswitchinterval(_USUAL[0])


class StageSampler:
    def __init__(self, slowly: bool = False, after_looking: Callable[[], object] = bool) -> None:
        self.slowly, self._after_looking = slowly, after_looking
        self._seconds: dict[Place, float] = defaultdict(float)
        self._fetching: int | None = None  # the thread
        self._thread: threading.Thread | None = None
        self._fetches, self._fetcher, self._has_busy_threads, self.is_over = 0, 0, False, False

    def wrap(self, fetch: Callable[[Any, Any], Any]) -> Callable[[Any, Any], Any]:
        def sampled(fetcher: Any, index: Any) -> Any:
            if self._fetching or self.is_over:
                return fetch(fetcher, index)
            if not self._thread:
                self._thread = threading.Thread(target=self._look, name="feedbench", daemon=True)
                self._thread.start()
            self._fetching = self._fetcher = threading.get_ident()
            self._fetches, self._fetch_began = self._fetches + 1, time.perf_counter()
            self._switch_quickly()
            try:
                return fetch(fetcher, index)
            finally:
                self._fetching = None
                _switch_as_usual()

        self._root = sampled.__code__
        return sampled

    def _switch_quickly(self) -> None:
        """Only while a batch is made."""
        if self._fetching and not self._has_busy_threads and (usual := sys.getswitchinterval()) > _SWITCH_SECONDS:
            _USUAL[:] = [usual + 1e-9]  # since it is rounded down
            sys.setswitchinterval(_SWITCH_SECONDS)
            if not self._fetching:  # it has ended meanwhile
                _switch_as_usual()

    def _look(self) -> None:
        with suppress(Exception):
            wake_on_time()
        chance, began, seen = random.Random(os.getpid()), time.perf_counter(), -1
        weighed, of_others = began, self._cpu_seconds_of_others()
        while not self.is_over:
            is_idle, seen, before = seen == self._fetches and not self._fetching, self._fetches, time.perf_counter()
            period = max((before - began) / _LOOKS_BEFORE_SLOWING, _SHORTEST_PERIOD)
            period = _LONGEST_PERIOD if self.slowly else min(period, _LONGEST_PERIOD)
            pause = period * chance.uniform(0.7, 1.3)  # or it might keep step with the work
            self._switch_quickly()
            time.sleep(pause)
            frame = sys._current_frames().get(self._fetching or 0)  # at once, before the other thread is back
            _switch_as_usual()
            now = time.perf_counter()  # what kept this thread waiting was at work for all that time
            with suppress(Exception):  # a frame may end while it is read
                place, frame = self._place_of(frame), None
                if place and (place in self._seconds or len(self._seconds) < _MOST_LINES):
                    self._seconds[place] += min(now - before, period + now - self._fetch_began)
                if not is_idle:
                    self._after_looking()
                if now > weighed + _BETWEEN_WEIGHINGS:  # quick switches would slow a loader that has threads at work
                    earlier, of_others = of_others, self._cpu_seconds_of_others()
                    self._has_busy_threads, weighed = of_others - earlier > _BUSY_THREADS * (now - weighed), now

    def _cpu_seconds_of_others(self) -> float:
        ours = "feedbench", "QueueFeederThread"
        return sum(
            cpu_seconds_of(each)
            for each in threading.enumerate()
            if each.ident != self._fetcher and each.name not in ours
        )

    def _place_of(self, frame: FrameType | None) -> Place | None:
        frames = []
        while frame and frame.f_code is not self._root:
            frames.append(frame)
            frame = frame.f_back
        return _place(frames[::-1]) if frame and frames else None

    def seconds(self) -> dict[Place, float]:
        return self._seconds.copy()


def as_stages(seconds: Mapping[Place, float]) -> list[dict[str, Any]]:
    return [
        {"name": name, "kind": kind, "where": where, "seconds": each} for (name, kind, where), each in seconds.items()
    ]


class ForkedStages:
    """For a trial, whose workers are forked from its rank: each process that makes batches leaves its own in a file."""

    def __init__(self, folder: Path) -> None:
        self._folder, self._pid, self._next_save = folder, 0, 0.0
        folder.mkdir()

    def wrap(self, fetch: Callable[[Any, Any], Any]) -> Callable[[Any, Any], Any]:
        def sampled(fetcher: Any, index: Any) -> Any:
            if self._pid != os.getpid():
                self._pid, self._sampler = os.getpid(), StageSampler(slowly=True, after_looking=self._save)
            return self._sampler.wrap(fetch)(fetcher, index)

        return sampled

    def _save(self) -> None:
        if (now := time.monotonic()) < self._next_save:
            return
        self._next_save = now + _BETWEEN_SAVES
        (draft := self._folder / f"{os.getpid()}.part").write_bytes(pickle.dumps(self._sampler.seconds()))
        draft.replace(draft.with_suffix(".stages"))

    def stages(self) -> list[dict[str, Any]]:
        total = Counter[Place]()
        for path in self._folder.glob("*.stages"):
            total.update(pickle.loads(path.read_bytes()))
        return as_stages(total)
