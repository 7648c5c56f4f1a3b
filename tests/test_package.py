"""The wheel."""

import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

from support import ROOT, own


def test_the_wheel_runs_from_any_folder():
    ignored = shutil.ignore_patterns(".*", "__pycache__", "*.egg-info", "data*put", "data", "results", "demo", "build")
    shutil.copytree(ROOT, "source", ignore=ignored)
    subprocess.run(
        [sys.executable, "-m", "build", "--wheel", "--no-isolation", "-o", ".", "source"],
        check=True,
        capture_output=True,
    )
    shutil.rmtree("source")
    with zipfile.ZipFile(next(Path().glob("*.whl"))) as wheel:
        wheel.extractall("site")
        assert {name.partition("/")[0] for name in wheel.namelist() if "dist-info" not in name} == {
            "feedbench.py",
            "actors",
            "analysis",
            "orchestrator",
        }
    script = "import sys, feedbench; assert '/site/' in feedbench.__file__; sys.exit(feedbench.main())"
    command = [sys.executable, "-c", script, "audit", "--loader", own("sound"), "--samples", "240"]
    result = subprocess.run(
        command, env=os.environ | {"PYTHONPATH": os.path.abspath("site")}, capture_output=True, text=True
    )
    assert (result.returncode, " pass" in result.stdout) == (0, True), result.stderr
    assert len(list(Path("results/raw/runs").glob("*/report.html"))) == 1
