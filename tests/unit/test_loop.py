"""The timed loop on a fake clock, and what is computed from its marks."""

from collections import UserDict, namedtuple
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import epoch_of

from feedbench.actors.measure.clocks import CudaClock, HostClock
from feedbench.actors.measure.loop import Loop, set_epoch
from feedbench.actors.measure.steps import NoStep
from feedbench.actors.probe.batches import IdLog
from feedbench.actors.probe.probe import Probe
from feedbench.analysis.stats.timing import timing

SECONDS = st.floats(0.001, 1)


class FakeTime(NoStep):
    def __init__(self, step_seconds):
        self.now, self._step_seconds = 1000.0, step_seconds
        self.clock = HostClock(lambda: self.now)

    def __call__(self, batch, arrived):
        self.now += self._step_seconds

    def loader(self, waits):
        for number, wait in enumerate(waits):
            self.now += wait
            yield [number]
        self.now += 99  # shutting down comes after the last step, so it is off the clock


@given(st.lists(SECONDS, min_size=1, max_size=20), SECONDS)
def test_time_and_stall_are_exact(waits, step):
    time = FakeTime(step)
    times = timing([Loop(Probe("id"), 100, time).epoch(time.loader(waits), 0)], in_lockstep=True)
    assert (times.seconds, times.stall_seconds) == pytest.approx((sum(waits) + step * len(waits), sum(waits)))
    assert (times.samples, times.first_batch_seconds) == (len(waits), pytest.approx(waits[0]))


def test_ranks_that_starve_in_turn_both_count_in_lockstep():
    def rank(waits):
        return epoch_of([[0]] * 4, wait=np.array(waits), step=4 - np.array(waits))

    ranks = [rank([3, 0, 3, 0]), rank([0, 3, 0, 3])]
    assert (timing(ranks, True).stall_seconds, timing(ranks, False).stall_seconds) == (12, 6)


def test_a_rank_with_no_batch_is_no_trouble():
    assert timing([epoch_of([[0]], wait=1, step=1), epoch_of([])], True).seconds == 2


def test_on_a_gpu_waiting_that_the_running_step_hides_is_no_stall(monkeypatch):
    """The device's clock is faked: an event is stamped when the work that was queued before it has ended."""
    world = SimpleNamespace(host=0.0, busy_until=0.0, syncs=0)

    class Event:
        def __init__(self, enable_timing):
            assert enable_timing

        def record(self):
            self.at = max(world.host, world.busy_until)

        def synchronize(self):
            world.syncs += 1

        def elapsed_time(self, later):
            return 1000 * (later.at - self.at)

    class Queued(NoStep):
        clock = CudaClock()

        def __call__(self, batch, arrived):
            world.busy_until = max(world.host, world.busy_until) + 1

    def loader():
        for wait in (2, 0.5, 0.5, 5):
            world.host += wait
            yield [0]

    monkeypatch.setattr(torch.cuda, "Event", Event)
    times = timing([Loop(Probe("id"), 100, Queued()).epoch(loader(), 0)], True)
    assert (times.stall_seconds, times.seconds, world.syncs) == (2 + 3, 9, 1)


def test_set_epoch_goes_to_the_loader_else_its_sampler_else_its_data_set():
    told = []

    def owner(name, **parts):
        return SimpleNamespace(set_epoch=lambda epoch: told.append(name), **parts)

    set_epoch(owner("loader", sampler=owner("sampler")), 1)
    set_epoch(SimpleNamespace(sampler=owner("sampler"), dataset=owner("dataset")), 1)
    set_epoch(SimpleNamespace(sampler=object(), dataset=owner("dataset")), 1)
    assert told == ["loader", "sampler", "dataset"]


X, IDS = torch.zeros(3, 5), torch.tensor([7, 8, 9])


@pytest.mark.parametrize(
    ("batch", "key", "expected"),
    [
        ({"x": X, "id": IDS}, "id", [7, 8, 9]),
        (UserDict(id=IDS.int()[:, None]), "id", [7, 8, 9]),
        ({"name": ("a", "b", "é")}, "name", [b"a", b"b", "é".encode()]),
        ([X, IDS], "1", [7, 8, 9]),
        ((X, IDS.numpy()), "-1", [7, 8, 9]),
        (namedtuple("Batch", "x id")(X, IDS), "id", [7, 8, 9]),
        (IDS, "id", [7, 8, 9]),
        ([7, 8, 9], "id", [7, 8, 9]),
        ([{"id": 7}, {"id": 8}, {"id": 1 << 40}], "id", [7, 8, 1 << 40]),
        ([X, IDS], "id", None),  # labels are not ids
        ({"meta": "x", "inner": {"x": X}}, "id", None),
        (X, "id", None),
        (["a", "b", "c"], "id", None),
    ],
)
def test_batches_of_any_shape(batch, key, expected):
    log = IdLog(key)
    assert log.add(batch) == 3
    assert (log.ids() if expected is None else log.ids().tolist()) == expected


def test_a_wrong_id_key_names_the_keys():
    with pytest.raises(LookupError, match="'x', 'index'"):
        IdLog("idx").add({"x": X, "index": IDS})
