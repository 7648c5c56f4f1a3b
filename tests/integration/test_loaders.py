"""Every built-in loader, on awkward shapes and on every modality."""

import subprocess
import sys

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import kinds, own, write_jsonl

import feedbench
from feedbench.actors.loaders import BUILT_IN
from feedbench.actors.loaders.partition import rank_sizes, stretches, worker_sizes

pytestmark = pytest.mark.usefixtures("ray_here")
EVERY = [name for name in BUILT_IN if not BUILT_IN[name].field]  # the others read one kind of data


def assert_conforms(cells, samples, allowed=()):
    for cell in cells:
        assert cell["status"] == "ok", cell["error"]
        assert set(kinds(cell).items()) <= {(kind, "warn") for kind in ("missing", "duplicates", *allowed)}, cell
        assert len(cell["epochs"]) == 2
        for epoch in cell["epochs"]:
            assert samples - epoch["unique"] < cell["ranks"] * cell["batch_size"]
            assert epoch["duplicates"] < cell["ranks"]


def test_a_prime_number_of_samples_on_three_ranks_with_resume(data_dir):
    shape = {"ranks": 3, "num_workers": 2, "batch_size": 8}
    cells = feedbench.audit(loader=EVERY, dataset="text", data_dir=data_dir, check_resume=True, **shape).cells
    assert_conforms(cells, 211, ["poor_shuffle"])
    assert [cell["loader"] for cell in cells if "resume_mismatch" in cell["checks_skipped"]] == [
        "webdataset",
        "ray",
        "spdl",
    ]
    assert {cell["loader"] for cell in cells if cell["verdict"] == "pass"} == {
        "webdataset",
        "hf",
        "arrow",
        "grain",
        "spdl",
    }


def test_litdata_on_threads(data_dir):
    shape = {"ranks": 2, "num_workers": 2, "batch_size": 8, "options": {"backend": "thread"}}
    cells = feedbench.audit(loader="litdata", dataset="tokens", data_dir=data_dir, check_resume=True, **shape).cells
    assert_conforms(cells, 211)
    assert "idle_workers" in cells[0]["checks_skipped"]


def test_grain_and_spdl_in_processes(data_dir):
    shape = {"ranks": 2, "num_workers": 2, "batch_size": 8, "options": {"backend": "process"}}
    assert_conforms(
        cells := feedbench.audit(loader=["grain", "spdl"], dataset="text", data_dir=data_dir, **shape).cells, 211
    )
    assert subprocess.run([sys.executable, cells[0]["script"]], capture_output=True, text=True, check=True).stderr == ""


def test_the_memory_map(data_dir):
    shape = {"ranks": 3, "num_workers": [0, 2], "batch_size": 8, "data_dir": data_dir, "dataset": "tokens"}
    assert_conforms(feedbench.audit(loader="memmap", **shape).cells, 211)
    checked = feedbench.audit(loader=own("make", "checked"), options={"name": "memmap"}, **shape | {"ranks": 1}).cells
    assert [cell["error"] or cell["verdict"] for cell in checked] == ["pass"] * 2


def test_fewer_samples_than_workers(tokenizer):
    formats = list(dict.fromkeys(BUILT_IN[name].format for name in EVERY))
    feedbench.prepare(input=write_jsonl("a.jsonl", "abcde"), tokenizer=tokenizer, formats=formats)
    results = feedbench.audit(loader=EVERY, ranks=2, num_workers=4, batch_size=4)
    assert_conforms(results.cells, 5, ["idle_workers"])
    assert any("5 shards for 8 readers" in note and "--shards 8" in note for note in results.notes)


def test_drop_last_in_stored_order_with_no_workers(data_dir):
    shape = {"ranks": 2, "num_workers": 0, "batch_size": 8, "drop_last": True, "shuffle": False}
    cells = feedbench.audit(loader=[*EVERY, "memmap"], dataset="tokens", data_dir=data_dir, **shape).cells
    assert_conforms(cells, 211)
    assert {(epoch["delivered"], *epoch["batches"]) for cell in cells for epoch in cell["epochs"]} == {(208, 13, 13)}


def test_each_id_comes_with_its_own_payload(data_dir):
    shape = {"num_workers": 2, "batch_size": 16, "options": {"name": EVERY}}
    cells = feedbench.audit(loader=own("make", "checked"), data_dir=data_dir, **shape).cells
    assert len(cells) == 4 * len(EVERY)
    assert {cell["name"]: cell["error"] or cell["verdict"] for cell in cells if cell["verdict"] != "pass"} == {}


def test_the_plain_dataloader_over_files(data_dir):
    shape = {"ranks": 3, "num_workers": 2, "batch_size": 8, "data_dir": data_dir, "dataset": ["images", "image+text"]}
    assert_conforms(feedbench.audit(loader="torch", **shape).cells, 211)
    checked = feedbench.audit(loader=own("make", "checked"), options={"name": "torch"}, **shape | {"ranks": 1}).cells
    assert [cell["error"] or cell["verdict"] for cell in checked] == ["pass"] * 2
    with pytest.raises(feedbench.UsageError, match="reads image files, and text has none"):
        feedbench.audit(loader="torch", data_dir=data_dir, dataset="text")


@given(st.integers(1, 500), st.integers(1, 7), st.integers(1, 5), st.integers(1, 16), st.booleans(), st.integers(1, 9))
def test_shares_are_even_and_lose_the_least(samples, ranks, workers, size, drop_last, shards):
    sizes = rank_sizes(samples, ranks, size, drop_last)
    assert len({-(-each // size) for each in sizes}) == 1
    batches = -(-sizes[0] // size)
    could_add_a_batch = samples >= ranks * (batches * size + (size if drop_last else 1))
    assert not could_add_a_batch
    assert sum(sizes) == min(samples, ranks * batches * size)

    by_worker = worker_sizes(sizes[0], workers, size)
    assert sum(by_worker) == sizes[0]
    assert sum(each % size > 0 for each in by_worker) <= 1
    assert sum(map(bool, by_worker)) == min(workers, batches)

    stored = np.array_split(np.arange(samples), shards)
    order = np.arange(shards)[::-1]
    mine = stretches([len(shard) for shard in stored], order, samples // 3, samples // 2)
    expected = np.concatenate([stored[shard] for shard in order])[samples // 3 : samples // 2]
    assert [n for shard, start, stop in mine for n in stored[shard][start:stop]] == expected.tolist()
