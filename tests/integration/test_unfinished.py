"""Runs that cannot finish: what they say, what they keep, and whom they do not blame."""

import json
import os
import shutil
import signal
import subprocess
from pathlib import Path

import pytest
from support import cli, own, until, write_jsonl

import feedbench
from feedbench.actors.runtime import trial_runner


def test_a_copy_that_grows_is_no_stall_and_a_long_wait_says_what_it_is_for(monkeypatch, capsys):
    monkeypatch.setattr(trial_runner, "_QUIET_SECONDS", 0.5)
    settings = {"samples": 240, "epochs": 1, "num_workers": 0, "stall_timeout": 2.5, "options": {"grows": [1, 0]}}
    growing, stuck = feedbench.audit(loader=own("copies_slowly"), **settings).cells
    assert growing["verdict"] == "pass"
    assert "no progress for 2.5 s, with rank 0 building the loader" in stuck["error"]
    assert "building the loader. It is stopped after 2.5 s" in capsys.readouterr().err


@pytest.mark.long
def test_a_sweep_whose_trials_all_fail_alike_stops_and_can_be_finished_when_that_is_mended():
    grid = "--loader", own("fails_on_any_setting"), "--samples", 240, "--batch-size", 4, 8, "--epochs", 1, "--json"
    result = cli("run", *grid)
    document = json.loads(result.stdout)
    assert (result.returncode, result.stderr.count("failed: OSError")) == (1, 3)
    assert sum(missing["trials"] for missing in document["missing"]) == 6
    Path("mended").touch()
    again = subprocess.run(document["resume_command"], shell=True, capture_output=True, text=True)
    assert [len(cell["repeats"]) for cell in json.loads(again.stdout)["cells"]] == [3, 3]


@pytest.mark.long
def test_a_prepare_does_not_replace_the_data_under_a_run_which_sigterm_ends_with_its_table(tokenizer, tmp_path):
    prepare = {"tokenizer": tokenizer, "formats": "parquet", "shards": 2}
    feedbench.prepare(input=write_jsonl("a.jsonl", map(str, range(240))), **prepare)
    job = {"loader": own("waits_for_a_file"), "dataset": "text", "epochs": 1, "step": "none", "num_workers": 1}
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
