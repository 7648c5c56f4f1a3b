"""The actor through which trials lease nodes and talk to the Ray Train workers on them."""

import asyncio
from collections import defaultdict
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from actors.train.messages import Command, Event, Lost


@dataclass
class Station:
    """A node with a warm worker group."""

    id: str
    address: str
    sampler: Any
    workers: int
    ready: set[int] = field(default_factory=set)
    holder: str | None = None


class Switchboard:
    def __init__(self) -> None:
        self._stations: dict[str, Station] = {}
        self._commands: dict[tuple[str, int], asyncio.Queue[Command | None]] = defaultdict(asyncio.Queue)
        self._events: dict[str, asyncio.Queue[Event]] = {}
        self._busy: set[tuple[str, int]] = set()
        self._live: dict[str, Any] = {}
        self._changed = asyncio.Condition()
        self._short_since: dict[int, float] = {}  # kept, so that the trials after one that gave up do not wait again
        self._turn = asyncio.Lock()

    def __repr__(self) -> str:
        return "switchboard"

    async def _announce(self) -> None:
        async with self._changed:
            self._changed.notify_all()

    # For the driver.

    async def add(self, station: Station) -> None:
        self._stations[station.id] = station

    async def remove(self, node_id: str, cause: str, lost: bool = True) -> None:
        """Send a node's workers home. A trial on it is told that the node is lost."""
        if station := self._stations.pop(node_id, None):
            for seat in range(station.workers):
                self._commands[node_id, seat].put_nowait(None)
                del self._commands[node_id, seat]  # a later group on this node must not find that
                if lost:
                    self._busy.discard((node_id, seat))
            if station.holder:
                self._events[station.holder].put_nowait(Lost(cause))

    async def close(self, patience: float) -> None:
        """Send all workers home, and wait until they have ended their ranks."""
        for node_id in list(self._stations):
            await self.remove(node_id, "the sweep was stopped", lost=False)
        with suppress(TimeoutError):
            async with self._changed, asyncio.timeout(patience):
                await self._changed.wait_for(lambda: not self._busy)

    async def running(self) -> dict[str, tuple[list[str], Any]]:
        """For each trial that holds nodes, those nodes and what it last reported."""
        return {
            trial: (
                [station.id for station in self._stations.values() if station.holder == trial],
                self._live.get(trial),
            )
            for trial in self._events
        }

    # For the Train workers.

    async def next_command(self, node_id: str, seat: int) -> Command | None:
        """None means that the worker is to leave."""
        station = self._stations.get(node_id)
        if not station:
            return None
        if seat not in station.ready:
            station.ready.add(seat)
            self._busy.add((node_id, seat))
            await self._announce()
        return await self._commands[node_id, seat].get()

    async def leave(self, node_id: str, seat: int) -> None:
        self._busy.discard((node_id, seat))
        await self._announce()

    async def report(self, node_id: str, events: list[Event]) -> None:
        station = self._stations.get(node_id)
        if station and station.holder:
            for event in events:
                self._events[station.holder].put_nowait(event)

    # For the trials.

    async def lease(self, trial: str, count: int, patience: float) -> list[Station]:
        """Whole nodes, first come first served. None, if for `patience` seconds there are too few even to wait for."""

        def free() -> list[Station]:
            return [s for s in self._stations.values() if not s.holder and len(s.ready) == s.workers]

        clock = asyncio.get_running_loop().time
        async with self._turn, self._changed:
            while len(free()) < count:
                if sum(len(s.ready) == s.workers for s in self._stations.values()) >= count:
                    self._short_since.pop(count, None)
                elif clock() - self._short_since.setdefault(count, clock()) >= patience:
                    return []
                try:
                    await asyncio.wait_for(self._changed.wait(), 1)
                except TimeoutError:
                    continue
            self._short_since.pop(count, None)
            leased = free()[:count]
            for station in leased:
                station.holder = trial
            self._events[trial] = asyncio.Queue()
            return leased

    async def release(self, trial: str) -> None:
        for station in self._stations.values():
            if station.holder == trial:
                station.holder = None
        self._events.pop(trial, None)
        self._live.pop(trial, None)
        await self._announce()

    async def command(self, node_id: str, seat: int, command: Command) -> None:
        if node_id in self._stations:
            self._commands[node_id, seat].put_nowait(command)

    async def events(self, trial: str, timeout: float, live: Any) -> list[Event]:
        self._live[trial] = live
        queue = self._events[trial]
        try:
            first = await asyncio.wait_for(queue.get(), timeout)
        except TimeoutError:
            return []
        return [first, *(queue.get_nowait() for _ in range(queue.qsize()))]
