"""Where a watched script's calls of torch's DataLoader are met."""

import os
import time
from collections.abc import Callable
from contextlib import ExitStack
from functools import wraps
from threading import get_ident
from typing import Any

from torch.utils.data import get_worker_info

from feedbench.actors.compat import cpython
from feedbench.actors.compat import torch as torch_compat
from feedbench.actors.watch import files
from feedbench.actors.watch.fetching import Fetch, Worker, guarded
from feedbench.actors.watch.session import BETWEEN_LOOKS_AT_THE_CPU, IS_AUDITED, Session, note_fault

_PASS = "_feedbench_pass"  # an attribute of the iterator


class Hooks:
    def __init__(self) -> None:
        self.installed = ExitStack()
        self._timed: set[type] = set()
        self.begin_anew()

    def begin_anew(self) -> None:
        self._session = Session()
        self._worker: Worker | None = None
        self._in_worker: dict[Fetch, Fetch] = {}

    def wrap_iter(self, make_iterator: Callable[[Any], Any]) -> Callable[[Any], Any]:
        @wraps(make_iterator)
        def watched_iter(loader: Any) -> Any:
            session, thread, begun = self._session, get_ident(), None
            try:
                if not (session.is_over or thread in session.current or get_worker_info()):
                    begun = session.begin(loader)
            except Exception as error:
                session.failed(error)
            if not begun:
                return make_iterator(loader)
            session.current[thread] = begun[0]
            try:
                iterator = make_iterator(loader)
            finally:
                del session.current[thread]
            try:
                session.has_begun(*begun, iterator)
                vars(iterator)[_PASS] = begun[0]
                if (kind := type(iterator)) not in self._timed:
                    self._timed.add(kind)
                    kind.__next__ = self._wrap_next(kind.__next__)
            except Exception as error:
                session.failed(error)
            return iterator

        return watched_iter

    def _wrap_next(self, next_batch: Callable[[Any], Any]) -> Callable[[Any], Any]:
        @wraps(next_batch)
        def watched_next(iterator: Any) -> Any:
            session, thread = self._session, get_ident()
            current, one = session.current, iterator.__dict__.get(_PASS)
            if not one or session.is_over or thread in current or not session.loaders:
                return next_batch(iterator)
            try:
                asked = session.ask(one)
                cpu_before = one.batches % BETWEEN_LOOKS_AT_THE_CPU == 1 and time.thread_time()
            except Exception as error:
                session.failed(error)
                return next_batch(iterator)
            current[thread] = one
            try:
                batch = next_batch(iterator)
            except StopIteration:
                try:
                    session.end(one, asked)
                except Exception as error:
                    session.failed(error)
                raise
            finally:
                del current[thread]
            try:
                if cpu_before:
                    session.took(one, iterator, time.thread_time() - cpu_before)
                session.answer(one, asked, batch)
            except Exception as error:
                session.failed(error)
            return batch

        return watched_next

    def wrap_fetch(self, fetch: Fetch) -> Fetch:
        def watched_fetch(fetcher: Any, index: Any) -> Any:
            if (one := self._session.current.get(get_ident())) and (chosen := one.fetches.get(fetch)):
                return chosen(fetcher, index)
            try:
                chosen = self._in_worker.get(fetch) or self._fetch_here(fetch)
            except Exception as error:
                self._session.failed(error)
                chosen = fetch
            return (fetch if self._worker and self._worker.is_over else chosen)(fetcher, index)

        return watched_fetch

    def _fetch_here(self, fetch: Fetch) -> Fetch:
        session = self._session
        if session.is_over:
            return fetch
        if one := session.current.get(get_ident()):
            return session.fetch_in_rank(one, fetch)
        if session.loaders or not get_worker_info() or os.path.exists(files.in_scratch(files.STOP)):
            return fetch
        self._worker = self._worker or Worker(cpython.told_by_parent(IS_AUDITED) is not False)
        self._in_worker[fetch] = guarded(self._worker.wrap, fetch, self._worker_failed)
        return self._in_worker[fetch]

    def _worker_failed(self, error: Exception) -> None:
        note_fault(error)
        if self._worker:
            self._worker.is_over = True

    # What the iterators do goes to the probe of the pass that the thread is inside.

    def begins(self, iteration: torch_compat.Iteration) -> None:
        """The pass is told when iter() returns."""

    def hands_over(self, dataset: Any, worker: int, number: int, index: Any) -> None:
        one = self._session.current.get(get_ident())
        if one and (watch := one.watch) and id(dataset) in watch.handed:
            watch.hands_over(dataset, worker, number, index)

    def worker_ends(self, pid: int) -> None:
        """Weighing a worker would hold up the script."""

    def failed(self, error: Exception) -> None:
        self._session.failed(error)


_HOOKS = Hooks()
os.register_at_fork(after_in_child=_HOOKS.begin_anew)


def install() -> None:
    """Again for each library that brings a DataLoader of its own."""
    if files.SCRATCH in os.environ:
        _HOOKS.installed.close()
        _HOOKS.installed.enter_context(torch_compat.watching_dataloaders(_HOOKS.wrap_fetch, _HOOKS))
        _HOOKS.installed.enter_context(torch_compat.wrapping_iter(_HOOKS.wrap_iter))
