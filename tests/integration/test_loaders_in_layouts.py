"""Every loader on compressed shards, raw pixels and an imitated store, and what `run` and `tune` say of those."""

import json
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
from support import own, tasks_in_this_process, write_jsonl

import feedbench
from feedbench.actors.prepare.sample import picture

pytestmark = pytest.mark.usefixtures("ray_here")
COMPRESSED = ["webdataset", "streaming", "ray", "hf", "hf-map", "litdata", "grain"]
REMOTE = ["webdataset", "streaming", "ray", "hf", "hf-map", "litdata", "arrow"]


def test_each_payload_arrives_from_zstd_shards_of_raw_pixels_and_of_tokens(data_dir, tokenizer):
    usual = {"compression": "zstd", "shards": 4, "shuffle": False, "tokenizer": tokenizer, "seq_len": 16}
    usual["formats"] = ["parquet", "webdataset", "mds", "litdata", "array_record"]
    with tasks_in_this_process():
        feedbench.prepare(modality="images", input=data_dir.parent / "pictures", name="raw", encoding="raw", **usual)
        feedbench.prepare(modality="tokens", input=data_dir.parent / "rows.jsonl", name="packed", **usual)
    before = sorted(Path("data-output").glob("*/*/*"))
    shape = {"num_workers": 1, "batch_size": 16, "epochs": 1, "options": {"name": COMPRESSED}, "stored_shuffled": True}
    cells = feedbench.audit(loader=own("make", "checked"), dataset=["raw", "packed"], **shape).cells
    assert [cell["error"] or cell["epochs"][0]["unique"] for cell in cells] == [211] * 2 * len(COMPRESSED)
    assert sorted(Path("data-output").glob("*/*/*")) == before


def test_every_library_reads_the_imitated_store_and_is_counted(data_dir):
    shape = {"num_workers": 1, "ranks": 2, "batch_size": 8, "epochs": 1, "repeats": 1, "step": "none"}
    results = feedbench.run(all=True, dataset="text", data_dir=data_dir, imitate_storage="5:50", **shape)
    assert [cell["error"] or cell["loader"] for cell in results.cells] == REMOTE
    for cell in results.cells:
        assert (cell["storage"], cell["verdict"] != "fail", cell["epochs"][0]["unique"] >= 208) == ("5:50", True, True)
        assert cell["requests"] >= 12 and cell["fetched_bytes"] > 211 * 20
    assert any("imitated store at 5 ms and 50 MB/s" in note for note in results.notes)
    assert any(note.startswith("spdl is left out") for note in results.notes)
    assert "imitated store" in results.advice[0].subject
    assert repr(str(data_dir / "text")) in Path(results.cells[0]["script"]).read_text()


def test_storage_is_an_axis_and_shards_in_place_are_served_too(data_dir):
    shape = {"num_workers": 0, "batch_size": 8, "epochs": 1, "imitate_storage": ["none", "1:100"]}
    for format in ("mds", "parquet"):
        cells = feedbench.audit(
            input=data_dir / "text" / format, loader="streaming" if format == "mds" else "hf", **shape
        ).cells
        assert [(cell["storage"], cell["epochs"][0]["unique"]) for cell in cells] == [(None, 211), ("1:100", 211)]
    with pytest.raises(feedbench.UsageError, match="none from an imitated store"):
        feedbench.audit(loader="memmap", dataset="tokens", data_dir=data_dir, imitate_storage="s3")


def tune_and_follow_its_advice(base):
    shape = {"loader": "arrow", "num_workers": 0, "batch_size": 16, "epochs": 1, "repeats": 2, "step": "none"}
    results = feedbench.tune(**shape)
    assert [path.name for path in Path("data-output").iterdir() if path.is_dir()] == [base]
    rows = {row["dataset"]: row for row in results.as_json()["layouts"]}
    assert results.as_json()["layouts"] == feedbench.report().as_json()["layouts"]
    name = max((name for name in rows if name != base), key=lambda name: rows[name]["gain"])
    with tasks_in_this_process():
        assert feedbench.main(shlex.split(rows[name]["prepare_command"])[1:]) == 0
    script = next(cell["script"] for cell in results.cells if cell["name"] == rows[name]["cell"])
    assert "epoch 1:" in subprocess.check_output([sys.executable, script], text=True)
    return rows, json.loads(Path(f"data-output/{name}/manifest.json").read_text()), name


def test_tune_tries_layouts_of_photos():
    for number in range(260):
        (path := Path(f"photos/{number % 2}/{number}.jpg")).parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(picture(number % 5, 330, 400))
    with tasks_in_this_process():
        feedbench.prepare(modality="images", input="photos", formats="arrow", shards=2)
    rows, whole, name = tune_and_follow_its_advice("images")
    assert {name: row["exact"] for name, row in rows.items()} == {
        "images": True,
        "images-raw": True,
        "images-256": False,
        "images-256-raw": False,
    }
    assert rows["images-raw"]["bytes_per_sample"] == pytest.approx(330 * 400 * 3, rel=0.01)
    assert (sum(whole["shard_samples"]), whole["settings"]["encoding"]) == (260, rows[name]["encoding"])


@pytest.mark.long
def test_tune_tries_tokenising_beforehand(tokenizer):
    write_jsonl("a.jsonl", [f"{n} " + "ba ke " * 90 for n in range(600)])
    with tasks_in_this_process():
        feedbench.prepare(input="a.jsonl", tokenizer=tokenizer, formats="arrow", shards=2)
    rows, whole, name = tune_and_follow_its_advice("text")
    assert (name, whole["seq_len"], sum(whole["shard_samples"])) == ("text-tokens", 128, rows[name]["full_samples"])
