"""When a window ends, and the epoch that follows from it, on a made-up clock."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import cell_of, epoch_of, rank_of, record_of

from feedbench.actors.contracts.record import Usage
from feedbench.actors.measure.window import Window
from feedbench.actors.metrics.host import read_host
from feedbench.actors.runtime.counters import COUNTERS, MARKS, SAMPLES
from feedbench.analysis.stats.timing import projected
from feedbench.analysis.stats.trials import summarise

BATCHES = 100_000


def through_a_window(periods, workers=2, memory=lambda seconds: 100):
    """The projected epoch over the true one, the window's seconds, and whether it settled."""
    times, counters, clock = np.cumsum(periods), [0] * COUNTERS, [0.0]
    window = Window(4, workers, 0, counters, lambda: True, bool, lambda: clock[0], lambda: memory(clock[0]))
    for taken, clock[0] in enumerate(times, 1):
        counters[MARKS], counters[SAMPLES] = 2 * taken, taken
        if window():
            break
    epoch = epoch_of(
        np.zeros((taken, 1), int),
        wait=periods[:taken],
        step=0,
        stopped="window",
        batches_before_window=window.batches_before,
    )
    return projected([epoch], len(periods), True).seconds / times[-1], clock[0], window.settled


def test_a_steady_loader_gets_the_shortest_window():
    assert through_a_window(np.full(BATCHES, 0.01)) == (pytest.approx(1), pytest.approx(4, abs=0.1), True)


def test_a_loader_is_not_warm_while_its_memory_grows():
    periods = np.where(np.arange(BATCHES) < 500, 0.012, 0.01)
    assert through_a_window(periods)[0] == pytest.approx(1.2, abs=0.01)
    assert through_a_window(periods, memory=lambda seconds: 100 + 20 * min(seconds, 6))[0] == pytest.approx(1, abs=0.01)
    assert through_a_window(periods, memory=lambda seconds: 2**seconds)[1] == pytest.approx(16, abs=0.3)


@given(st.integers(1, 300), st.floats(1.2, 4))
def test_a_queue_that_filled_before_the_first_batch_does_not_flatter_the_rate(queued, slower_than_the_step):
    made = np.arange(1, BATCHES + 1) * 0.01 * slower_than_the_step
    queued = min(queued, int(1.5 / 0.01 / slower_than_the_step))  # what a head start of 1.5 s can make
    steps = np.arange(BATCHES) * 0.01
    taken = np.maximum.accumulate(np.maximum(made, made[queued]) - steps) + steps
    assert through_a_window(np.diff(taken, prepend=0))[0] == pytest.approx(1, abs=0.05)


@given(st.integers(10, 150), st.floats(0.05, 1))
def test_a_window_spans_several_downloads(batches_in_a_shard, download_seconds):
    periods = np.where(np.arange(BATCHES) % batches_in_a_shard, 0.01, download_seconds)
    ratio, seconds, _ = through_a_window(periods)
    assert (ratio, seconds < 19) == (pytest.approx(1, abs=0.05), True)


@pytest.mark.parametrize("shards", [50, 160, 500])
def test_first_batches_that_download_every_shard_are_warm_up(shards):
    new_in_each_batch = shards * -np.diff((1 - 1 / shards) ** (64 * np.arange(BATCHES + 1)))
    ratio, _, _ = through_a_window(0.08 + 0.12 * np.round(new_in_each_batch))
    assert ratio == pytest.approx(1, abs=0.05)


@pytest.mark.parametrize(("fetched", "seconds"), [(0.1, 10 * 20 + 80_000 * 0.001), (0.001, 20_000)])
def test_a_window_that_was_all_download_is_projected_by_the_bytes(fetched, seconds):
    host = read_host([])
    usage = Usage(before=host, after=host, cpu_seconds=1, memory_bytes=1, fetched_bytes=int(fetched * 1e9))
    epoch = epoch_of(np.arange(80).reshape(10, 8), wait=2, step=0, stopped="window", usage=usage)
    rank = rank_of([epoch]).model_copy(update={"settled": False, "transform_alone_seconds": 0.001})
    record = record_of(
        cell_of("streaming", workers=1), 1, ranks=[rank], samples=80_000, data_bytes=10**9, window_seconds=4
    )
    assert summarise(record).figures["epoch_seconds"] == pytest.approx(seconds)


def test_a_rate_that_keeps_falling_is_not_called_settled():
    _, seconds, settled = through_a_window(np.linspace(0.001, 5, BATCHES))
    assert (seconds < 100, settled) == (True, False)


def test_the_projection_keeps_start_up_apart_and_takes_the_slowest_rank():
    def rank(period):
        return epoch_of(np.zeros((100, 4), int), wait=np.where(np.arange(100), period - 0.01, 3), step=0.01)

    whole = projected([rank(0.02), rank(0.04)], 80_000, in_lockstep=False)
    assert (whole.seconds, whole.first_batch_seconds) == (pytest.approx(3 + 400, abs=0.1), 3)
    assert whole.steady_samples / whole.steady_seconds == pytest.approx(200)
    assert whole.stall_seconds / whole.seconds == pytest.approx(303 / 403, abs=0.002)
