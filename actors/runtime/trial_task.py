"""One trial on a cluster: lease nodes, run the ranks, collect the samplers' readings, store the record."""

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

from feedbench.actors.contracts import storage
from feedbench.actors.contracts.record import TrialRecord, save_trial
from feedbench.actors.contracts.trial import TrialSpec
from feedbench.actors.loaders import BUILT_IN
from feedbench.actors.runtime.counters import USES_RAY
from feedbench.actors.runtime.cpu_reserver import DRAIN_SECONDS
from feedbench.actors.runtime.messages import Command, Event, Heartbeat, RankPlacement
from feedbench.actors.runtime.node_broker import NodeSlot
from feedbench.actors.runtime.trial_runner import STALLED, Outcome, TrialFailed, TrialRunner

_TRIES = 3
_ANSWER_SECONDS = 60  # for a node's sampler
_RETURN_SECONDS = 10  # for the tasks of a loader that has ended to give back the CPUs that it was lent
_MACHINE_SECONDS = 6 * 3600  # for another run's trials, which end or stall by themselves unless it is suspended
_NO_ANSWER = (ray.exceptions.RayActorError, ray.exceptions.GetTimeoutError)


@dataclass(frozen=True)
class SweepContext:
    """What all trials of a sweep share."""

    broker: Any
    reserver: Any  # None on an embedded Ray, which has no other jobs, but knows nothing of another on its machine
    node_patience: float


def free_port(address: str) -> int:
    with socket.create_server((address, 0)) as listener:
        return listener.getsockname()[1]


