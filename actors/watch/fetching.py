"""A watched loader's batches as they are made, in a worker or in the rank; and how a worker's findings get back."""

import os
import pickle
import threading
import time
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.util import Finalize
from typing import Any

from feedbench.actors.probe.fetch_notes import Notes, NoteTaker
from feedbench.actors.probe.fetch_timer import FetchTimer
from feedbench.actors.probe.stages import StageSampler
from feedbench.actors.probe.threads import cpu_seconds_of
from feedbench.actors.watch import files

Fetch = Callable[[Any, Any], Any]
_REPORT_SECONDS = 0.5
_MOST_NOTED_BYTES = 64 << 20


def guarded(wrap: Callable[[Fetch], Fetch], fetch: Fetch, failed: Callable[[Exception], None]) -> Fetch:
    """Whatever goes wrong in the wrapper, the batch is fetched once, and only the fetch's own errors are raised."""
    outcome: list[Any] = []

    def inner(fetcher: Any, index: Any) -> Any:
        outcome.append(None)
        outcome.append(fetch(fetcher, index))
        return outcome[-1]

    wrapped = wrap(inner)

    def outer(fetcher: Any, index: Any) -> Any:
        if outcome:  # a DataLoader inside this one
            return fetch(fetcher, index)
        try:
            return wrapped(fetcher, index)
        except Exception as error:
            if len(outcome) == 1:
                raise
            failed(error)
            return outcome[1] if outcome else fetch(fetcher, index)
        finally:
            outcome.clear()

    return outer


class Worker:
    """Its findings go through files, so the batch itself is never touched, however the worker was started."""

    def __init__(self, is_audited: bool) -> None:
        self._began, self._next_report, self._cpu_before = time.monotonic(), 0.0, time.process_time()
        self._timer, self._path = FetchTimer(), files.in_scratch(str(os.getpid()))
        self._sampler = StageSampler(not is_audited, self._report_if_due)
        self._taker = NoteTaker(sparing=True, send=self._send) if is_audited else None
        self._noted_bytes, self._feeder_seconds, self._lock = 0, 0.0, threading.Lock()
        self.is_over = False
        Finalize(None, self._report, exitpriority=20)  # before the queue's thread is ended

    def wrap(self, fetch: Fetch) -> Fetch:
        return self._timer.wrap(self._sampler.wrap(self._taker.wrap(fetch) if self._taker else fetch))

    def _send(self, batch: Any, dataset: Any, worker: int, number: int, notes: Notes) -> Any:
        if self._noted_bytes < _MOST_NOTED_BYTES:
            with open(f"{self._path}.notes", "ab", 0) as file:
                self._noted_bytes += file.write(pickle.dumps((number, notes)))
        elif self._taker:
            self._taker.close()
        return batch

    def _report_if_due(self) -> None:
        if (now := time.monotonic()) >= self._next_report:
            self._next_report = now + min(now - self._began, _REPORT_SECONDS)
            self._report()

    def _report(self) -> None:
        with self._lock, suppress(OSError):
            if os.path.exists(files.in_scratch(files.STOP)) or not os.path.isdir(files.in_scratch("")):
                self.is_over = self._sampler.is_over = True
            feeders = [each for each in threading.enumerate() if each.name == "QueueFeederThread"]
            self._feeder_seconds = max(sum(map(cpu_seconds_of, feeders)), self._feeder_seconds)
            more = {
                "process_seconds": time.process_time() - self._cpu_before,
                "hand_over_seconds": self._feeder_seconds,
            }
            sums = sums_of(self._timer.fetching(in_rank=False))
            files.replace(f"{self._path}.sums", pickle.dumps((sums | more, self._sampler.seconds())))


def sums_of(fetching: dict[str, Any] | None) -> dict[str, float]:
    return {name: value for name, value in (fetching or {}).items() if name not in ("processes", "in_rank")}


class Workers:
    """The rank's end."""

    def __init__(self) -> None:
        self._pids: set[int] = set()
        self._ended: tuple[Counter[Any], Counter[Any]] = Counter(), Counter()
        self._notes: dict[tuple[int, int], Notes] = {}
        self._read_up_to: dict[int, int] = {}

    def add(self, pids: list[int]) -> None:
        self._pids.update(pids)

    def notes(self, pids: list[int]) -> dict[tuple[int, int], Notes]:
        """By process, and by its batch in the pass. A later pass's take the place of an earlier one's."""
        for pid in pids:
            with (
                suppress(OSError, EOFError, pickle.UnpicklingError),
                open(files.in_scratch(f"{pid}.notes"), "rb") as file,
            ):
                file.seek(self._read_up_to.get(pid, 0))
                while True:
                    number, self._notes[pid, number] = pickle.load(file)
                    self._read_up_to[pid] = file.tell()
        return self._notes

    def forget_notes(self) -> None:
        self._notes = {}

    def sums(self, may_tidy: bool) -> tuple[Counter[Any], Counter[Any]]:
        """Of fetching and of its stages, over all workers that there have been."""
        alive: tuple[Counter[Any], Counter[Any]] = Counter(), Counter()
        for pid in list(self._pids):
            has_ended = may_tidy and not _exists(pid)
            with suppress(OSError), open(files.in_scratch(f"{pid}.sums"), "rb") as file:
                for total, part in zip(self._ended if has_ended else alive, pickle.load(file), strict=True):
                    total.update(part)
            if has_ended:
                self._pids.discard(pid)
                self._read_up_to.pop(pid, None)
                for ending in ("sums", "notes"):
                    with suppress(OSError):
                        os.remove(files.in_scratch(f"{pid}.{ending}"))
        return alive[0] + self._ended[0], alive[1] + self._ended[1]


def _exists(pid: int) -> bool:
    with suppress(OSError):
        return os.getpgid(pid) >= 0
    return False
