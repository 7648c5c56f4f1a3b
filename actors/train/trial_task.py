"""One trial on a cluster: lease nodes, conduct the ranks, collect the samplers' readings, store the record."""

import os
import socket
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any

import ray
from filelock import FileLock, Timeout

from actors.contracts import storage
from actors.contracts.record import TrialRecord, save_trial
from actors.contracts.trial import TrialSpec
from actors.loaders import BUILT_IN
from actors.train.conductor import Conductor, Outcome, TrialFailed
from actors.train.cpu_reserver import DRAIN_SECONDS
from actors.train.messages import USES_RAY, Beat, Command, Event, Seat
from actors.train.switchboard import Station

_TRIES = 3
_ANSWER_SECONDS = 60  # for a node's sampler
_RETURN_SECONDS = 10  # for the tasks of a loader that has ended to give back the CPUs that it was lent
_MACHINE_SECONDS = 6 * 3600  # for another run's trials, which end or stall by themselves unless it is suspended
_NO_ANSWER = (ray.exceptions.RayActorError, ray.exceptions.GetTimeoutError)


@dataclass(frozen=True)
class Venue:
    """What all trials of a sweep share."""

    board: Any
    reserver: Any  # None on an embedded Ray, which has no other jobs, but knows nothing of another on its machine
    node_patience: float


def free_port(address: str) -> int:
    with socket.create_server((address, 0)) as listener:
        return listener.getsockname()[1]


class _ClusterCrew:
    def __init__(self, spec: TrialSpec, venue: Venue, stations: list[Station]) -> None:
        self._name, self._board, self._reserver, self._stations = spec.name, venue.board, venue.reserver, stations
        self._per_node = spec.cell.ranks // len(stations)
        self.node_ids = tuple(station.id for station in stations)
        self.cpus_reserved = False
        self.live: tuple[float, list[Beat]] | None = None

    def seat(self, rank: int) -> Seat:
        node, local_rank = divmod(rank, self._per_node)
        return Seat(node, local_rank, self._per_node, self._stations[node].address)

    def meeting_point(self) -> tuple[str, int] | None:
        if len(self._stations) == 1:
            return None
        first = self._stations[0]
        with suppress(*_NO_ANSWER):  # the driver will report the node as lost
            return first.address, ray.get(first.sampler.call.remote(free_port, first.address), timeout=_ANSWER_SECONDS)
        return first.address, 0

    def send(self, command: Command) -> None:
        seat = self.seat(command.rank)
        ray.get(self._board.command.remote(self._name, self.node_ids[seat.node], seat.local_rank, command))

    def receive(self, timeout: float) -> list[Event]:
        return ray.get(self._board.events.remote(self._name, timeout, self.live))

    def tell(self, message: str) -> None:
        self._board.tell.remote(self._name, message)

    def note(self, beats: list[Beat]) -> None:
        self.live = time.monotonic(), beats
        if any(beat.counters[USES_RAY] for beat in beats):
            self.lend_cpus()

    def clear_nodes(self) -> None:
        for station in self._stations if self._reserver else ():
            if ray.get(self._reserver.is_worth_waiting.remote(station.id, station.cpus)):
                self.tell(
                    f"Another job has tasks on {station.address}. Waiting up to {DRAIN_SECONDS} s for them to end."
                )
                ray.get(self._reserver.wait.remote(station.id, station.cpus))

    def reserve_cpus(self, patience: float) -> float:
        """Returns how many other jobs hold."""
        if not self._reserver:
            return 0
        self.cpus_reserved = True
        return sum(ray.get([self._reserver.reserve.remote(s.id, s.cpus, patience) for s in self._stations]))

    def lend_cpus(self) -> None:
        if self.cpus_reserved:
            self.cpus_reserved = False
            ray.get(self._reserver.give_back.remote(self.node_ids))


def _answers(station: Station) -> bool:
    with suppress(*_NO_ANSWER):
        return bool(ray.get(station.sampler.hardware.remote(), timeout=5))
    return False


def _unfinished(spec: TrialSpec, seconds: float, error: str) -> Outcome:
    return Outcome(TrialRecord.of(spec, seconds, error=error, unfinished=True))


def _attempt(spec: TrialSpec, venue: Venue, stations: list[Station]) -> Outcome:
    print(f"{spec.name}: running on {', '.join(station.address for station in stations)}")
    crew = _ClusterCrew(spec, venue, stations)
    crew.clear_nodes()
    foreign_cpus = crew.reserve_cpus(0)
    if (built_in := BUILT_IN.get(spec.cell.loader)) and built_in.needs_ray:
        crew.lend_cpus()
    for station in stations:
        station.sampler.begin.remote()
    outcome = Conductor(spec, crew, crew.note).run()
    if outcome.record.unfinished:
        return outcome
    try:
        nodes = ray.get([station.sampler.end.remote() for station in stations], timeout=_ANSWER_SECONDS)
    except _NO_ANSWER:  # the ranks' errors, if any, were echoes of that
        error = "a node was lost during the trial"
        ray.get([venue.board.remove.remote(station.id, error) for station in stations if not _answers(station)])
        return _unfinished(spec, outcome.record.seconds, error)
    foreign_cpus = max(foreign_cpus, crew.reserve_cpus(0 if crew.cpus_reserved else _RETURN_SECONDS))
    outcome.record = outcome.record.model_copy(update={"nodes": nodes, "foreign_cpus": foreign_cpus})
    return outcome


def conduct(spec: TrialSpec, venue: Venue, only_node: str | None = None) -> Outcome:
    """Run a trial on nodes of its own, and again if one of them is lost."""
    lost = ""
    for _ in range(_TRIES):
        stations = ray.get(venue.board.lease.remote(spec.name, spec.nodes, venue.node_patience, only_node))
        if not stations:
            return _unfinished(spec, 0, f"{lost}the cluster has fewer than the {spec.nodes} node(s) that it needs")
        try:
            outcome = _attempt(spec, venue, stations)
        finally:
            ray.get(venue.board.release.remote(spec.name))
        if not outcome.record.unfinished:
            break
        lost = f"{outcome.record.error}, and "
        print(f"{spec.name}: {outcome.record.error}")
    return outcome


@contextmanager
def _alone_on_machine(spec: TrialSpec, venue: Venue) -> Iterator[None]:
    lock = FileLock(f"{tempfile.gettempdir()}/feedbench-{os.getuid()}.lock")
    message: str | None = f"{spec.cell.name}: waiting for a trial of another feedbench run on this machine to end."
    deadline = time.monotonic() + _MACHINE_SECONDS
    while not venue.reserver and not lock.is_locked:
        try:
            lock.acquire(timeout=5)
        except Timeout:
            if time.monotonic() > deadline:
                raise
            venue.board.tell.remote(spec.name, message)
            message = None
    try:
        yield
    finally:
        lock.release()


def run_trial(spec: TrialSpec, venue: Venue, run_folder: str) -> None:
    """Raises TrialFailed once a failure is on record, so that the dashboard shows the task as failed."""
    with _alone_on_machine(spec, venue):
        outcome = conduct(spec, venue)
    print(outcome.record.log)
    for epoch, trace in outcome.traces.items():
        storage.write(f"{run_folder}/profiles/{spec.cell.name}/epoch{epoch}.json", trace)
    save_trial(run_folder, outcome.record)
    if outcome.record.error:
        raise TrialFailed(outcome.record.error)
