"""What a release stored opens in every later one. The files under tests/stored are never rewritten."""

import shutil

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
