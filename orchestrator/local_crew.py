"""Ranks on this machine, with no Ray, no leases and no samplers: all that an audit needs."""

from collections.abc import Iterator
from contextlib import contextmanager

from actors.contracts.record import TrialRecord
from actors.contracts.trial import TrialSpec
from actors.train.conductor import Conductor
from actors.train.launcher import Launcher
from actors.train.messages import Seat
from orchestrator.console import say


class LocalCrew:
    node_ids: tuple[str, ...] = ()
    cpus_reserved = False

    def __init__(self, launcher: Launcher) -> None:
        self.send, self.receive = launcher.send, launcher.receive
        self._ranks = 0

    def seat(self, rank: int) -> Seat:
        return Seat(0, rank, self._ranks)

    def meeting_point(self) -> None:
        return None

    def tell(self, message: str) -> None:
        say(message)

    def run(self, spec: TrialSpec) -> TrialRecord:
        self._ranks = spec.cell.ranks
        return Conductor(spec, self).run().record


@contextmanager
def local_crew(preload: list[str], environment: dict[str, str]) -> Iterator[LocalCrew]:
    launcher = Launcher(preload, environment)
    try:
        yield LocalCrew(launcher)
    finally:
        launcher.close()
