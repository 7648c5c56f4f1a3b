"""What a release stored opens in every later one. The files under tests/stored are never rewritten."""

import json
import shutil
from pathlib import Path

import pytest
from support import ROOT, image_bytes, stored

import feedbench
from feedbench.actors.contracts.manifest import open_prepared
from feedbench.orchestrator.prepare.integrity import corrupt_files


def test_a_version_1_run_record():
    ok, failed = feedbench.report(ROOT / "tests/stored/v1/results").cells
    assert (ok["samples_per_sec"], ok["data_stall_pct"]) == pytest.approx((100, 25))
    assert (ok["verdict"], ok["epochs"][1]["batches"], failed["error"]) == ("pass", [4, 4], "boom")


def test_a_version_1_data_set():
    shutil.copytree(ROOT / "tests/stored/v1/data", "data-output")
    prepared = open_prepared("data-output/images")
    assert (corrupt_files(prepared, prepared.manifest.formats, False), prepared.manifest.classes) == ([], ["a", "b"])
    assert (prepared.manifest.checksums, corrupt_files(prepared, ["parquet"], only_touched=False)) == ({}, [])
    assert [(row["id"], row["label"], row["image"][:4]) for row in stored(prepared)] == [
        (number, number, image_bytes("PNG")[:4]) for number in range(2)
    ]


def test_a_version_1_resume_check():
    shutil.copytree(ROOT / "tests/stored/v1/results", "results")
    (path,) = Path("results").glob("runs/*/trials/a-*.json")
    record = json.loads(path.read_text())
    spans = [rank["epochs"][0]["ids"] for rank in record["ranks"]]

    def findings(second_restore):
        parts = (0, 8), (8, 16), (second_restore, 32)
        legs = [[[member, start + a, start + b] for member, start, _ in spans] for a, b in parts]
        path.write_text(json.dumps(record | {"resume": {"legs": legs, "not_offered": None}}))
        cell = feedbench.report("results").cells[0]
        assert "resume_mismatch" not in cell["checks_skipped"]
        return [finding["kind"] for finding in cell["findings"]]

    assert (findings(16), findings(8)) == ([], ["resume_mismatch"])
