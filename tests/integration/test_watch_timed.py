"""Each change that `watch` advises, on a script that needs it and on the same with the change made."""

import json
import sys
from pathlib import Path

import pytest
from support import ROOT, watched

import feedbench

LONG = pytest.mark.long


def paced(flags, *settings):
    (cell,) = watched(sys.executable, ROOT / "benchmarks/scripts/paced.py", *flags.split(), settings=settings)
    return cell


@pytest.mark.parametrize(
    ("flags", "change", "mend"),
    [
        ("--step-ms 30 --sample-ms 4", "num_workers", "--workers 3"),
        pytest.param(
            "--step-ms 20 --start-ms 500 --epochs 4 --samples 320", "persistent_workers", "--persistent", marks=LONG
        ),
        pytest.param("--step-ms 30 --burst-ms 170 --samples 1600", "prefetch_factor", "--prefetch 8", marks=LONG),
    ],
)
def test_the_first_change_cures_the_stall_and_compare_sees_that(flags, change, mend):
    before = paced(flags, "--output-dir", "before")
    assert before["data_stall_pct"] == pytest.approx(json.loads(Path("truth.json").read_text())["stall"], abs=5)
    after = paced(f"{flags} {mend}", "--output-dir", "after")
    assert before["changes"][0]["kind"] == change
    assert change not in [each["kind"] for each in after["changes"]]
    assert 1.15 < after["samples_per_sec"] / before["samples_per_sec"] < 1.15 * before["changes"][0]["most_gain"]
    assert (feedbench.compare("before", "after").exit_status, feedbench.compare("after", "before").exit_status > 0) == (
        0,
        True,
    )
