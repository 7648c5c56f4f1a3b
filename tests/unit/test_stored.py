"""What a release stored opens in every later one. The files under tests/stored are never rewritten."""

import json
import shutil
from pathlib import Path

import pyarrow as pa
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


@pytest.mark.parametrize(
    ("shuffle", "first", "last"), [(True, [47988, 24681, 8859], 123472), (False, [44077, 44078, 44079], 46153)]
)
def test_an_unversioned_loader_state_goes_on_in_the_order_that_it_had(shuffle, first, last):
    table = pa.table({"id": range(300_000)})
    with pa.ipc.new_file("a.arrow", table.schema) as writer:
        writer.write_table(table)
    plan = {"batch_size": 7, "world_size": 13, "seed": 5, "shuffle": shuffle, "drop_last": False}
    loader = feedbench.ArrowLoader(".", rank=1, **plan)
    loader.load_state_dict({"epoch": 2, "batches_done": 3000, "samples": 300_000, **plan})
    rest = [batch["id"].tolist() for batch in loader]
    assert (len(rest), rest[0][:3], rest[-1][-1]) == (297, first, last)
