"""All that is noted of one of a script's loaders, in one rank."""

import os
import socket
import sys
import time
import weakref
from collections.abc import Callable
from dataclasses import asdict
from typing import Any

import numpy as np
import torch
import torch.distributed as dist

from feedbench.actors.compat import torch as torch_compat
from feedbench.actors.contracts.declaration import declaration_of
from feedbench.actors.contracts.fingerprint import fingerprint_of
from feedbench.actors.metrics.cpus import cpus_within_quota
from feedbench.actors.probe.callers import Role
from feedbench.actors.probe.fetch_timer import FetchTimer
from feedbench.actors.probe.setup import settings_of
from feedbench.actors.probe.shard_count import count_shards
from feedbench.actors.probe.stages import StageSampler, as_stages
from feedbench.actors.watch import files
from feedbench.actors.watch.audited_pass import AuditedPass
from feedbench.actors.watch.careful import digest_of_values
from feedbench.actors.watch.fetching import Fetch, Workers, guarded, sums_of
from feedbench.actors.watch.timeline import Timeline

_MOST_PASSES, _MOST_TRIES = 10, 30  # that are audited; and begun for that, since many are only a peek
MOST_SAMPLES = 5_000_000  # that are audited, on each rank
_PEEK_BATCHES = 2
_QUICK_SECONDS, _QUICK_UNSEEN = 0.0005, 31


def _process() -> dict[str, Any]:
    is_joined, variables = dist.is_available() and dist.is_initialized(), os.environ
    ranks = dist.get_world_size() if is_joined else int(variables.get("WORLD_SIZE", 1))
    job = [variables.get(name, "") for name in ("MASTER_ADDR", "MASTER_PORT", "TORCHELASTIC_RUN_ID", "SLURM_JOB_ID")]
    main = getattr(sys.modules["__main__"], "__spec__", None)
    return {
        "host": socket.gethostname(),
        "pid": os.getpid(),
        "rank": dist.get_rank() if is_joined else int(variables.get("RANK", 0)),
        "ranks": ranks,
        "local_ranks": int(variables.get("LOCAL_WORLD_SIZE", 0)) or None,
        "job": fingerprint_of(repr(job)) >> 1,
        "script": main.name.removesuffix(".__main__") if main else os.path.basename(sys.argv[0]),
        "cpus": cpus_within_quota(),
        "versions": {"python": sys.version.split()[0], "torch": str(torch.__version__), "numpy": np.__version__},
    }


