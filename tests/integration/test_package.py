"""The installed package."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from support import ROOT

SCRIPT = """
import pickle, actors, analysis, orchestrator, feedbench
assert "/site/" in feedbench.__file__
results = feedbench.audit(loader="mine.py:make", samples=240, epochs=1)
print(pickle.loads(pickle.dumps(results)).cells[0]["verdict"], actors.MINE, analysis.MINE, orchestrator.MINE)
"""


@pytest.mark.parametrize("way", ["wheel", "git"])
def test_it_installs_under_one_name_and_works_beside_modules_named_as_its_folders(way):
    ignored = shutil.ignore_patterns(".*", "__pycache__", "*.egg-info", "data*put", "data", "results", "demo", "build")
    shutil.copytree(ROOT, "source", symlinks=True, ignore=ignored)
    if way == "wheel":  # by way of a source distribution
        subprocess.run([sys.executable, "-m", "build", "--no-isolation", "-o", ".", "source"], check=True)
        what = next(Path().glob("*.whl"))
    else:
        commit = "git init -q && git add . && git -c user.name=test -c user.email=test commit -qm test"
        subprocess.run(commit, shell=True, cwd="source", check=True)
        what = f"git+{Path('source').resolve().as_uri()}"
    pip = sys.executable, "-m", "pip", "install", "--no-index", "--no-deps", "--no-build-isolation", "--no-compile"
    subprocess.run([*pip, "--disable-pip-version-check", "--target", "site", what], check=True)
    shutil.rmtree("source")
    assert {name for name in os.listdir("site") if "dist-info" not in name} == {"bin", "feedbench"}

    for name in ("actors", "analysis", "orchestrator"):
        Path(f"{name}.py").write_text("MINE = 'mine'")
    Path("mine.py").write_text("import actors\ndef make(ctx):\n    return [range(240)] if actors.MINE else []\n")
    env = os.environ | {"PYTHONPATH": os.path.abspath("site")}
    output = subprocess.check_output([sys.executable, "-c", SCRIPT], env=env, text=True)
    assert output.split() == ["pass", "mine", "mine", "mine"]
    assert len(list(Path("results/raw/runs").glob("*/report.html"))) == 1
