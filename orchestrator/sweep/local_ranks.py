"""Ranks on this machine, with no Ray, no leases and no samplers: all that an audit needs."""

from collections.abc import Iterator
from contextlib import contextmanager

from feedbench.actors.contracts.record import TrialRecord
from feedbench.actors.contracts.trial import TrialSpec
from feedbench.actors.runtime.launcher import Launcher
from feedbench.actors.runtime.messages import RankPlacement
from feedbench.actors.runtime.trial_runner import TrialRunner
from feedbench.orchestrator.console import say


class LocalRanks:
    node_ids: tuple[str, ...] = ()
    cpus_reserved = False

    def __init__(self, launcher: Launcher) -> None:
        self.send, self.receive = launcher.send, launcher.receive

    def placement(self, rank: int, ranks: int) -> RankPlacement:
        return RankPlacement(0, rank, ranks)

    def meeting_point(self) -> None:
        return None

    def tell(self, message: str) -> None:
        say(message)

    def run(self, spec: TrialSpec) -> TrialRecord:
        return TrialRunner(spec, self).run().record


@contextmanager
def local_ranks(preload: list[str], environment: dict[str, str]) -> Iterator[LocalRanks]:
    launcher = Launcher(preload, environment)
    try:
        yield LocalRanks(launcher)
    finally:
        launcher.close()
