"""The exported scripts, launched as a user would launch them."""

import os
import pickle
import re
import subprocess
import sys
from pathlib import Path

import pytest
from support import LOADERS, ROOT, own

import feedbench
from benchmarks.local_cluster import free_port
from feedbench import helpers, transforms
from feedbench.actors.contracts.record import finished_trials, load_trial
from feedbench.actors.loaders import BUILT_IN
from feedbench.analysis.audit.audit import audit
from feedbench.orchestrator.cluster import connection

pytestmark = pytest.mark.usefixtures("ray_here")
SHAPE = {"batch_size": 8, "num_workers": 2, "epochs": 1, "max_batches": 1}


@pytest.fixture(scope="module")
def scripts(data_dir, tmp_path_factory):
    (folder := tmp_path_factory.mktemp("scripts") / "it's {odd}").symlink_to(data_dir)
    output_dir = folder.parent / "results"
    results = feedbench.audit(
        loader=[name for name in BUILT_IN if name != "memmap"],
        dataset="images",
        data_dir=folder,
        output_dir=output_dir,
        **SHAPE,
    )
    assert results.cells == feedbench.report(output_dir).cells
    return {cell["loader"]: Path(cell["script"]) for cell in results.cells}


def launch(*command):
    env = os.environ | connection.for_ranks() | {"GLOO_SOCKET_IFNAME": "lo"}
    result = subprocess.run([sys.executable, *map(str, command)], env=env, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr[-5000:]
    return result.stdout


@pytest.mark.parametrize(
    ("launcher", "ranks"),
    [("python", 1), *(pytest.param(each, 3, marks=pytest.mark.long) for each in ("torchrun", "train"))],
)
def test_each_delivers_the_measured_batches_on_any_ranks(scripts, launcher, ranks):
    torchrun = "-m", "torch.distributed.run", "--nproc-per-node=3", "--master-addr=127.0.0.1"
    chosen = [scripts["ray"]] if launcher == "train" else list(scripts.values())
    prefix = [*torchrun, f"--master-port={free_port()}"] if launcher == "torchrun" else []
    launch(*prefix, LOADERS / "exported.py", launcher, *chosen)
    for script in chosen:
        records, batches = zip(
            *(pickle.loads(Path(f"{script.stem}.{r}").read_bytes()) for r in range(ranks)), strict=True
        )
        found = audit(list(records), 211, own_data=False, batch_size=8, stored_shuffled=True)
        assert {
            f.kind for f in found.findings if f.severity == "fail" or f.kind not in ("missing", "duplicates")
        } == set()
        assert min(epoch.unique for epoch in found.epochs) >= 192, script
        for batch in (batch for rank in batches for batch in rank):
            assert (batch.keys(), batch["image"].shape[1:]) == ({"id", "label", "image"}, (3, 224, 224))
            assert (batch["image"][:, 0, 100, 100] == batch["id"]).all()


def test_a_script_is_its_recipe_and_uses_only_what_is_documented(scripts):
    manual = (ROOT / "docs/own-loaders.md").read_text()
    for loader, script in scripts.items():
        recipe, text = (ROOT / f"actors/loaders/recipes/{BUILT_IN[loader].recipe}.py").read_text(), script.read_text()
        assert text.replace("from feedbench import helpers, transforms\n", "").startswith(recipe)
        assert "feedbench.actors" not in text
        used = re.findall(r"\b(?:ctx|pipeline|manifest|helpers|for_[a-z]+|transforms)(?=\.(\w+))", text)
        imported = ", ".join(re.findall(r"from feedbench.helpers import (.*)", text)).split(", ")
        assert [name for name in (*used, *imported) if not re.search(rf"[`.]{name}[`(.]", manual)] == []


def test_a_script_holds_the_users_transform_and_a_users_loader_has_none(data_dir):
    Path("mine.py").write_text(
        "def shout(sample):\n    print('transformed')\n    return {'length': len(sample['text'])}"
    )
    where = {"dataset": "text", "data_dir": data_dir, **SHAPE | {"num_workers": 0}}
    built_in, users = feedbench.audit(loader=["arrow", own("sound")], transform="mine:shout", **where).cells
    os.chdir(Path(built_in["script"]).parent)
    output = launch(built_in["script"])
    assert (output.count("transformed"), "epoch 1: 27 batches" in output, users["script"]) == (2 * 211, True, None)

    (unnamed,) = feedbench.audit(loader="arrow", transform=lambda sample: {"length": 1}, **where).cells
    assert "def make_loader(transform):" in Path(unnamed["script"]).read_text()
    assert "__main__" not in Path(unnamed["script"]).read_text()


@pytest.mark.parametrize("first", ["", "import scale"])
def test_a_transform_and_a_program_never_take_each_others_modules(first):
    for folder, value in (("project", 7), ("program", 2)):
        Path(folder).mkdir()
        for name in ("scale", "model", "mine"):
            Path(folder, f"{name}.py").write_text(f"VALUE = {value}")
    Path("project/mine.py").write_text("import scale\ndef make(sample): return scale.VALUE")
    Path("program/train.py").write_text(
        f"{first}\nfrom feedbench import transforms\n"
        "value = transforms.own('project/mine.py:make').transform({})['data']\n"
        "import model, mine\nprint(value, model.VALUE, mine.VALUE)"
    )
    clash = subprocess.run([sys.executable, "program/train.py"], capture_output=True, text=True)
    assert "in this program scale is" in clash.stderr
    Path("program/scale.py").rename("program/renamed.py")
    Path("program/train.py").write_text(Path("program/train.py").read_text().replace("import scale", "import renamed"))
    assert subprocess.check_output([sys.executable, "program/train.py"], text=True) == "7 2 2\n"


def test_the_helpers_serve_a_loader_with_no_options(data_dir):
    ctx = helpers.loader_context(data_dir / "text", transforms.shared(data_dir / "text"), batch_size=8, num_workers=2)
    assert {"prefetch_factor": 2, "persistent_workers": True}.items() <= helpers.worker_settings(ctx).items()


def test_ray_data_keeps_the_stored_order_unshuffled(data_dir):
    folder = feedbench.audit(
        loader="ray", dataset="text", data_dir=data_dir, shuffle=False, ranks=1, batch_size=8
    ).folder
    for epoch in load_trial(folder, *finished_trials(folder)).ranks[0].epochs:
        assert epoch.ids.tolist() == list(range(211))
