"""The rule that chooses, and every claim that the answer makes, on seeded records."""

import json
import re
import tempfile

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import cell_of, epoch_of, rank_of, record_of, save_run

import feedbench
from benchmarks import simulate
from feedbench.actors.contracts.job import Job, Step
from feedbench.actors.contracts.record import Fetching, Usage, Work
from feedbench.actors.metrics.host import read_host
from feedbench.orchestrator.cluster.capacity import Capacity
from feedbench.orchestrator.plan.plan import Plan

HOST = read_host([])
OURS = Work(used_transform=True, formats=["litdata"], dtype="uint8", shape=[3, 224, 224])
THEIRS = Work(used_transform=False, formats=[], dtype="uint8", shape=[3, 224, 224])


def repeats(loader, rates, cpu=1, memory=1, in_order=False, rounds=None, rank=None, epoch=None, more=None, **shape):
    """`in_order` keeps neighbours together, in a new order in each epoch."""
    records = []
    for repeat, rate in zip(rounds or range(len(rates)), rates, strict=True):
        record = record_of(cell_of(loader, **shape), rate, repeat, **more or {})
        usage = Usage(before=HOST, after=HOST, cpu_seconds=cpu * record.samples / 1e3, memory_bytes=int(memory * 1e9))
        epochs = []
        for number, each in enumerate(record.ranks[0].epochs):
            ids = np.roll(np.arange(record.samples), number * record.cell.batch_size) if in_order else each.ids
            epochs.append(each.model_copy(update={"usage": usage, "ids": ids} | (epoch or {})))
        ranks = [record.ranks[0].model_copy(update={"epochs": epochs} | (rank or {}))]
        records.append(record.model_copy(update={"ranks": ranks}))
    return records


def answer(*cells, **job):
    return feedbench.report(save_run(tempfile.mkdtemp(dir="."), [each for cell in cells for each in cell], **job))


@pytest.mark.parametrize(
    ("rates", "costs", "winner"),
    [
        ([99, 102, 96], {"cpu": 0.5}, "b"),
        ([99, 102, 96], {"cpu": 0.95}, "a"),
        ([99, 102, 96], {"memory": 0.5}, "b"),
        ([99, 102, 96], {"memory": 0.5, "cpu": 1.5}, "a"),
        ([99, 102, 96], {"workers": 1}, "b"),
        ([95, 98, 92], {"cpu": 0.5}, "a"),
        ([40, 130, 60], {"cpu": 0.1}, "a"),
    ],
)
def test_the_cheaper_wins_only_within_3_percent_and_for_a_real_saving(rates, costs, winner):
    assert answer(repeats("a", [100, 103, 97]), repeats("b", rates, **costs)).advice[0].loader == winner


def test_a_cell_that_ran_only_in_a_fast_round_gains_nothing_by_it():
    results = answer(
        repeats("a", [200, 199, 100, 101, 99]), repeats("b", [160, 161]), repeats("c", [180, 180, 90, 90, 90])
    )
    assert (results.advice[0].loader, results.advice[0].sure) == ("a", True)
    assert "The median of b with 2 workers is higher, but round for round it is the slower" in results.advice[0].text


def test_doubt_comes_first_and_the_repeats_that_it_asks_for_settle_it():
    a, b = [100, 112, 94], [103, 92, 99]
    (advice,) = answer(repeats("a", a), repeats("b", b), repeats=3).advice
    assert (advice.sure, advice.text.startswith("This run cannot tell")) == (False, True)
    times = int(re.search(r"--repeats (\d+)", advice.text)[1]) // 3
    assert answer(repeats("a", a * times), repeats("b", b * times)).advice[0].sure


def test_a_faster_loader_below_the_floor_is_named_with_what_admits_it():
    cells = repeats("a", [100, 101]), repeats("b", [200, 201], in_order=True)
    (advice,) = answer(*cells).advice
    assert (advice.loader, "At 200 samples/s, b with 2 workers is faster" in advice.text) == ("a", True)
    score = float(re.search(r"--stored-shuffled admits it.*--min-shuffle-score ([\d.]*\d)", advice.text)[1])
    for admitting in ({"stored_shuffled": True}, {"min_shuffle_score": score}):
        assert answer(*cells, **admitting).advice[0].loader == "b"


