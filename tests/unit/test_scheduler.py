"""The node broker and the trial runner, with no processes."""

import asyncio

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import epoch_of, own, rank_of

from feedbench.actors.contracts.job import Job
from feedbench.actors.runtime.counters import COUNTERS, PHASE
from feedbench.actors.runtime.messages import (
    Heartbeat,
    Lost,
    Measured,
    Phase,
    RankExited,
    RankPlacement,
    Result,
    Start,
    Stop,
)
from feedbench.actors.runtime.node_broker import NodeBroker, NodeSlot
from feedbench.actors.runtime.trial_runner import TrialRunner
from feedbench.orchestrator.cluster.capacity import Capacity
from feedbench.orchestrator.plan.plan import Plan


async def broker_of(nodes):
    broker, workers = NodeBroker(), []
    for node in map(str, range(nodes)):
        await broker.add(NodeSlot(node, node, None, workers=1, cpus=1))
        workers.append(asyncio.create_task(broker.next_command(node, 0)))
    await asyncio.sleep(0)
    return broker, workers


@given(st.lists(st.tuples(st.integers(1, 3), st.integers(0, 5)), min_size=1, max_size=8))
def test_trials_get_whole_nodes_in_turn_and_never_share_one(wishes):
    async def story():
        (broker, _workers), held, served = await broker_of(3), set(), []

        async def trial(number, nodes, turns):
            mine = {slot.id for slot in await broker.lease(str(number), nodes, 60)}
            assert (len(mine), mine & held) == (nodes, set())
            held.update(mine)
            served.append(number)
            for _ in range(turns):
                await asyncio.sleep(0)
            held.difference_update(mine)
            await broker.release(str(number))

        await asyncio.gather(*(trial(number, *wish) for number, wish in enumerate(wishes)))
        assert served == sorted(served)

    asyncio.run(story())


def test_a_lost_node_is_told_to_its_trial_and_a_trial_that_no_longer_fits_is_turned_away():
    async def story():
        broker, workers = await broker_of(2)
        await broker.lease("wide", 2, 60)
        await broker.remove("1", "it was lost")
        assert (await broker.events("wide", 1, None), await workers[1]) == ([Lost("it was lost")], None)
        await broker.release("wide")
        assert (await broker.lease("wide", 2, 0), len(await broker.lease("narrow", 1, 0))) == ([], 1)

    asyncio.run(story())


def test_a_dead_trials_nodes_are_freed_its_ranks_stopped_and_its_wait_ended():
    async def story():
        broker = NodeBroker()
        await broker.add(NodeSlot("node", "address", None, workers=1, cpus=1))
        worker = asyncio.create_task(broker.next_command("node", 0))
        assert await broker.lease("dead", 1, 1)
        await broker.command("dead", "node", 0, Start("stage", 0, *[None] * 5))
        await worker
        waiting = [asyncio.create_task(broker.lease(name, 1, 1)) for name in ("dead too", "next")]
        await asyncio.sleep(0)
        await broker.release("dead too")
        await broker.release("dead")
        assert await broker.next_command("node", 0) == Stop("stage", 0, "now")
        assert [len(slots) for slots in await asyncio.gather(*waiting)] == [0, 1]

    asyncio.run(asyncio.wait_for(story(), 60))


class ScriptedRanks:
    """Each rank answers its Start with the event that `answer(stage, rank)` gives."""

    node_ids, cpus_reserved = (), False

    def __init__(self, answer):
        self.answer, self.events, self.stops = answer, [], []

    def placement(self, rank, ranks):
        return RankPlacement()

    def meeting_point(self):
        return None

    def send(self, command):
        if isinstance(command, Start):
            self.events.append(self.answer(command.stage, command.rank))
        else:
            self.stops.append(command.manner)
            self.events.append(RankExited(command.stage, command.rank, f"log of {command.rank}"))

    def receive(self, timeout):
        events, self.events = self.events, []
        return events


def delivers(stage, rank):
    return Result(stage, rank, Measured(rank_of([epoch_of([[rank]])], rank), {}))


def echoes(stage, rank):
    return Result(stage, rank, error="the cause" if rank else "Connection closed by peer")


def hangs(stage, rank):
    counters = [0] * COUNTERS
    counters[PHASE] = Phase.BUILDING if rank else Phase.WAITING
    return Heartbeat(stage, rank, tuple(counters))


@pytest.mark.parametrize(
    ("answer", "error", "unfinished", "manner"),
    [
        (delivers, None, False, "gently"),
        (echoes, "rank 1: the cause", False, "now"),
        (
            hangs,
            "stalled: no progress for 0.01 s, with rank 1 building the loader. The record has the stacks",
            False,
            "with stacks",
        ),
        (lambda *_: Lost("it was lost"), "it was lost", True, "now"),
    ],
)
def test_every_trial_ends_with_its_cause_and_stops_all_its_ranks(answer, error, unfinished, manner):
    job = Job.build({"loader": own("sound"), "samples": 2, "ranks": 2, "stall_timeout": 0.01})
    plan, ranks = Plan(job, "run", Capacity(8, 0, 1 << 36, 1)), ScriptedRanks(answer)
    record = TrialRunner(plan.spec(plan.cells[0], 0, False), ranks).run().record
    assert (record.error, record.unfinished, ranks.stops) == (error, unfinished, [manner] * 2)
