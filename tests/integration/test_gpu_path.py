"""What happens only beside a GPU. NVML and pinning are faked, since no test machine has one."""

import os
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from support import ROOT, cli, own

import feedbench
from feedbench.actors.contracts.record import finished_trials, load_trial
from feedbench.actors.measure.steps import ModelStep
from feedbench.actors.metrics import page_cache


@pytest.mark.long
def test_hidden_gpus_are_not_waited_for():
    """Ray counts the GPUs with its own copy of NVML's module."""
    with open("sitecustomize.py", "w") as file:
        file.write("import sys, pynvml\nsys.modules['ray._private.thirdparty.pynvml'] = pynvml\n")
    env = os.environ | {"PYTHONPATH": f"{ROOT}/tests/fake_nvml:{os.getcwd()}", "CUDA_VISIBLE_DEVICES": "-1"}
    result = cli("run", "--loader", own("sound"), "--samples", 240, "--smoke-test", "--node-timeout", 5, env=env)
    assert result.returncode == 0, result.stderr


def test_the_warm_up_pins_only_what_is_on_the_host(monkeypatch):
    class Given(Exception):
        pass

    def take(self, batch, arrived):
        raise Given(batch)

    step = ModelStep(torch.nn.Identity(), torch.device("cpu"), False, SimpleNamespace(count=1))
    step._device = torch.device("cuda")
    monkeypatch.setattr(ModelStep, "__call__", take)
    monkeypatch.setattr(torch.Tensor, "pin_memory", lambda tensor: "pinned")
    with pytest.raises(Given) as given:
        step.warm({"host": torch.ones(1), "device": (elsewhere := torch.ones(1, device="meta"))}, 0)
    assert given.value.args[0] == {"host": "pinned", "device": elsewhere}


def test_warming_the_cache_reports_its_progress():
    with open("file", "wb") as file:
        file.write(bytes(3 << 20))
    page_cache.empty(["file"])
    page_cache.warm(["file"], (progress := []).append)
    assert sum(progress) == 3 << 20


PINNED = """
import dataclasses, torch
from feedbench.actors.loaders import RayOptions
from feedbench.actors.loaders.recipes import ray_data
def make(ctx):
    devices = []
    torch.cuda.set_device = devices.append
    torch.Tensor.pin_memory = lambda tensor: tensor if devices[-1].index == 3 and tensor.ndim == 1 else None
    ctx = dataclasses.replace(ctx, device=torch.device("cuda:3"), options=RayOptions().model_dump())
    return ({"id": batch["id"]} for batch in ray_data.make(ctx) if batch["input_ids"] is None)
"""


@pytest.mark.usefixtures("ray_here")
class TestRayData:
    def test_it_pins_through_its_ranks_gpu(self, data_dir):
        with open("pinned.py", "w") as file:
            file.write("import ray\n" + PINNED)
        (cell,) = feedbench.audit(loader="pinned.py:make", dataset="tokens", data_dir=data_dir, epochs=1).cells
        assert (cell["error"], cell["verdict"]) == (None, "pass")

    def test_its_batches_follow_the_seed_and_the_epoch_even_when_epochs_are_cut_short(self, data_dir):
        def batches(**more):
            """As sets, since Ray's threads hand neighbouring batches over in any order."""
            folder = feedbench.audit(loader="ray", dataset="tokens", data_dir=data_dir, num_workers=1, **more).folder
            epochs = load_trial(folder, *finished_trials(folder)).ranks[0].epochs
            return [{tuple(ids) for ids in np.split(each.ids, each.sizes.cumsum()[:-1])} for each in epochs]

        whole, cut = batches(batch_size=8), batches(batch_size=8, max_batches=2)
        assert (cut[0] <= whole[0], cut[1] <= whole[1], whole[0] & whole[1]) == (True, True, set())
