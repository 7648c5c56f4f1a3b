"""One trial on a cluster: lease nodes, conduct the ranks, collect the samplers' readings, store the record."""

import os
import socket
import tempfile
import time
from contextlib import nullcontext, suppress
from dataclasses import dataclass
from typing import Any

import ray
from filelock import FileLock

from actors.contracts import storage
from actors.contracts.record import TrialRecord, save_trial
from actors.contracts.trial import TrialSpec
from actors.train.conductor import Conductor, Outcome, TrialFailed
from actors.train.messages import Beat, Command, Event, Seat
from actors.train.switchboard import Station

_TRIES = 3


@dataclass(frozen=True)
class Venue:
    """What all trials of a sweep share."""

    board: Any
    run_folder: str
    node_patience: float
    alone_on_machine: bool  # an embedded Ray knows nothing of another one on the same machine


def free_port(address: str) -> int:
    with socket.create_server((address, 0)) as listener:
        return listener.getsockname()[1]


class _ClusterCrew:
    def __init__(self, spec: TrialSpec, board: Any, stations: list[Station]) -> None:
        self._name, self._board, self._stations = spec.name, board, stations
        self._per_node = spec.cell.ranks // len(stations)
        self.node_ids = tuple(station.id for station in stations)
        self.live: tuple[float, list[Beat]] | None = None

    def seat(self, rank: int) -> Seat:
        node, local_rank = divmod(rank, self._per_node)
        return Seat(node, local_rank, self._per_node, self._stations[node].address)

    def meeting_point(self) -> tuple[str, int] | None:
        if len(self._stations) == 1:
            return None
        first = self._stations[0]
        with suppress(ray.exceptions.RayActorError):  # the driver will report the node as lost
            return first.address, ray.get(first.sampler.call.remote(free_port, first.address))
        return first.address, 0

    def send(self, command: Command) -> None:
        seat = self.seat(command.rank)
        ray.get(self._board.command.remote(self.node_ids[seat.node], seat.local_rank, command))

    def receive(self, timeout: float) -> list[Event]:
        return ray.get(self._board.events.remote(self._name, timeout, self.live))

    def note(self, beats: list[Beat]) -> None:
        self.live = time.monotonic(), beats


def _answers(station: Station) -> bool:
    with suppress(ray.exceptions.RayActorError):
        return bool(ray.get(station.sampler.hardware.remote()))
    return False


def _attempt(spec: TrialSpec, venue: Venue) -> Outcome:
    stations = ray.get(venue.board.lease.remote(spec.name, spec.nodes, venue.node_patience))
    if not stations:
        error = f"it needs {spec.nodes} node(s), and the cluster has had fewer for {venue.node_patience:g} s"
        return Outcome(TrialRecord.of(spec, 0, error=error, unfinished=True))
    try:
        print(f"{spec.name}: running on {', '.join(station.address for station in stations)}")
        for station in stations:
            station.sampler.begin.remote()
        crew = _ClusterCrew(spec, venue.board, stations)
        outcome = Conductor(spec, crew, crew.note).run()
        if not outcome.record.unfinished:
            try:
                nodes = ray.get([station.sampler.end.remote() for station in stations])
                outcome.record = outcome.record.model_copy(update={"nodes": nodes})
            except ray.exceptions.RayActorError:  # the ranks' errors, if any, were echoes of that
                error = "a node was lost during the trial"
                outcome = Outcome(TrialRecord.of(spec, outcome.record.seconds, error=error, unfinished=True))
                lost = [station.id for station in stations if not _answers(station)]
                ray.get([venue.board.remove.remote(node_id, error) for node_id in lost])
        return outcome
    finally:
        ray.get(venue.board.release.remote(spec.name))


def run_trial(spec: TrialSpec, venue: Venue) -> None:
    """Raises TrialFailed once a failure is on record, so that the dashboard shows the task as failed."""
    lock = (
        FileLock(f"{tempfile.gettempdir()}/feedbench-{os.getuid()}.lock") if venue.alone_on_machine else nullcontext()
    )
    with lock:
        for _ in range(_TRIES):
            outcome = _attempt(spec, venue)
            if not outcome.record.unfinished:
                break
            print(f"{spec.name}: {outcome.record.error}")
    print(outcome.record.log)
    for epoch, trace in outcome.traces.items():
        storage.write(f"{venue.run_folder}/profiles/{spec.cell.name}/epoch{epoch}.json", trace)
    save_trial(venue.run_folder, outcome.record)
    if outcome.record.error:
        raise TrialFailed(outcome.record.error)
