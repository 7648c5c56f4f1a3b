"""Runs that are timed by windows, within a budget, on an embedded Ray."""

import os
import shlex
from pathlib import Path

import pytest
from support import by_function, in_memory, kinds, own

import feedbench
from feedbench.actors.contracts.record import load_trial
from feedbench.actors.metrics import page_cache
from feedbench.analysis.report.commands import run_again

pytestmark = pytest.mark.usefixtures("ray_here")


def timed(names):
    return [own(name, "timed") for name in names.split()]


def test_a_huge_epoch_is_projected_from_windows_and_the_loser_stops_early():
    shape = {"samples": 5_000_000, "options": {"samples": 5_000_000}, "batch_size": 50, "num_workers": 0, "ranks": 2}
    results = feedbench.run(loader=timed("fast slow"), step="sleep:2", time_budget="60s", **shape)
    fast, slow = results.cells
    assert (fast["epoch_seconds"], slow["epoch_seconds"]) == pytest.approx((500, 2500), rel=0.05)
    assert fast["samples_per_sec"] == pytest.approx(5_000_000 / fast["epoch_seconds"])
    assert (fast["startup_sec"] >= 0.2, len(slow["repeats"]) <= 2) == (True, True)
    (advice,) = results.advice
    assert (advice.cell, advice.sure, "uneven ranks are unchecked" in advice.text) == (fast["name"], True, True)
    assert feedbench.main([*shlex.split(advice.audit_command)[1:], "--dry-run"]) == 0
    assert feedbench.report().advice == results.advice


def test_the_whole_epochs_audit_unseats_a_winner_that_loses_the_end():
    shape = {"samples": 12_000, "options": {"samples": 12_000}, "batch_size": 8, "num_workers": 0, "repeats": 1}
    results = feedbench.run(loader=timed("loses_the_end whole"), step="sleep:5", time_budget=90, **shape)
    cells = by_function(results.cells)
    assert (results.advice[0].cell, results.advice[0].audit_command) == (cells["whole"]["name"], None)
    assert "missing" not in cells["whole"]["checks_skipped"]
    assert kinds(cells["loses_the_end"]) == {"missing": "fail"}


@pytest.fixture
def own_files():
    Path("mine").mkdir()
    for number in range(64):
        Path(f"mine/{number}.bin").write_bytes(os.urandom(1 << 17))


@pytest.mark.long
def test_what_outgrows_memory_is_not_left_cached_for_the_next_trial(own_files, data_dir):
    usual = {"loader": timed("outgrows_memory"), "num_workers": 0, "repeats": 1, "step": "none"}
    prepared = feedbench.run(data_dir=data_dir, dataset="text", epochs=1, options={"room": [100, 10**9]}, **usual).cells
    assert [cell["cache"] for cell in prepared] == ["warm" if in_memory(data_dir) else "cold", "warm"]
    for room, is_cached in ((10**9, True), (10**6, in_memory("mine"))):
        feedbench.run(samples=64, time_budget=1, options={"room": room}, **usual)
        assert page_cache.resident_fraction(["mine/0.bin"]) == is_cached


@pytest.mark.long
def test_a_cold_cache_holds_for_a_users_own_files_in_every_epoch(own_files):
    shape = {"samples": 64, "epochs": 3, "repeats": 1, "cache": "cold"}
    results = feedbench.run(loader=timed("opens opens_in_c maps reads_nothing"), **shape)
    state = "warm" if in_memory("mine") else "cold"
    assert [cell["cache"] for cell in results.cells] == [state, state, state, None]
    assert all((cell["resident_fraction"] < 0.1) == (state == "cold") for cell in results.cells[:3])
    assert any("had no effect on" in note and "reads_nothing" in note for note in results.notes)


@pytest.mark.long
def test_a_gain_from_the_settings_is_not_put_down_to_the_format(data_dir):
    options = {"folder": str(data_dir.parent / "pictures")}
    shape = {"dataset": "images", "data_dir": data_dir, "batch_size": 8, "num_workers": 2, "step": "none", "repeats": 1}
    shape |= {"loader": [*timed("pictures"), "torch"], "options": options}
    unfair = feedbench.run(epochs=1, **shape)
    assert (
        unfair.advice[0].text.startswith("This run cannot tell whether to switch"),
        unfair.cells[1]["recommended"],
    ) == (True, False)
    results = feedbench.run(transform=own("transform", "timed"), time_budget=24, **shape)
    (advice,) = results.advice
    assert (advice.loader, "keep your files" in advice.text, advice.gains["format"]) == ("torch", True, 1)
    assert min(advice.gains["settings"], advice.gains["transform"]) > 1.2
    assert len(load_trial(results.folder, f"{advice.cell}-r0").ranks[0].epochs) > 2
    rejudged = feedbench.run(epochs=1, resume=True, stored_shuffled=True, **shape)
    assert (rejudged.folder, feedbench.report(unfair.folder).run.job["stored_shuffled"]) == (unfair.folder, True)
    again = shlex.split(run_again("run", unfair.run.job, unfair.folder))
    assert feedbench.main(again[1:]) == 0
    assert [cell["name"] for cell in feedbench.report().cells] == [cell["name"] for cell in unfair.cells]


def test_a_loader_that_slows_the_step_is_seen():
    shape = {"samples": 64, "batch_size": 2, "epochs": 1, "repeats": 1, "shuffle": False, "step": "forward"}
    busy, quiet = feedbench.run(
        loader=timed("with_a_busy_thread with_no_thread"), model=own("Model", "timed"), **shape
    ).cells
    assert busy["diagnosis"]["bound_by"] == "contention"
    assert busy["diagnosis"]["speedup_without_stall"] > 1.3 * quiet["diagnosis"]["speedup_without_stall"]
