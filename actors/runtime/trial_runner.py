"""Runs a trial's stages on its ranks, and sees to it that each stage ends."""

import math
import time
import uuid
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Protocol

from feedbench.actors.contracts.record import RankRecord, TrialRecord
from feedbench.actors.contracts.trial import Cell, TrialSpec
from feedbench.actors.runtime.counters import EPOCH, MARKS, PHASE, SAMPLES, SET_UP_BYTES
from feedbench.actors.runtime.messages import (
    Asked,
    Command,
    Event,
    Heartbeat,
    Lost,
    Phase,
    Purpose,
    RankExited,
    RankPlacement,
    Result,
    Start,
    Stop,
    TrialFailed,
)
from feedbench.actors.runtime.resume_check import check_resume

STALLED = "stalled"
_IMPORT_SECONDS = 60  # at least, whatever --stall-timeout is
_QUIET_SECONDS = 30  # after which a wait says what it is for
_STOP_SECONDS = 30
_THREADED_SECONDS = 8
_NO_BATCH = "the loader delivered no batch"
_BEFORE_THE_LOOP = {
    Phase.IMPORTING: "importing the loader",
    Phase.BUILDING: "building the loader",
    Phase.CACHING: "warming or emptying the page cache",
}
_ECHOES = ("Connection closed by peer", "Connection reset by peer", "gloo/transport", "Broken pipe", "NCCL")


class RankTransport(Protocol):
    """The fork servers of a trial's ranks."""

    node_ids: tuple[str, ...]
    cpus_reserved: bool

    def placement(self, rank: int, ranks: int) -> RankPlacement: ...
    def meeting_point(self) -> tuple[str, int] | None: ...
    def send(self, command: Command) -> None: ...
    def receive(self, timeout: float) -> list[Event]: ...
    def tell(self, message: str) -> None: ...


class NodeLost(TrialFailed):
    """The only failure that is worth another try."""


@dataclass
class Outcome:
    record: TrialRecord
    traces: dict[int, bytes] = field(default_factory=dict)