class _ClusterRanks:
    def __init__(self, spec: TrialSpec, context: SweepContext, slots: list[NodeSlot]) -> None:
        self._name, self._broker, self._reserver, self._slots = spec.name, context.broker, context.reserver, slots
        self._ranks = spec.cell.ranks
        self.node_ids = tuple(slot.id for slot in slots)
        self.cpus_reserved = False
        self.live: tuple[float, list[Heartbeat]] | None = None

    def placement(self, rank: int, ranks: int) -> RankPlacement:
        node, local_rank = divmod(rank, per_node := ranks // len(self._slots))
        return RankPlacement(node, local_rank, per_node, self._slots[node].address)

    def meeting_point(self) -> tuple[str, int] | None:
        if len(self._slots) == 1:
            return None
        first = self._slots[0]
        with suppress(*_NO_ANSWER):  # the driver will report the node as lost
            return first.address, ray.get(first.sampler.call.remote(free_port, first.address), timeout=_ANSWER_SECONDS)
        return first.address, 0

    def send(self, command: Command) -> None:
        placement = self.placement(command.rank, self._ranks)
        ray.get(self._broker.command.remote(self._name, self.node_ids[placement.node], placement.local_rank, command))

    def receive(self, timeout: float) -> list[Event]:
        return ray.get(self._broker.events.remote(self._name, timeout, self.live))

    def tell(self, message: str) -> None:
        self._broker.tell.remote(self._name, message)

    def note(self, heartbeats: list[Heartbeat]) -> None:
        self.live = time.monotonic(), heartbeats
        if any(heartbeat.counters[USES_RAY] for heartbeat in heartbeats):
            self.lend_cpus()

    def clear_nodes(self) -> None:
        for slot in self._slots if self._reserver else ():
            if ray.get(self._reserver.is_worth_waiting.remote(slot.id, slot.cpus)):
                self.tell(f"Another job has tasks on {slot.address}. Waiting up to {DRAIN_SECONDS} s for them to end.")
                ray.get(self._reserver.wait.remote(slot.id, slot.cpus))

    def reserve_cpus(self, patience: float) -> float:
        """Returns how many other jobs hold."""
        if not self._reserver:
            return 0
        self.cpus_reserved = True
        return sum(ray.get([self._reserver.reserve.remote(s.id, s.cpus, patience) for s in self._slots]))

    def lend_cpus(self) -> None:
        if self.cpus_reserved:
            self.cpus_reserved = False
            ray.get(self._reserver.give_back.remote(self.node_ids))


def _answers(slot: NodeSlot) -> bool:
    with suppress(*_NO_ANSWER):
        return bool(ray.get(slot.sampler.hardware.remote(), timeout=5))
    return False


def _unfinished(spec: TrialSpec, seconds: float, error: str) -> Outcome:
    return Outcome(TrialRecord.of(spec, seconds, error=error, unfinished=True))


def _attempt(spec: TrialSpec, context: SweepContext, slots: list[NodeSlot]) -> Outcome:
    print(f"{spec.name}: running on {', '.join(slot.address for slot in slots)}")
    transport = _ClusterRanks(spec, context, slots)
    transport.clear_nodes()
    foreign_cpus = transport.reserve_cpus(0)
    if (built_in := BUILT_IN.get(spec.cell.loader)) and built_in.needs_ray:
        transport.lend_cpus()
    for slot in slots:
        slot.sampler.begin.remote()
    outcome = TrialRunner(spec, transport, transport.note).run()
    if outcome.record.unfinished:
        return outcome
    try:
        nodes = ray.get([slot.sampler.end.remote() for slot in slots], timeout=_ANSWER_SECONDS)
    except _NO_ANSWER:  # the ranks' errors, if any, were echoes of that
        error = "a node was lost during the trial"
        ray.get([context.broker.remove.remote(slot.id, error) for slot in slots if not _answers(slot)])
        return _unfinished(spec, outcome.record.seconds, error)
    was_lent = not transport.cpus_reserved
    foreign_cpus = max(foreign_cpus, transport.reserve_cpus(_RETURN_SECONDS if was_lent else 0))
    update: dict[str, Any] = {"nodes": nodes, "foreign_cpus": foreign_cpus}
    if was_lent and foreign_cpus and (outcome.record.error or "").startswith(STALLED):
        error = f"it stalled while another job held {foreign_cpus:g} of the CPUs that its Ray tasks need"
        update |= {"error": error, "unfinished": True}
    outcome.record = outcome.record.model_copy(update=update)
    return outcome


def run_on_leased_nodes(spec: TrialSpec, context: SweepContext, only_node: str | None = None) -> Outcome:
    """Run a trial on nodes of its own, and again if one of them is lost."""
    lost = ""
    for _ in range(_TRIES):
        slots = ray.get(context.broker.lease.remote(spec.name, spec.nodes, context.node_patience, only_node))
        if not slots:
            return _unfinished(spec, 0, f"{lost}the cluster has fewer than the {spec.nodes} node(s) that it needs")
        try:
            outcome = _attempt(spec, context, slots)
        finally:
            ray.get(context.broker.release.remote(spec.name))
        if not outcome.record.unfinished or outcome.record.foreign_cpus:
            break
        lost = f"{outcome.record.error}, and "
        print(f"{spec.name}: {outcome.record.error}")
    return outcome


@contextmanager
def _alone_on_machine(spec: TrialSpec, context: SweepContext) -> Iterator[None]:
    lock = FileLock(f"{tempfile.gettempdir()}/feedbench-{os.getuid()}.lock")
    message: str | None = f"{spec.cell.name}: waiting for a trial of another feedbench run on this machine to end."
    deadline = time.monotonic() + _MACHINE_SECONDS
    while not context.reserver and not lock.is_locked:
        try:
            lock.acquire(timeout=5)
        except Timeout:
            if time.monotonic() > deadline:
                raise
            context.broker.tell.remote(spec.name, message)
            message = None
    try:
        yield
    finally:
        lock.release()


def run_trial(spec: TrialSpec, context: SweepContext, run_folder: str) -> None:
    """Raises TrialFailed once a failure is on record, so that the dashboard shows the task as failed."""
    with _alone_on_machine(spec, context):
        outcome = run_on_leased_nodes(spec, context)
    print(outcome.record.log)
    for epoch, trace in outcome.traces.items():
        storage.write(f"{run_folder}/profiles/{spec.cell.name}/epoch{epoch}.json", trace)
    save_trial(run_folder, outcome.record)
    if outcome.record.error:
        raise TrialFailed(outcome.record.error)
