"""Uses of libraries' private parts."""

import re
from importlib import metadata

import pytest
from packaging.requirements import Requirement
from support import ROOT

from feedbench import UsageError
from feedbench.actors.loaders import BUILT_IN
from feedbench.actors.probe.dataloader import WorkerWatch


def test_a_part_that_has_moved_is_named_with_the_version(monkeypatch):
    monkeypatch.delattr("torch.utils.data.dataloader._MultiProcessingDataLoaderIter._process_data")
    with pytest.raises(UsageError, match=rf"_process_data, which torch {metadata.version('torch')} does not have"):
        WorkerWatch().watching().__enter__()


def test_each_such_library_is_capped_at_its_pinned_minor_version():
    lines = re.search(r"install_requires =\n((?: .*\n)+)", (ROOT / "setup.cfg").read_text())[1].split()
    allowed = {
        each.name: each.specifier for each in map(Requirement, [*lines, BUILT_IN["streaming"].installed_apart[-1]])
    }
    modules = {file.stem.partition("_")[0] for file in (ROOT / "actors/compat").glob("*.py")} - {"", "cpython"}
    for name in ("torchdata", *("mosaicml-streaming" if module == "streaming" else module for module in modules)):
        major, minor = map(int, (pinned := metadata.version(name)).split(".")[:2])
        assert (pinned in allowed[name], f"{major}.{minor + 1}.0" in allowed[name]) == (True, False), name


def test_no_other_module_imports_a_private_part():
    files = [file for folder in ("actors", "analysis", "orchestrator") for file in (ROOT / folder).rglob("*.py")]
    private = re.compile(r"^\s*(from|import) (?!feedbench|__future__)(\S*\b_\w|\S+ import .*\b_\w)", re.MULTILINE)
    assert [file.name for file in files if file.parent.name != "compat" and private.search(file.read_text())] == []
