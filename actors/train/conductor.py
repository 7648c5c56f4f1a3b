"""Runs a trial's stages on a crew of ranks, and sees to it that each stage ends."""

import time
import uuid
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Protocol

from actors.contracts.record import Resume, TrialRecord
from actors.contracts.trial import TrialSpec
from actors.train.messages import (
    EPOCH,
    MARKS,
    PHASE,
    SAMPLES,
    SET_UP_BYTES,
    Beat,
    Command,
    Event,
    Gone,
    Lost,
    Phase,
    Purpose,
    Result,
    Seat,
    Start,
    Stop,
)

_IMPORT_SECONDS = 60  # at least, whatever --stall-timeout is
_QUIET_SECONDS = 30  # after which a wait says what it is for
_STOP_SECONDS = 30
_NO_BATCH = "the loader delivered no batch"
_BEFORE_THE_LOOP = {
    Phase.IMPORTING: "importing the loader",
    Phase.BUILDING: "building the loader",
    Phase.CACHING: "warming or emptying the page cache",
}
_ECHOES = ("Connection closed by peer", "Connection reset by peer", "gloo/transport", "Broken pipe", "NCCL")


class Crew(Protocol):
    """The fork servers of a trial's ranks."""

    node_ids: tuple[str, ...]
    cpus_reserved: bool

    def seat(self, rank: int) -> Seat: ...
    def meeting_point(self) -> tuple[str, int] | None: ...
    def send(self, command: Command) -> None: ...
    def receive(self, timeout: float) -> list[Event]: ...
    def tell(self, message: str) -> None: ...


class TrialFailed(Exception):
    pass


class NodeLost(TrialFailed):
    """The only failure that is worth another try."""


@dataclass
class Outcome:
    record: TrialRecord
    traces: dict[int, bytes] = field(default_factory=dict)


