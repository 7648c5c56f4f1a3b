"""A watch's clocks and sums, on made-up times."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from feedbench.actors.contracts import watched
from feedbench.actors.contracts.secrets import without_secret_arguments
from feedbench.actors.modalities.recipe import Recipe
from feedbench.actors.prepare import sample
from feedbench.actors.probe.stages import StageSampler
from feedbench.actors.watch import timeline
from feedbench.actors.watch.timeline import BEGUN, ENDED, GpuClock, Timeline
from feedbench.analysis.watch.pace import pace_of


def rank(waits, steps):
    line, now = Timeline(), 0
    line.add(0, 0, BEGUN, True)
    for wait, step in zip(waits, steps, strict=True):
        line.add(now, now + wait, 8, True)
        now += wait + step
    line.add(now, now, ENDED, True)
    return watched.Timeline(**line.fields())


@given(st.integers(0, 999), st.integers(1, 4), st.booleans())
def test_the_stall_is_right_whether_or_not_the_ranks_wait_for_each_other(seed, ranks, in_lockstep):
    rng = np.random.default_rng(seed)
    waits = rng.exponential(0.02, (ranks, 200)) * (rng.random((ranks, 200)) < 0.3)
    waits[:, :3] = 0
    steps = 0.01 + (waits.max(axis=0) - waits) * in_lockstep
    pace = pace_of(list(map(rank, waits, steps)))
    assert pace.stall_seconds == pytest.approx((waits + steps).sum(axis=1).max() - 2, rel=1e-3)
    assert pace.step_seconds == pytest.approx(0.01, rel=1e-3)


def test_compiling_in_the_first_step_does_not_hide_the_stall():
    pace = pace_of([rank([0.01] * 50, [60] + [0.01] * 49)])
    assert (pace.stall_seconds / pace.seconds, pace.warm_up_seconds) == pytest.approx((0.5, 59.99), rel=1e-3)


def test_the_totals_go_on_where_the_series_ends(monkeypatch):
    monkeypatch.setattr(timeline, "_MOST_BATCHES", 100)
    line = rank([0] * 100 + [0.02] * 900, [0.01] * 1000)
    assert (len(line.waits), pace_of([line]).stall_seconds) == (100, pytest.approx(18))


def test_the_hosts_wait_behind_queued_steps_is_no_stall_and_the_host_never_waits_for_the_gpu(monkeypatch):
    time = SimpleNamespace(host=0.0, gpu_free=0.0)

    class Event:
        def __init__(self, enable_timing):
            pass

        def record(self, stream):
            self.at = max(time.host, time.gpu_free)

        def query(self):
            return self.at <= time.host

        def elapsed_time(self, later):
            assert later.query()
            return 1000 * (later.at - self.at)

    for name, fake in {"Event": Event, "default_stream": bool, "is_current_stream_capturing": bool}.items():
        monkeypatch.setattr(torch.cuda, name, fake)

    def stall(loading):
        clock, line = GpuClock(0), Timeline()
        clock.add(line, clock.mark(), BEGUN, True)
        for _ in range(100):
            asked = clock.mark()
            time.host += loading
            clock.add(line, asked, 8, True)
            time.gpu_free = max(time.gpu_free, time.host) + 0.04
        time.host = max(time.host, time.gpu_free)
        clock.read()
        pace = pace_of([watched.Timeline(**line.fields())])
        return pace.stall_seconds / pace.seconds

    assert (stall(0.03), stall(0.08)) == pytest.approx((0, 0.5), abs=0.01)


@pytest.mark.parametrize(
    "secret",
    ["--hf-token s3cr", "--password=s3cr", "logger.wandb.api_key=s3cr", "--wandb_key s3cr", "s3://me:s3cr@host/x"],
)
def test_secrets_among_a_scripts_arguments(secret):
    plain = ["train.py", "--text-key", "body", "--pad-token", "<p>", "--use-auth-token", "--lr", "0.1"]
    shown = without_secret_arguments([*plain, *secret.split()])
    assert (shown[: len(plain)], "s3cr" in " ".join(shown)) == (plain, False)


def test_a_start_that_comes_once_is_told_apart():
    pace = pace_of([rank([5] + [0.01] * 49, [0.01] * 50)])
    assert (pace.once_seconds, pace.going_seconds) == pytest.approx((4.98, 1.01), abs=0.01)


def test_a_recipes_work_is_not_taken_for_reading():
    from torchvision import transforms as steps

    recipe, picture = (
        Recipe(steps.Compose([steps.RandomResizedCrop(224), steps.ToTensor()])),
        sample.picture(0, 375, 500),
    )
    sampler = StageSampler()
    sampler.wrap(lambda *_: [recipe(picture) for _ in range(200)])(None, None)
    sampler.is_over = True
    assert {name for name, _, _ in sampler.seconds()} >= {"decoding", "Recipe"}