class WatchedLoader:
    """A loader that is built anew for each epoch is still one."""

    def __init__(self, loader: Any, role: Role, place: str, number: int) -> None:
        self.role, self.place, self.timeline = role, place, Timeline()
        self.settings, self._declaration = settings_of(loader), declaration_of(loader)
        self.facts: dict[str, Any] = _process() | {"role": role, "place": place, "number": number, "began": time.time()}
        self.facts |= {"settings": self.settings, "declaration": asdict(self._declaration)}
        self._name = f"{self.facts['host']}-{os.getpid()}-{number}"
        self.workers, self._timer, self._sampler = Workers(), FetchTimer(), StageSampler()
        self.audited: AuditedPass | None = None
        self._kept = self._tries = self._samples = self._saved_batches = 0
        self.taking_seconds, self.takings = 0.0, 0  # the rank's CPU time in so many calls of next()
        self._cuts, self._closed = (False, False), list[tuple[str, dict[str, Any]]]()
        self.answered = 0.0  # when its last batch came
        self.passes = 0  # that have brought a batch
        self.clock: object = None  # on which it was last asked

    def is_for(self, loader: Any, role: Role, place: str) -> bool:
        if role != self.role or settings_of(loader)["dataset"] != self.settings["dataset"]:
            return False
        if self._dataset == id(loader.dataset):
            return settings_of(loader)["batch_size"] == self.settings["batch_size"] or self._loader() is None
        return place == self.place and self._loader() is None

    def begin(self, loader: Any) -> AuditedPass | None:
        self.close_pass()
        self._loader, self._dataset = weakref.ref(loader), id(loader.dataset)
        if self._kept < _MOST_PASSES and self._tries < _MOST_TRIES and self._samples < MOST_SAMPLES:
            self._tries += 1
            self.audited = AuditedPass(loader.dataset, os.environ[files.ID_KEY], self.facts["ranks"], self._cuts)
            self._saved_batches = 0
        return self.audited

    def has_begun(self, iterator: Any) -> None:
        iteration = torch_compat.iteration_of(iterator)
        self.workers.add(iteration.worker_pids)
        if self.audited:
            self.audited.begins(iterator)
        if "holds" not in self.facts:
            self.facts["holds"] = None if iteration.is_stream else digest_of_values(iteration.dataset)
            self.facts["shards"] = count_shards(
                iteration.dataset, self.facts["rank"], self.facts["ranks"], quietly=True
            )

    def wrap_fetch(self, fetch: Fetch, failed: Callable[[Exception], None]) -> Fetch:
        """Where it has no workers. Of batches that are made in no time, only a few are looked into."""
        watch = self.audited and self.audited.probe.watch
        taker, sampler, now, unseen = watch and watch.note_taker, self._sampler, time.perf_counter, 0

        def wrap(inner: Fetch) -> Fetch:
            return self._timer.wrap(sampler.wrap(taker.wrap(inner) if taker else inner))

        looked_into = guarded(wrap, fetch, failed)

        def in_rank(fetcher: Any, index: Any) -> Any:
            nonlocal unseen
            if unseen:
                unseen -= 1
                batch = fetch(fetcher, index)
            else:
                began = now()
                batch = looked_into(fetcher, index)
                sampler.slowly = now() - began < _QUICK_SECONDS
                unseen = _QUICK_UNSEEN if sampler.slowly and (not taker or taker.is_done) else 0
            try:
                if watch:
                    watch.made_in_rank(fetcher.dataset, index)
            except Exception as error:
                failed(error)
            return batch

        return in_rank

    @property
    def progress(self) -> int:
        return self.timeline.batches + self._kept

    def has_room(self) -> bool:
        return bool(self.audited) and self._samples + (self.audited.samples if self.audited else 0) < MOST_SAMPLES

    def unsaved(self) -> list[tuple[str, dict[str, Any]]]:
        """Its files' names and contents."""
        sums, stages = self.workers.sums(may_tidy=not self.audited)
        if not self.timeline.batches:
            return []
        sums.update(sums_of(self._timer.fetching(in_rank=True)))
        stages.update(self._sampler.seconds())
        taking = self.taking_seconds / self.takings if self.takings else 0
        fields = {"timeline": self.timeline.fields(), "making": dict(sums), "taking_seconds": taking}
        closed, self._closed = self._closed, []
        return [*closed, *self._unsaved_pass(), (self._name, self.facts | fields | {"stages": as_stages(stages)})]

    def _unsaved_pass(self) -> list[tuple[str, dict[str, Any]]]:
        one = self.audited
        if not one or one.batches + one.is_drained == self._saved_batches or _is_a_peek(one):
            return []
        self._saved_batches = one.batches + one.is_drained
        fields = one.fields(self.workers.notes(one.pids), keeps_numbers=bool(self._declaration.source_field))
        setup = one.probe.setup and one.probe.setup | {"holds": self.facts["holds"]}
        return [(f"{self._name}-pass{self._kept}", {"epoch": fields, "setup": setup, "number": self.passes})]

    def close_pass(self) -> None:
        if one := self.audited:
            self._closed += self._unsaved_pass()
            self._cuts = one.cuts
            self._kept += bool(self._saved_batches)
            self._samples += one.samples
            self.workers.forget_notes()
            self.audited = None

    def stop(self) -> None:
        self._sampler.is_over = True


def _is_a_peek(one: AuditedPass) -> bool:
    return one.batches <= _PEEK_BATCHES and not one.is_drained and one.batches != one.declared_batches
