"""Runs that cannot finish: what they say, what they keep, and whom they do not blame."""

import asyncio
import json
import os
import shutil
import signal
import subprocess
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import cell_of, cli, own, record_of, save_run, until, write_jsonl

import feedbench
from feedbench.actors.runtime import trial_runner
from feedbench.actors.runtime.messages import Start, Stop
from feedbench.actors.runtime.node_broker import NodeBroker, NodeSlot
from feedbench.analysis.stats.trials import summarise
from feedbench.analysis.stats.unfinished import CommonCause


def lost(cell, repeat):
    return record_of(cell, 1, repeat, error="the node was lost", unfinished=True, ranks=[], nodes=[])


def test_a_lost_repeat_does_not_fail_a_cell_and_an_unmeasured_rival_holds_back_the_advice():
    slow, fast = cell_of("slow"), cell_of("fast")
    measured = [record_of(slow, 100, repeat) for repeat in range(2)]
    results = feedbench.report(save_run("a", [*measured, lost(fast, 0)]))
    assert [(advice.loader, advice.text) for advice in results.advice] == [
        (None, f"No recommendation yet: {fast.name} must be measured first.")
    ]
    assert not any(cell["recommended"] for cell in results.cells)
    assert results.as_json()["missing"] == [
        {"cell": fast.name, "trials": 1, "cause": "the node was lost"},
        {"cell": fast.name, "trials": 1, "cause": "never ran"},
    ]
    twin = feedbench.report(save_run("b", [*measured, lost(fast, 0), record_of(fast, 900, 1)]))
    assert (twin.advice[0].loader, twin.cells[1]["status"], twin.cells[1]["marks"]) == ("fast", "ok", ["incomplete"])
    assert not feedbench.compare("b", "a").regressed


GRID = [cell_of(loader, size) for loader in "abc" for size in (8, 16, 32)]


@given(st.permutations(GRID * 2), st.sampled_from(["a", "b", "c", 8, 16, 32, None]))
def test_a_sweep_is_given_up_only_if_no_setting_escapes_the_cause(order, escapes):
    watch = CommonCause(GRID)
    fails = [escapes not in (cell.loader, cell.batch_size) for cell in order]
    errors = [f"rank {number % 2}: no GPU" if failed else None for number, failed in enumerate(fails)]
    trials = [summarise(record_of(cell, 1, batches=1, error=error)) for cell, error in zip(order, errors, strict=True)]
    assert any(map(watch.add, trials)) == (escapes is None)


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


def test_a_copy_that_grows_is_no_stall_and_a_long_wait_says_what_it_is_for(monkeypatch, capsys):
    monkeypatch.setattr(trial_runner, "_QUIET_SECONDS", 0.5)
    settings = {"samples": 240, "epochs": 1, "num_workers": 0, "stall_timeout": 2.5, "options": {"grows": [1, 0]}}
    growing, stuck = feedbench.audit(loader=own("copies_slowly"), **settings).cells
    assert growing["verdict"] == "pass"
    assert "no progress for 2.5 s, with rank 0 building the loader" in stuck["error"]
    assert "building the loader. It is stopped after 2.5 s" in capsys.readouterr().err


def test_a_sweep_whose_trials_all_fail_alike_stops_and_can_be_finished_when_that_is_mended():
    grid = "--loader", own("fails_on_any_setting"), "--samples", 240, "--batch-size", 4, 8, "--epochs", 1, "--json"
    result = cli("run", *grid)
    document = json.loads(result.stdout)
    assert (result.returncode, result.stderr.count("failed: OSError")) == (1, 3)
    assert sum(missing["trials"] for missing in document["missing"]) == 6
    Path("mended").touch()
    again = subprocess.run(document["resume_command"], shell=True, capture_output=True, text=True)
    assert [len(cell["repeats"]) for cell in json.loads(again.stdout)["cells"]] == [3, 3]


def test_a_prepare_does_not_replace_the_data_under_a_run_which_sigterm_ends_with_its_table(tokenizer, tmp_path):
    prepare = {"tokenizer": tokenizer, "formats": "parquet", "shards": 2}
    feedbench.prepare(input=write_jsonl("a.jsonl", map(str, range(240))), **prepare)
    job = {"loader": own("waits_for_a_file"), "epochs": 1, "step": "none", "num_workers": 1}
    Path("job.yaml").write_text(json.dumps(job | {"options": {"folder": str(tmp_path), "free": 1}}))
    run = subprocess.Popen(
        ["feedbench", "run", "job.yaml"], stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    )
    until(lambda: len(list(tmp_path.glob("began-*"))) == 2)
    with pytest.raises(feedbench.UsageError, match="a run is reading"):
        feedbench.prepare(input=write_jsonl("b.jsonl", "abc"), **prepare)
    run.send_signal(signal.SIGTERM)
    output = run.communicate(timeout=60)[0]
    assert (run.returncode, "SIGTERM" in output) == (130, False)
    assert "To finish the run: feedbench run job.yaml --resume" in output
    assert list(Path("results").rglob("report.html"))


def test_data_that_is_replaced_past_the_lock_stops_the_run_and_no_loader_is_blamed(data_dir):
    shutil.copytree(data_dir / "text", "data-output/text")
    Path("swap.py").write_text(
        "import shutil\n"
        "def make(ctx):\n"
        f"    shutil.copy('{data_dir}/tokens/manifest.json', 'data-output/text')\n"
        "    return [[0]]\n"
    )
    results = feedbench.audit(loader=["arrow", "swap.py:make", "webdataset"], epochs=1, num_workers=0)
    assert [(cell["verdict"], cell["findings"]) for cell in results.cells] == [("pass", []), ("unchecked", [])]
    assert ["was replaced" in missing.cause for missing in results.missing] == [True, False]


def test_damaged_shards_are_refused_or_if_nothing_shows_a_write_found_when_a_loader_fails(tokenizer):
    texts = write_jsonl("a.jsonl", [f"document {number} " * 9 for number in range(400)])
    prepare = {"input": texts, "tokenizer": tokenizer, "shards": 2, "formats": ["webdataset", "arrow"]}
    prepared = feedbench.prepare(**prepare)
    for name in prepare["formats"]:
        with open(prepared.shards(name)[1], "r+b") as shard:
            shard.seek(8192)
            shard.write(bytes(4096))
    audit = {"loader": ["webdataset", "arrow"], "epochs": 1, "num_workers": 0}
    with pytest.raises(feedbench.UsageError, match=r"not as prepare wrote them \(arrow/shard-000001"):
        feedbench.audit(**audit)

    os.utime(f"{prepared.folder}/manifest.json", (2**31, 2**31))  # as if the disk had done it, unseen
    results = feedbench.audit(**audit)
    assert [(cell["findings"], "not as prepare wrote" in cell["error"]) for cell in results.cells] == [([], True)] * 2
    feedbench.prepare(**prepare)
    assert [cell["verdict"] for cell in feedbench.audit(**audit, resume=True).cells] == ["pass"] * 2