@pytest.mark.parametrize(("late_wait", "winner"), [(0.2, "steady"), (0.02, "late")])
def test_a_whole_epoch_that_belies_its_windows_sets_the_rate(late_wait, winner):
    def window(name, rate):
        return repeats(
            name, [rate] * 3, epoch={"stopped": "window"}, more={"epochs": 1, "samples": 800, "window_seconds": 1}
        )

    whole = epoch_of(
        np.random.default_rng(0).permutation(800).reshape(100, 8), wait=np.repeat([0.02, late_wait], [75, 25]), step=0
    )
    audit = record_of(cell_of("late"), 1, batches=100, probe="audit", ranks=[rank_of([whole])])
    results = answer(window("steady", 200), window("late", 400), [audit])
    assert (results.advice[0].loader, "slows-later" in results.cells[1]["marks"]) == (winner, winner == "steady")
    assert results.cells[1]["epoch_seconds"] == pytest.approx(whole.finished[-1])


def test_gains_and_places_do_not_take_drift_or_noise_for_speed():
    files = OURS.model_copy(update={"formats": ["files"]})
    mine = repeats("my.py:make", [100, 100], rank={"work": THEIRS}, dataset="images")
    plain = repeats("torch", [110, 110, 220, 220, 220], rank={"work": files}, dataset="images")
    assert answer(mine, plain, transform="my.py:transform").advice[0].gains["settings"] == pytest.approx(1.1, abs=0.01)
    cells = answer(repeats("a", [1000, 1001]), repeats("b", [830, 831]), repeats("c", [700, 880])).cells
    assert [cell["place"] for cell in cells] == sorted(cell["place"] for cell in cells)


def test_the_overall_answer_comes_before_the_batch_sizes():
    cells = [
        repeats(k, [rate, rate + 1], batch_size=size)
        for k, size, rate in (("a", 8, 100), ("b", 8, 50), ("a", 16, 200), ("b", 16, 300))
    ]
    assert [(each.overall, each.loader) for each in answer(*cells).advice] == [(True, "b"), (False, "a"), (False, "b")]


def test_a_loader_that_does_other_work_is_not_ranked_with_the_built_in_ones():
    mine, lit = (
        repeats("my.py:make", [100, 101], rank={"work": THEIRS}),
        repeats("litdata", [200, 201], rank={"work": OURS}),
    )
    (advice,) = (results := answer(mine, lit)).advice
    assert (advice.sure, [cell["recommended"] for cell in results.cells]) == (False, [True, False])
    assert re.match(r"This run cannot tell whether to switch.*Give --transform", advice.text)
    assert answer(mine, lit, transform="my.py:transform").advice[0].loader == "litdata"
    equal = repeats("my.py:equal", [150, 151], rank={"work": OURS})
    assert re.match(r"Use litdata.*other work: my.py:make", answer(mine, equal, lit).advice[0].text)
    floats = repeats("my.py:make", [100, 101], rank={"work": THEIRS.model_copy(update={"dtype": "float32"})})
    assert "delivers float32 3 x 224 x 224" in answer(floats, lit, transform="my.py:transform").advice[0].text


@pytest.mark.parametrize(("plain", "sharded", "keep"), [(150, 300, False), (150, 156, True), (90, 101, True)])
def test_a_gain_is_split_into_settings_format_and_transform(plain, sharded, keep):
    files = OURS.model_copy(update={"formats": ["files"]})
    rates = {"my.py:make": (100, THEIRS), "torch": (plain, files), "litdata": (sharded, OURS)}
    cells = [repeats(k, [rate] * 3, rank={"work": work}, dataset="images") for k, (rate, work) in rates.items()]
    probes = [repeats(k, [2 * rates[k][0]], more={"probe": "shared"}, dataset="images") for k in ("torch", "litdata")]
    (advice,) = answer(*cells, *probes, transform="my.py:transform").advice
    split = (plain / 100, sharded / plain) if plain > 100 else (1, 1)
    assert tuple(advice.gains.values()) == pytest.approx((2, *split))
    assert ("keep your files" in advice.text) == keep


