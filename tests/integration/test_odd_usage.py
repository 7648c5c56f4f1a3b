"""Huge numbers, closed pipes and marks in paths, with real ranks."""

import shutil
import subprocess
from pathlib import Path

import pytest
from support import own

import feedbench
from feedbench import UsageError


def test_the_largest_number_of_samples_is_audited():
    (cell,) = feedbench.audit(loader=own("sound"), samples=10**15, epochs=1, num_workers=0).cells
    assert (cell["verdict"], cell["epochs"][0]["missing"]) == ("fail", 10**15 - 240)


@pytest.mark.parametrize("flags", ["", "--json", "2>&1"])
def test_a_reader_that_leaves_early_changes_nothing(flags):
    audit = f"feedbench audit --loader {own('sound')} --samples 240 --epochs 1 --num-workers 0 {flags}"
    result = subprocess.run(["bash", "-o", "pipefail", "-c", f"{audit} | true"], capture_output=True, text=True)
    assert (result.returncode, "Error" in result.stderr) == (0, False)
    assert len(list(Path("results").rglob("report.html"))) == 1


@pytest.mark.long
@pytest.mark.parametrize("name", ["a?b=1", "a::b", "a[1]"])
def test_marks_in_a_path_are_read_rightly_or_refused(data_dir, name, monkeypatch):
    shutil.copytree(data_dir / "text", f"{name}/data/text")
    monkeypatch.chdir(name)
    results = feedbench.audit(all=True, data_dir="data", batch_size=8, num_workers=0, epochs=1)
    assert {cell["epochs"][0]["unique"] for cell in results.cells} == {211}
    assert len(results.cells) == len(feedbench.report().cells) == (7 if "::" in name else 9)
    if "::" in name:
        with pytest.raises(UsageError, match="misreads the '::'"):
            feedbench.audit(loader="hf", data_dir="data")
