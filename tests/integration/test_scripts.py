"""The exported scripts."""

import subprocess
import sys
from pathlib import Path

import pytest
from support import cell_of

from feedbench.actors.contracts.manifest import open_prepared
from feedbench.actors.contracts.record import DatasetInfo
from feedbench.actors.loaders import BUILT_IN
from feedbench.analysis.report.scripts import script


@pytest.mark.usefixtures("ray_here")
@pytest.mark.parametrize("loader", BUILT_IN)
def test_each_librarys_script_runs_without_feedbench(data_dir, loader):
    import os

    from feedbench.orchestrator.cluster import connection

    Path(folder := "it's {odd}").symlink_to(data_dir / "text")
    data = DatasetInfo.of(open_prepared(str(Path.cwd() / folder)))
    cell = cell_of(loader, batch_size=211, workers=1, **BUILT_IN[loader].options().model_dump())
    Path("made.py").write_text(source := script(cell, data, shuffle=True, drop_last=False, seed=0))
    assert ("feedbench" in source.replace(str(Path.cwd()), "")) == (loader == "arrow")
    result = subprocess.run(
        [sys.executable, "made.py"], capture_output=True, text=True, env=os.environ | connection.for_ranks()
    )
    assert "epoch 1: 1 batches" in result.stdout, result.stderr