class TrialRunner:
    def __init__(
        self, spec: TrialSpec, transport: RankTransport, on_heartbeats: Callable[[list[Heartbeat]], None] | None = None
    ) -> None:
        self._spec, self._transport, self._on_heartbeats = spec, transport, on_heartbeats
        self._ranks = range(spec.cell.ranks)
        self._logs: list[str] = []

    def run(self) -> Outcome:
        """The trial's record, less the samplers' readings. A failed trial's holds its cause and no numbers."""
        spec, began = self._spec, time.perf_counter()
        facts: dict[str, Any] = {}
        traces = {}
        try:
            given = None
            if spec.model and spec.needs_real_batch:
                batches = self._stage("sample")
                if not any(batches):
                    raise TrialFailed(_NO_BATCH)
                given = [own or next(filter(None, batches)) for own in batches]
            measured = self._stage("measure", given)
            facts["ranks"], traces = [each.record for each in measured], measured[0].traces
            if not any(len(epoch.sizes) for rank in facts["ranks"] for epoch in rank.epochs):
                raise TrialFailed(_NO_BATCH)
            if spec.check_resume:
                facts["resume"] = check_resume(self._stage_as, spec.cell, [rank.epochs[0] for rank in facts["ranks"]])
        except TrialFailed as failure:
            facts = {"error": str(failure), "unfinished": isinstance(failure, NodeLost)}
        if spec.depth == "thorough" and not spec.cell.is_built_in and "error" not in facts:
            facts["with_threads"] = self._with_threads(facts["ranks"])
        if spec.diagnose and "error" not in facts:
            facts["alone"] = self._alone()
        return Outcome(TrialRecord.of(spec, time.perf_counter() - began, log="\n".join(self._logs), **facts), traces)

    def ask(self) -> Asked:
        try:
            answers: list[Asked] = self._stage("ask")
        except TrialFailed as failure:
            said = [line for line in "".join(self._logs[:1]).partition("Traceback (most")[0].splitlines()[1:] if line]
            error = "\n".join([f"{failure}.", *(["Its output ended:"] if said else []), *said[-8:]])
            return Asked(data=False, transform=False, samples=0, failed=True, error=error)
        return max(answers, key=lambda each: (each.data, each.transform, each.failed))

    def _stage_as(self, purpose: Purpose, given: list[Any], cell: Cell) -> list[Any]:
        runner = TrialRunner(self._spec.model_copy(update={"cell": cell}), self._transport)
        runner._logs = self._logs
        return runner._stage(purpose, given)

    def _with_threads(self, ranks: list[RankRecord]) -> str | None:
        """What goes wrong where the workers are forked from a process that has a thread pool, if anything."""
        if not any(rank.epochs[0].worker_batches for rank in ranks):
            return None
        usual = max(rank.build_seconds + rank.epochs[0].arrived[: self._spec.cell.num_workers].sum() for rank in ranks)
        patience = math.ceil(max(_THREADED_SECONDS, 10 * usual))
        try:
            TrialRunner(self._spec.model_copy(update={"stall_timeout": patience}), self._transport)._stage("threaded")
        except TrialFailed as failure:
            return f"gave no batch for {patience} s" if str(failure).startswith(STALLED) else f"failed ({failure})"
        return None

    def _alone(self) -> dict[str, Any]:
        """The loader with no step, cold and warm. That only explains the measurement, which stands if it fails."""
        probes = {}
        for state in ("cold", "warm") if self._spec.data else ("warm",):
            try:
                probes[state] = self._stage("alone", [state for _ in self._ranks])
            except TrialFailed as failure:
                self._logs.append(f"The probe of the loader alone failed: {failure}")
        return probes

    def _stage(self, purpose: Purpose, given: list[Any] | None = None) -> list[Any]:
        transport, stage = self._transport, uuid.uuid4().hex[:10]
        meeting_point = transport.meeting_point()
        for rank in self._ranks:
            place = transport.placement(rank, len(self._ranks)), transport.node_ids, meeting_point
            transport.send(
                Start(stage, rank, self._spec, purpose, *place, given and given[rank], transport.cpus_reserved)
            )
        results: dict[int, Result] = {}
        try:
            stall = self._await_results(stage, results)
        except NodeLost:
            for rank in self._ranks:
                transport.send(Stop(stage, rank, "now"))
            raise
        failed = any(result.error for result in results.values())
        shortage = self._stop(stage, "with stacks" if stall else "now" if failed else "gently", results)
        if shortage and (failed or stall):
            raise TrialFailed(shortage)
        if failed:
            errors = [result for result in results.values() if result.error]
            first = min(errors, key=lambda result: any(echo in str(result.error) for echo in _ECHOES))
            raise TrialFailed(f"rank {first.rank}: {first.error}" if len(self._ranks) > 1 else first.error)
        if stall:
            raise TrialFailed(stall)
        return [results[rank].value for rank in self._ranks]

    def _events(self, stage: str) -> list[Heartbeat | Result | RankExited]:
        events = []
        for event in self._transport.receive(0.5):
            if isinstance(event, Lost):
                raise NodeLost(event.cause)
            if event.stage == stage:
                events.append(event)
        return events

    def _await_results(self, stage: str, results: dict[int, Result]) -> str | None:
        """Until every rank has answered or one has failed. Returns the description of a stall, if there is one."""
        heartbeats: dict[int, Heartbeat] = {}
        moved, quiet_seconds = time.monotonic(), _QUIET_SECONDS
        told = moved
        least = {Phase.SETTING_UP: self._spec.set_up_timeout, Phase.IMPORTING: _IMPORT_SECONDS}
        least[Phase.CACHING] = least[Phase.SETTING_UP]
        while len(results) < len(self._ranks) and not any(result.error for result in results.values()):
            events = self._events(stage)
            for event in events:
                if isinstance(event, Result):
                    results[event.rank], moved = event, time.monotonic()
                elif isinstance(event, Heartbeat) and heartbeats.get(event.rank) != event:
                    heartbeats[event.rank], moved = event, time.monotonic()
            if self._on_heartbeats and events and len(heartbeats) == len(self._ranks):
                self._on_heartbeats(list(heartbeats.values()))
            phases = [
                Phase(heartbeats[rank].counters[PHASE]) if rank in heartbeats else Phase.SETTING_UP
                for rank in self._ranks
            ]
            patience = max(self._spec.stall_timeout, *(least.get(phase, 0) for phase in phases))
            idle = time.monotonic() - moved
            if idle > patience:
                return (
                    f"{STALLED}: no progress for {patience:g} s, {_whereabouts(heartbeats)}. The record has the stacks"
                )
            if time.monotonic() - told > quiet_seconds:
                told, quiet_seconds = time.monotonic(), min(2 * quiet_seconds, 600)
                self._transport.tell(f"{self._spec.cell.name}: {_progress(heartbeats, idle, patience)}.")
        return None

    def _stop(self, stage: str, manner: Any, results: dict[int, Result]) -> str | None:
        """Returns a shortage of shared memory that any rank met."""
        shortage = None
        for rank in self._ranks:
            self._transport.send(Stop(stage, rank, manner))
        waiting, deadline = set(self._ranks), time.monotonic() + _STOP_SECONDS
        while waiting and time.monotonic() < deadline:
            for event in self._events(stage):
                if isinstance(event, Result):
                    results[event.rank] = event
                elif isinstance(event, RankExited):
                    waiting.discard(event.rank)
                    shortage = shortage or event.shortage
                    if event.log.strip():
                        self._logs.append(f"--- rank {event.rank}\n{event.log}")
        return shortage


def _progress(heartbeats: dict[int, Heartbeat], idle: float, patience: float) -> str:
    if idle > _QUIET_SECONDS / 3:
        return f"no progress for {idle:.0f} s, {_whereabouts(heartbeats)}. It is stopped after {patience:g} s"
    if samples := sum(heartbeat.counters[SAMPLES] for heartbeat in heartbeats.values()):
        return f"{samples:,} samples so far"
    size = max((heartbeat.counters[SET_UP_BYTES] for heartbeat in heartbeats.values()), default=0)
    return f"still setting up, {_whereabouts(heartbeats)}" + (f" ({size / 1e9:,.1f} GB so far)" if size else "")


def _whereabouts(heartbeats: dict[int, Heartbeat]) -> str:
    """Where the rank is that holds up the others: in its loader, rather than in a step or waiting for them."""

    def doing(heartbeat: Heartbeat) -> tuple[int, str]:
        phase, in_step = Phase(heartbeat.counters[PHASE]), heartbeat.counters[MARKS] % 2
        if phase == Phase.LOOPING:
            return in_step, f"{'in a step' if in_step else 'waiting for a batch'} in epoch {heartbeat.counters[EPOCH]}"
        if phase == Phase.WAITING:
            return 2, "waiting for the other ranks"
        return 0, _BEFORE_THE_LOOP.get(phase, "starting")

    if not heartbeats:
        return "before any rank had started"
    rank = min(sorted(heartbeats), key=lambda rank: doing(heartbeats[rank])[0])
    return f"with rank {rank} {doing(heartbeats[rank])[1]}"
