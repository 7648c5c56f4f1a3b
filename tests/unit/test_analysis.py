"""Ranking, the regression gate and the tuner's search, on seeded records."""

import json
from pathlib import Path

import numpy as np
import pytest
from support import cell_of, cli, epoch_of, rank_of, record_of, save_run

import feedbench
from benchmarks import simulate
from feedbench.actors.contracts.record import Fetching
from feedbench.analysis.stats.compare import judge
from feedbench.analysis.stats.statistics import interval


def run(rates, folder="results/raw", **more):
    records = [
        record_of(cell_of(loader), rate, repeat) for loader, each in rates.items() for repeat, rate in enumerate(each)
    ]
    return save_run(folder, records + more.pop("also", []), **more)


def cells():
    return {cell["loader"]: cell for cell in feedbench.report().cells}


def test_a_cell_is_its_median_repeat_and_ties_share_a_place():
    run({"a": [1000, 1030, 970], "b": [990, 1020, 960], "c": [500, 510, 490]})
    found = cells()
    assert found["a"]["samples_per_sec"] == pytest.approx(1000)
    assert found["a"]["interval"][0] < 970 < 1030 < found["a"]["interval"][1]
    assert [(cell["place"], cell["tied_with_fastest"]) for cell in found.values()] == [(1, True), (1, True), (3, False)]
    assert found["a"]["accelerator_util_pct"] == pytest.approx(75)
    assert found["a"]["diagnosis"]["speedup_without_stall"] == pytest.approx(4 / 3)


@pytest.mark.parametrize(("collating", "bound"), [(0.9, "hand-over"), (0.1, "reading")])
def test_a_built_in_loaders_copy_into_shared_memory_is_not_called_reading(collating, bound):
    whole = {"processes": 1, "in_rank": False, "batches": 100, "seconds": 1, "cpu_seconds": 1, "queued_seconds": 0}
    fetching = Fetching(**whole, collate_seconds=collating)
    epoch = epoch_of(np.arange(800).reshape(100, 8), wait=0.009, step=0.001, fetching=fetching)
    rank = rank_of([epoch]).model_copy(update={"transform_alone_seconds": 0.1 / 800})
    save_run("results/raw", [record_of(cell_of("hf"), 800, batches=100, ranks=[rank])])
    diagnosis = cells()["hf"]["diagnosis"]
    assert diagnosis["bound_by"] == bound
    assert diagnosis["hand_over_share"] == pytest.approx(collating - 0.1, abs=1e-6)


def test_workers_that_idle_behind_a_full_queue_are_not_blamed_on_the_hand_over():
    fetching = Fetching(processes=2, in_rank=False, batches=100, seconds=1.2, cpu_seconds=0.1, queued_seconds=0)
    waits = np.where(np.arange(100) == 50, 1, 1e-6)  # one slow read among quick ones
    epoch = epoch_of(np.arange(800).reshape(100, 8), wait=waits, step=0.03, fetching=fetching)
    save_run("results/raw", [record_of(cell_of("mine.py:make"), 200, batches=100, ranks=[rank_of([epoch])])])
    assert cells()["mine.py:make"]["diagnosis"]["bound_by"] == "reading"


def test_bad_short_and_failed_cells_are_shown_but_never_recommended():
    also = [
        record_of(cell_of("repeats"), 9000, twice=True),
        record_of(cell_of("crashes"), 9000),
        record_of(cell_of("crashes"), 9000, repeat=1, error="boom", ranks=[]),
        record_of(cell_of("short"), 9000, batches=4),
    ]
    cut = [epoch.model_copy(update={"stopped": "max_batches"}) for epoch in also[3].ranks[0].epochs]
    also[3] = also[3].model_copy(update={"ranks": [also[3].ranks[0].model_copy(update={"epochs": cut})]})
    run({"sound": [100, 101], "noisy": [10, 30]}, also=also)
    found = cells()
    assert [name for name, cell in found.items() if cell["recommended"]] == ["sound"]
    assert found["repeats"]["unique_samples_per_sec"] == pytest.approx(4500)
    assert (found["crashes"]["status"], found["crashes"]["samples_per_sec"]) == ("failed", None)
    assert ("short" in found["short"]["marks"], found["short"]["place"], found["noisy"]["marks"]) == (
        True,
        None,
        ["noisy"],
    )


def test_our_own_loader_is_marked_and_the_best_other_is_named():
    run({"arrow": [900, 901], "hf": [500, 501], "ray": [100, 101]})
    text = feedbench.report().advice[0].text
    assert text.startswith("Use arrow (ours)")
    assert "The best other loader is hf" in text