@pytest.mark.parametrize(("step_seconds", "bound"), [(0.03, "contention"), (0.06, "transform")])
def test_a_slowed_step_is_told_from_a_starved_one(step_seconds, bound):
    fetching = Fetching(processes=2, in_rank=False, batches=20, seconds=1, cpu_seconds=1, queued_seconds=0)
    how = {
        "rank": {"step_alone_seconds": step_seconds},
        "epoch": {"fetching": fetching},
        "more": {"step": Step(kind="train")},
    }
    assert answer(repeats("my.py:make", [100], **how)).cells[0]["diagnosis"]["bound_by"] == bound


@pytest.mark.parametrize(("with_four", "is_advised"), [(80, False), (150, True)])
def test_more_workers_are_not_advised_where_the_run_shows_them_slower(with_four, is_advised):
    fetching = {
        "fetching": Fetching(processes=2, in_rank=False, batches=20, seconds=1, cpu_seconds=1, queued_seconds=0)
    }
    cells = [repeats("my.py:make", [rate] * 2, workers=n, epoch=fetching) for n, rate in ((2, 100), (4, with_four))]
    assert ("more workers" in answer(*cells).cells[0]["diagnosis"]["message"]) == is_advised


def _number(text):
    return float(text.replace(",", ""))


GRIDS = st.lists(
    st.tuples(
        st.integers(90, 110) | st.integers(20, 30_000),
        st.sampled_from([0.5, 1, 2]),
        st.sampled_from([0.6, 1]),
        st.integers(1, 3),
        st.booleans(),
        st.integers(0, 9),
    ),
    min_size=1,
    max_size=5,
)


@given(GRIDS, st.sampled_from([0.002, 0.1]), st.integers(1, 4))
@settings(max_examples=40)
def test_every_claim_holds_against_the_record(grid, noise, number_of_repeats):
    rng, cells = np.random.default_rng(0), []
    for name, (rate, cpu, memory, workers, in_order, luck) in zip("abcde", grid, strict=False):
        rates = rate * np.exp(rng.normal(0, noise, number_of_repeats))
        how = {"rank": {"step_alone_seconds": 8 / rate / 1.5}, "more": {"twice": not luck and not in_order}}
        cells.append(repeats(name, rates, cpu, memory, in_order, workers=workers, **how))
    results = answer(*cells)
    (advice,), by_name = results.advice, {cell["loader"]: cell for cell in results.cells}
    eligible = [c for c in by_name.values() if c["verdict"] != "fail" and c["shuffle_score"] >= 0.1]
    failed = [name for name, cell in by_name.items() if cell["verdict"] == "fail"]
    assert (
        re.findall(r"Failed the audit: (.*?)\.", advice.text) == ([", ".join(failed)] if failed else [])
        or len(failed) > 1
    )
    assert bool(advice.loader) == bool(eligible) == (not advice.text.startswith("Nothing"))
    for rate, name, score in re.findall(r"At ([\d,]+) samples/s, (\w) with .*? score of ([\d.]+) is", advice.text):
        assert _number(rate) == pytest.approx(by_name[name]["samples_per_sec"], abs=0.5)
        assert float(score) <= by_name[name]["shuffle_score"] < 0.1
    if not eligible:
        return
    winner = by_name[advice.loader]
    assert (winner in eligible, advice.sure) == (True, not advice.text.startswith("This run cannot tell"))
    rate, busy = re.search(
        rf"Use {advice.loader} with {winner['num_workers']} .*?: ([\d,]+) samples/s.*? busy (\d+)%", advice.text
    ).groups()
    assert (_number(rate), int(busy)) == (round(winner["samples_per_sec"]), int(100 - winner["data_stall_pct"]))
    for times, name in re.findall(r"that is ([\d.]+)x the next, (\w)", advice.text):
        leads = {
            c["loader"]: np.log(np.divide(winner["repeats"], c["repeats"])).mean() for c in eligible if c is not winner
        }
        assert (name, float(times)) == (min(leads, key=leads.get), pytest.approx(np.exp(leads[name]), rel=0.01))
    for name, share, what in re.findall(
        r"of the fastest, (\w) with \d workers?(?:, and takes (\d+)% less (\w+))?", advice.text
    ):
        assert np.log(np.divide(winner["repeats"], by_name[name]["repeats"])).mean() >= np.log(0.97) - 1e-3
        if cost := {"CPU": "cpu_seconds_per_sample", "memory": "memory_gb"}.get(what):
            assert int(share) == round(100 * (1 - winner[cost] / by_name[name][cost])) >= 9
    alone, times = re.search(r"could take ([\d,]+) samples/s, which is ([\d.]+)x", advice.diagnosis).groups()
    assert float(times) == pytest.approx(_number(alone) / _number(rate), rel=0.05)