class Conductor:
    def __init__(self, spec: TrialSpec, crew: Crew, on_beats: Callable[[list[Beat]], None] | None = None) -> None:
        self._spec, self._crew, self._on_beats = spec, crew, on_beats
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
                facts["resume"] = self._resume(min(len(rank.epochs[0].sizes) for rank in facts["ranks"]))
        except TrialFailed as failure:
            facts = {"error": str(failure), "unfinished": isinstance(failure, NodeLost)}
        if spec.diagnose and "error" not in facts:
            facts["alone"] = self._alone()
        return Outcome(TrialRecord.of(spec, time.perf_counter() - began, log="\n".join(self._logs), **facts), traces)

    def _resume(self, batches: int) -> Resume:
        """Stop a third of the way in, and again a third further on: some loaders forget that they were restored."""
        if batches < 3:
            return Resume(legs=[], not_offered="an epoch has fewer than 3 batches, so it cannot be stopped twice")
        legs, states = [], [None for _ in self._ranks]
        for length in (batches // 3, batches // 3, None):
            results = self._stage("resume", [(state, length) for state in states])
            if reason := next((leg.not_offered for leg in results if leg.not_offered), None):
                return Resume(legs=[], not_offered=reason)
            if any(leg.ids is None for leg in results):
                return Resume(legs=[], not_offered="the batches have no ids")
            legs.append([leg.ids for leg in results])
            states = [leg.state for leg in results]
        return Resume(legs=legs)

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
        crew, stage = self._crew, uuid.uuid4().hex[:10]
        meeting_point = crew.meeting_point()
        for rank in self._ranks:
            place = crew.seat(rank), crew.node_ids, meeting_point
            crew.send(Start(stage, rank, self._spec, purpose, *place, given and given[rank], crew.cpus_reserved))
        results: dict[int, Result] = {}
        try:
            stall = self._await_results(stage, results)
        except NodeLost:
            for rank in self._ranks:
                crew.send(Stop(stage, rank, "now"))
            raise
        failed = any(result.error for result in results.values())
        self._stop(stage, "with stacks" if stall else "now" if failed else "gently", results)
        if failed:
            errors = [result for result in results.values() if result.error]
            first = min(errors, key=lambda result: any(echo in str(result.error) for echo in _ECHOES))
            raise TrialFailed(f"rank {first.rank}: {first.error}" if len(self._ranks) > 1 else first.error)
        if stall:
            raise TrialFailed(stall)
        return [results[rank].value for rank in self._ranks]

    def _events(self, stage: str) -> list[Beat | Result | Gone]:
        events = []
        for event in self._crew.receive(0.5):
            if isinstance(event, Lost):
                raise NodeLost(event.cause)
            if event.stage == stage:
                events.append(event)
        return events

    def _await_results(self, stage: str, results: dict[int, Result]) -> str | None:
        """Until every rank has answered or one has failed. Returns the description of a stall, if there is one."""
        beats: dict[int, Beat] = {}
        moved, quiet_seconds = time.monotonic(), _QUIET_SECONDS
        told = moved
        least = {Phase.SETTING_UP: self._spec.set_up_timeout, Phase.IMPORTING: _IMPORT_SECONDS}
        least[Phase.CACHING] = least[Phase.SETTING_UP]
        while len(results) < len(self._ranks) and not any(result.error for result in results.values()):
            events = self._events(stage)
            for event in events:
                if isinstance(event, Result):
                    results[event.rank], moved = event, time.monotonic()
                elif isinstance(event, Beat) and beats.get(event.rank) != event:
                    beats[event.rank], moved = event, time.monotonic()
            if self._on_beats and events and len(beats) == len(self._ranks):
                self._on_beats(list(beats.values()))
            phases = [Phase(beats[rank].counters[PHASE]) if rank in beats else Phase.SETTING_UP for rank in self._ranks]
            patience = max(self._spec.stall_timeout, *(least.get(phase, 0) for phase in phases))
            idle = time.monotonic() - moved
            if idle > patience:
                return f"stalled: no progress for {patience:g} s, {_whereabouts(beats)}. The record has the stacks"
            if time.monotonic() - told > quiet_seconds:
                told, quiet_seconds = time.monotonic(), min(2 * quiet_seconds, 600)
                self._crew.tell(f"{self._spec.cell.name}: {_progress(beats, idle, patience)}.")
        return None

    def _stop(self, stage: str, manner: Any, results: dict[int, Result]) -> None:
        for rank in self._ranks:
            self._crew.send(Stop(stage, rank, manner))
        waiting, deadline = set(self._ranks), time.monotonic() + _STOP_SECONDS
        while waiting and time.monotonic() < deadline:
            for event in self._events(stage):
                if isinstance(event, Result):
                    results[event.rank] = event
                elif isinstance(event, Gone):
                    waiting.discard(event.rank)
                    if event.log.strip():
                        self._logs.append(f"--- rank {event.rank}\n{event.log}")


def _progress(beats: dict[int, Beat], idle: float, patience: float) -> str:
    if idle > _QUIET_SECONDS / 3:
        return f"no progress for {idle:.0f} s, {_whereabouts(beats)}. It is stopped after {patience:g} s"
    if samples := sum(beat.counters[SAMPLES] for beat in beats.values()):
        return f"{samples:,} samples so far"
    size = max((beat.counters[SET_UP_BYTES] for beat in beats.values()), default=0)
    return f"still setting up, {_whereabouts(beats)}" + (f" ({size / 1e9:,.1f} GB so far)" if size else "")


def _whereabouts(beats: dict[int, Beat]) -> str:
    """Where the rank is that holds up the others: in its loader, rather than in a step or waiting for them."""

    def doing(beat: Beat) -> tuple[int, str]:
        phase, in_step = Phase(beat.counters[PHASE]), beat.counters[MARKS] % 2
        if phase == Phase.LOOPING:
            return in_step, f"{'in a step' if in_step else 'waiting for a batch'} in epoch {beat.counters[EPOCH]}"
        if phase == Phase.WAITING:
            return 2, "waiting for the other ranks"
        return 0, _BEFORE_THE_LOOP.get(phase, "starting")

    if not beats:
        return "before any rank had started"
    rank = min(sorted(beats), key=lambda rank: doing(beats[rank])[0])
    return f"with rank {rank} {doing(beats[rank])[1]}"