def test_other_hardware_is_never_pooled_and_scaling_is_per_rank():
    also = [record_of(cell_of("a"), 300, 1, cpu="Other"), record_of(cell_of("a", ranks=2), 150)]
    run({"a": [100]}, also=also)
    found = feedbench.report().cells
    assert [round(cell["samples_per_sec"]) for cell in found] == [100, 300, 150]
    assert [cell["scaling_efficiency"] for cell in found] == [1, None, pytest.approx(0.75)]


def test_intervals_cover_the_truth_95_times_in_100():
    draws = np.exp(np.random.default_rng(0).normal(0, 0.05, (2000, 3)))
    assert 0.93 < np.mean([low < 1 < high for low, high in map(interval, draws.tolist())]) < 0.97


def test_identical_cells_are_seldom_called_different_and_real_gaps_are_found():
    assert simulate.false_alarms(groups=3, loaders=6, repeats=3, rounds=200) <= 0.05
    assert simulate.gaps_found(groups=3, loaders=6, rounds=200) >= 0.9
    rng = np.random.default_rng(0)
    grids = np.exp(rng.normal(0, 0.05, (200, 9, 2, 3))).tolist()
    assert np.mean([any(outcome in ("slower", "faster") for outcome, _ in judge(grid)) for grid in grids]) <= 0.05


def test_the_search_lands_near_the_best_in_a_fraction_of_the_time():
    gaps, shares = zip(*(simulate.tune(seed) for seed in range(20)), strict=True)
    assert np.mean(np.array(gaps) <= 0.05) >= 0.85
    assert np.mean(shares) <= 0.3


@pytest.mark.parametrize(
    ("new", "status", "expected"),
    [
        ({"rates": {"a": [101, 99, 100]}}, 0, "No regression"),
        ({"rates": {"a": [70, 71, 69]}, "versions": {"torch": "9"}}, 1, "torch 2.14.1 -> 9"),
        ({"rates": {"a": [98]}}, 0, "cannot tell"),
        ({"rates": {"a": [35]}}, 2, "a loss was measured"),
        ({"rates": {"a": [50, 90, 120]}}, 2, "a loss was measured"),
        ({"rates": {"a": [100, 101, 99]}, "epochs": None}, 2, "the timing was by epochs and is by windows"),
        ({"rates": {"a": [30, 100, 300]}}, 0, "some cells cannot tell"),
        (
            {"rates": {"a": [100, 100]}, "also": [record_of(cell_of("a"), 200, 2, twice=True)]},
            1,
            "new fail missing",
        ),
        ({"rates": {}, "also": [record_of(cell_of("a"), 1, error="boom", ranks=[])]}, 1, "boom"),
        ({"rates": {"a": [70, 71, 69]}, "step": "none"}, 2, "step was sleep:5 and is none"),
        ({"rates": {}, "also": [record_of(cell_of("a"), 1, cpu="Other")]}, 2, "the hardware was"),
        ({"rates": {"b": [100]}}, 2, "no cell in common"),
    ],
)
def test_compare(capsys, new, status, expected):
    run({"a": [100, 101, 99]}, "old")
    run(folder="new", **new)
    assert feedbench.main(["compare", "old", "new"]) == status
    assert expected in " ".join("".join(capsys.readouterr()).split())


def test_compare_lets_pass_the_loss_that_it_is_told_to():
    old, new = run({"a": [100, 101, 99]}, "old"), run({"a": [90, 91, 89]}, "new")
    assert [feedbench.main(["compare", old, new, *more]) for more in ([], ["--max-loss", "15%"])] == [1, 0]


def test_a_record_that_is_damaged_or_from_the_future_is_named():
    (trial,) = Path(run({"a": [100]}), "trials").glob("*.json")
    trial.write_text(json.dumps(json.loads(trial.read_text()) | {"version": 99}))
    assert "newer feedbench" in cli("report").stderr
    trial.write_text("{")
    assert f"{trial.name} is damaged" in cli("report").stderr


def test_compare_does_not_call_another_option_a_regression():
    def run(name, rate, **options):
        cell = cell_of("hf").model_copy(update={"options": options})
        return save_run(name, [record_of(cell, rate + repeat, repeat) for repeat in range(3)])

    old = run("old", 1000, shuffle_buffer=10)
    with pytest.raises(feedbench.UsageError, match="the option shuffle_buffer was 10 and is 9000"):
        feedbench.compare(old, run("changed", 500, shuffle_buffer=9000))
    assert feedbench.compare(old, run("upgraded", 500, shuffle_buffer=10, new_in_this_release=True)).regressed


def test_compare_fails_the_gate_where_one_cell_of_two_differs():
    for name, size in (("old", 10), ("new", 9000)):
        cells = cell_of("hf").model_copy(update={"options": {"shuffle_buffer": size}}), cell_of("arrow")
        save_run(name, [record_of(cell, 1000 + repeat, repeat) for cell in cells for repeat in range(3)])
    assert [feedbench.main(["compare", "old", other]) for other in ("new", "old")] == [2, 0]