def test_the_table_fits_80_columns(capsys):
    long = "a/folder/" + "loader" * 9 + ".py:make"
    names = [
        (long, {}),
        ("streaming", {"shuffle_algo": "py1br", "prefetch_factor": 8}),
        ("streaming", {"shuffle_algo": "py1e", "prefetch_factor": 2}),
    ]
    cells = [
        repeats(k, [1_500_000, 20_000_000], workers=128, batch_size=1024, cpu=20, **options) for k, options in names
    ]
    feedbench.main(["report", answer(*cells).folder])
    lines = [line for line in capsys.readouterr().out.splitlines() if "report.html" not in line]
    assert max(map(len, lines)) <= 80
    assert any(re.search(r"10,750,000 +[\d.]+-[>\d.]+G +25% +1.00 ", line) for line in lines)


def test_the_race_finds_the_best_with_few_trials():
    loss, sure, trials = np.array([simulate.race(seed, 9, 0.1) for seed in range(30)]).T
    assert (loss.mean() < 0.02, np.mean(loss[sure > 0] > 0.05) <= 0.05, np.median(trials) < 90) == (True,) * 3


@pytest.mark.parametrize(
    ("command", "job", "workers"),
    [("run", {}, [25]), ("run", {"by_epochs": True}, [4]), ("tune", {}, [0, 1, 2, 4, 8, 16, 26])],
)
def test_the_default_workers_follow_the_node(command, job, workers):
    job = Job.build({"loader": "json:loads", "samples": 10**6} | job)
    assert [cell.num_workers for cell in Plan(job, command, Capacity(208, 8, 10**12, 1)).cells] == workers


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("", (None, None, 600)),
        ("--repeats 2 --time-budget 1h30m", (None, 2, 5400)),
        ("--max-batches 9", (3, 3, 600)),
        ("--by-epochs", (3, 3, 600)),
        ("--by-epochs --time-budget 90s", (None, None, 90)),
        ("--epochs 1 --time-budget 2.5min", (1, None, 150)),
    ],
)
def test_what_is_given_means_what_it_says(capsys, flags, expected):
    assert feedbench.main(["run", "--dry-run", "--json", *flags.split()]) == 0
    document = json.loads(capsys.readouterr().out)
    assert tuple(map(document["job"].get, ("epochs", "repeats", "time_budget"))) == expected
    assert document["estimate"]["least_seconds"] >= document["estimate"]["first_round_seconds"] > 0


@pytest.mark.parametrize("budget", ["soon", "10ms", "1 30", "0", "-5s", "1h30"])
def test_a_budget_that_is_no_time_is_refused(budget):
    with pytest.raises(feedbench.UsageError, match="time_budget"):
        Job.build({"time_budget": budget})


def test_a_budget_that_one_round_exceeds_is_said_beforehand(capsys):
    feedbench.main(["run", "--all", "--dry-run", "--time-budget", "30s"])
    assert re.search(r"One round takes about .*, more than the --time-budget of 30 s", capsys.readouterr().out)
