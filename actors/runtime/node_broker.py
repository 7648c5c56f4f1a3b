"""The actor through which trials lease nodes and talk to the Ray Train workers on them."""

import asyncio
import time
from collections import defaultdict
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from feedbench.actors.runtime.messages import Command, Event, Lost, Start, Stop

_START_SECONDS = 900  # for a node's workers, which may import from slow storage
_QUIET_SECONDS = 30


@dataclass
class NodeSlot:
    """A node with a warm worker group."""

    id: str
    address: str
    sampler: Any
    workers: int
    cpus: int
    ready: set[int] = field(default_factory=set)
    holder: str | None = None
    running: set[tuple[int, str, int]] = field(default_factory=set)  # the local_rank, stage and rank of each live rank

    @property
    def is_ready(self) -> bool:
        return len(self.ready) == self.workers


class NodeBroker:
    def __init__(self) -> None:
        self._slots: dict[str, NodeSlot] = {}
        self._commands: dict[tuple[str, int], asyncio.Queue[Command | None]] = defaultdict(asyncio.Queue)
        self._events: dict[str, asyncio.Queue[Event]] = {}
        self._busy: set[tuple[str, int]] = set()
        self._live: dict[str, Any] = {}
        self._changed = asyncio.Condition()
        self._short_since: dict[int, float] = {}  # kept, so that the trials after one that gave up do not wait again
        self._turn = asyncio.Lock()
        self._asking: set[str] = set()
        self._heard: dict[str, float] = {}  # when each trial last called
        self._messages: list[str] = []
        self._parcels: dict[str, bytes] = {}

    def __repr__(self) -> str:
        return "node-broker"

    async def _announce(self) -> None:
        async with self._changed:
            self._changed.notify_all()

    # For the driver.

    async def add(self, slot: NodeSlot) -> None:
        self._slots[slot.id] = slot
        await self._announce()

    async def remove(self, node_id: str, cause: str, lost: bool = True) -> None:
        """Send a node's workers home. A trial on it is told that the node is lost."""
        if slot := self._slots.pop(node_id, None):
            for local_rank in range(slot.workers):
                self._commands[node_id, local_rank].put_nowait(None)
                del self._commands[node_id, local_rank]  # a later group on this node must not find that
                if lost:
                    self._busy.discard((node_id, local_rank))
            if slot.holder:
                self._events[slot.holder].put_nowait(Lost(cause))

    async def close(self, patience: float) -> None:
        """Send all workers home, and wait until they have ended their ranks."""
        for node_id in list(self._slots):
            await self.remove(node_id, "the sweep was stopped", lost=False)
        with suppress(TimeoutError):
            async with self._changed, asyncio.timeout(patience):
                await self._changed.wait_for(lambda: not self._busy)

    async def first_workers(self, patience: float) -> None:
        """Returns once a node's workers have come, and so have begun to import the loaders."""
        with suppress(TimeoutError):
            async with self._changed, asyncio.timeout(patience):
                await self._changed.wait_for(lambda: any(slot.is_ready for slot in self._slots.values()))

    async def running(self) -> dict[str, tuple[list[str], Any]]:
        """For each trial that holds nodes, those nodes and what it last reported."""
        return {
            trial: (
                [slot.id for slot in self._slots.values() if slot.holder == trial],
                self._live.get(trial),
            )
            for trial in self._events
        }

    async def messages(self) -> list[str]:
        """What trials have had to tell the user since the last call."""
        taken, self._messages = self._messages, []
        return taken

    async def silent_seconds(self, trial: str) -> float:
        now = time.monotonic()
        return 0 if trial in self._asking else now - self._heard.setdefault(trial, now)

    async def keep(self, key: str, parcel: bytes) -> None:
        """A Tune trial's config and results are stored, so its secrets and its bulk travel this way."""
        self._parcels[key] = parcel

    async def take(self, key: str) -> bytes | None:
        return self._parcels.pop(key, None)

    # For the Train workers.

    async def next_command(self, node_id: str, local_rank: int) -> Command | None:
        """None means that the worker is to leave."""
        slot = self._slots.get(node_id)
        if not slot:
            return None
        if local_rank not in slot.ready:
            slot.ready.add(local_rank)
            self._busy.add((node_id, local_rank))
            await self._announce()
        return await self._commands[node_id, local_rank].get()

    async def leave(self, node_id: str, local_rank: int) -> None:
        self._busy.discard((node_id, local_rank))
        await self._announce()

    async def report(self, node_id: str, events: list[Event]) -> None:
        slot = self._slots.get(node_id)
        if slot and slot.holder:
            for event in events:
                self._events[slot.holder].put_nowait(event)

    # For the trials.

    async def tell(self, trial: str, message: str | None) -> None:
        """With no message, only a sign of life."""
        self._heard[trial] = time.monotonic()
        if message:
            self._messages.append(message)

    async def lease(self, trial: str, count: int, patience: float, only: str | None = None) -> list[NodeSlot]:
        """Whole nodes, first come first served. None, if for `patience` seconds there are too few even to wait for."""
        self._asking.add(trial)
        told, began = set[str](), time.monotonic()
        try:
            async with self._turn, self._changed:
                while trial in self._asking:  # until it is released, as a trial is whose task has been killed
                    present = [slot for slot in self._slots.values() if only in (None, slot.id)]
                    ready = [slot for slot in present if slot.is_ready]
                    if len(ready) >= count:
                        self._short_since.pop(count, None)
                        if len(free := [slot for slot in ready if not slot.holder]) >= count:
                            return self._grant(trial, free[:count])
                    else:
                        waited = time.monotonic() - self._short_since.setdefault(count, time.monotonic())
                        limit = patience if len(present) < count else max(patience, _START_SECONDS)
                        if waited >= limit:
                            break
                        reason = _shortage(len(present), count, limit, time.monotonic() - began)
                        if reason and reason not in told:
                            told.add(reason)
                            self._messages.append(reason)
                    with suppress(TimeoutError):
                        await asyncio.wait_for(self._changed.wait(), 1)
            return []
        finally:
            self._asking.discard(trial)
            self._heard[trial] = time.monotonic()

    def _grant(self, trial: str, slots: list[NodeSlot]) -> list[NodeSlot]:
        for slot in slots:
            slot.holder = trial
        self._events[trial] = asyncio.Queue()
        return slots

    async def release(self, trial: str) -> None:
        """The driver calls this too, for a trial that could not: its ranks must not run on beside the next."""
        for slot in self._slots.values():
            if slot.holder == trial:
                slot.holder = None
                while slot.running:
                    local_rank, stage, rank = slot.running.pop()
                    self._commands[slot.id, local_rank].put_nowait(Stop(stage, rank, "now"))
        self._asking.discard(trial)
        self._events.pop(trial, None)
        self._live.pop(trial, None)
        await self._announce()

    async def command(self, trial: str, node_id: str, local_rank: int, command: Command) -> None:
        if (slot := self._slots.get(node_id)) and slot.holder == trial:
            note = slot.running.add if isinstance(command, Start) else slot.running.discard
            note((local_rank, command.stage, command.rank))
            self._commands[node_id, local_rank].put_nowait(command)

    async def events(self, trial: str, timeout: float, live: Any) -> list[Event]:
        self._live[trial], self._heard[trial] = live, time.monotonic()
        queue = self._events[trial]
        try:
            first = await asyncio.wait_for(queue.get(), timeout)
        except TimeoutError:
            return []
        return [first, *(queue.get_nowait() for _ in range(queue.qsize()))]


def _shortage(present: int, needed: int, limit: float, waited: float) -> str | None:
    """What a lease is waiting for, once that is no longer the usual start of a sweep."""
    if present < needed and waited > 3:
        return f"A trial needs {needed} node(s), and {present} are left. Waiting up to {limit:g} s for more to join."
    if present >= needed and waited > _QUIET_SECONDS:
        return f"Waiting up to {limit:g} s for Ray Train's workers to start."
    return None
