"""`feedbench doctor`: each fault, its remedy, and its mended twin."""

import json
import os
import shutil
import subprocess
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from packaging.requirements import Requirement
from support import ROOT, can_mount, cell_of, cli, epoch_of, hardware, rank_of, record_of

from feedbench.actors.contracts.health import Card, NodeFacts, TorchBuild
from feedbench.actors.contracts.names import TINY_MODEL
from feedbench.analysis.health import gpu
from feedbench.analysis.health.node import same_versions, supported_versions
from feedbench.analysis.health.trials import clocks_check, ranks_check, sleep_check
from feedbench.orchestrator.cluster import admission, connection
from feedbench.orchestrator.cluster.nodes import Node
from feedbench.orchestrator.config.doctor_job import DoctorJob
from feedbench.orchestrator.doctor import checkup, trials
from feedbench.orchestrator.sweep.local_ranks import local_ranks

CU132 = TorchBuild("2.16.0+cu132", "13.2", ["sm_75", "sm_80", "sm_86", "sm_90", "sm_100", "sm_120"])
CU126 = TorchBuild("2.16.0+cu126", "12.6", ["sm_50", "sm_60", "sm_70", "sm_75", "sm_80", "sm_86", "sm_90"])
V100, L4, B200 = (Card(f"GPU-{name}", name, sm, True) for name, sm in (("V100", 70), ("L4", 89), ("B200", 100)))
SOUND = NodeFacts([L4], 1, True, None, "580.95", 13, CU132, 1 << 34, 65536, "/tmp", 1 << 37, None, {})
OLD_DRIVER = {"driver": "535.183", "driver_cuda": 12}


def failures(facts, ray_gpus=None):
    return [str(check) for check in gpu.gpu_checks(facts, ray_gpus) if check.status == "fail"]


@pytest.mark.parametrize(
    ("fault", "cause", "remedy", "mended"),
    [
        (OLD_DRIVER, "needs driver 580 or later, and the driver is 535.183", "2.16.0+cu126", {"torch": CU126}),
        (OLD_DRIVER | {"driver_cuda": None}, "needs driver 580", "2.16.0+cu126", {"torch": CU126}),
        ({"cards": [V100]}, "no kernels for V100 (sm_70)", "2.16.0+cu126", {"torch": CU126}),
        ({"cards": [B200], "torch": CU126}, "no kernels for B200", "2.16.0+cu132", {"torch": CU132}),
        (OLD_DRIVER | {"cards": [B200]}, "needs driver 580", "driver to 580 or later.", {"driver_cuda": 13}),
        ({"cards": [V100, B200], "visible_gpus": 2}, "no kernels", "CUDA_VISIBLE_DEVICES", {"visible_gpus": 1}),
        ({"torch": TorchBuild("2.16.0+cpu", None, [])}, "without CUDA", "2.16.0+cu132", {"torch": CU132}),
        ({"cards": [], "visible_gpus": 0, "nvml_error": "version mismatch"}, "mismatch", "reboot", vars(SOUND)),
    ],
)
def test_a_gpu_that_torch_cannot_use(fault, cause, remedy, mended):
    (said,) = failures(replace(SOUND, **fault))
    assert (cause in said, remedy in said) == (True, True), said
    assert failures(replace(SOUND, **fault | mended)) == []


def test_the_table_of_wheels_is_torchs_own():
    from torch.cuda import PYTORCH_RELEASES_CODE_CC

    theirs = {f"cu{cuda.replace('.', '')}": built["x86_64"] for cuda, built in PYTORCH_RELEASES_CODE_CC.items()}
    assert all(set(built) == theirs[name] for name, (_, built) in gpu._WHEELS.items())


@pytest.mark.parametrize(
    ("fault", "problem", "noted"),
    [
        ({}, "", []),
        (OLD_DRIVER, "cu126", []),
        ({"visible_gpus": 0}, "--num-gpus 0", []),
        ({"shm_free_bytes": 1}, "", ["--shm-size"]),
    ],
)
def test_a_sweep_refuses_a_node_on_which_no_trial_could_run(fault, problem, noted, monkeypatch):
    monkeypatch.setattr(admission.ray, "get", lambda answers, timeout: answers)
    monkeypatch.setattr(admission, "versions", dict)
    answers = hardware().model_copy(update={"has_cuda": True}), replace(SOUND, **fault)
    found = admission.admit(Node("id", "address", 8, 1, 0), answers, None)
    assert (bool(found.hardware), found.users_to_mend, problem in found.problem) == (not problem, bool(problem), True)
    assert [word in note for word, note in zip(noted, found.notes, strict=True)] == [True] * len(noted)


def test_libraries():
    wanted = [Requirement("torch>=2.16,<2.17"), Requirement("ray>=2.61")]
    assert "torch 2.11.0 is not" in supported_versions({"torch": "2.11.0"}, wanted).message
    assert supported_versions({"torch": "2.16.0+cu126", "ray": "2.61.0"}, wanted).status == "pass"
    assert same_versions({"torch": "2.14.0"}, {"torch": "2.14.1"}).status == "fail"
    assert same_versions({"torch": "2.16.0+cu132"}, {"torch": "2.16.0+cpu"}).status == "pass"


@pytest.mark.parametrize(("uuids", "status"), [("ab", "pass"), ("aa", "fail"), ("ac", "warn")])
def test_each_rank_has_a_gpu_of_its_own_that_nvml_knows(uuids, status):
    record = record_of(cell_of("a", ranks=2), 100)
    ranks = [rank.model_copy(update={"gpu_uuid": uuid}) for rank, uuid in zip(record.ranks, uuids, strict=True)]
    assert ranks_check(record.model_copy(update={"ranks": ranks}), True, 1, {"a", "b"})[0].status == status


def timed(wait, step):
    rank = rank_of([epoch_of([[0]] * 20, wait=np.array([9] + [wait] * 19), step=step)])
    return record_of(cell_of("a"), 1, ranks=[rank.model_copy(update={"step_alone_seconds": 0.04})])


def test_clocks_that_misread_the_pace_or_take_queued_work_for_waiting_fail():
    records = timed(0.04, 0.04), timed(0.05, 0.04), timed(0.075, 0.005)
    assert [clocks_check(record, 0.08).status for record in records] == ["pass", "fail", "fail"]
    assert [sleep_check(records[:1], [record]).status for record in records[::2]] == ["pass", "warn"]


def test_the_trials_for_a_gpu_run_with_a_model_on_the_cpu():
    with local_ranks(trials.preload(TINY_MODEL), connection.STAY_ON_THIS_MACHINE) as crew:
        clocks, sleep = trials.step_checks(crew.run, TINY_MODEL, on_gpu=False)
    assert ("was timed at" in clocks.message, "imitates training tiny at batch 64" in sleep.message) == (True, True)


def checks_of(result):
    document = json.loads(result.stdout)
    assert (result.returncode, all(c["remedy"] for c in document["checks"] if c["status"] == "fail")) == (
        int(not document["fit"]),
        True,
    )
    return {check["name"]: check for check in document["checks"]}


def test_one_machine_needs_no_ray_and_is_left_as_it_was(tmp_path_factory):
    (folder := tmp_path_factory.mktemp("without")).joinpath("ray.py").write_text("raise SystemExit('Ray was imported')")
    checks = checks_of(cli("doctor", "--json", env=os.environ | {"PYTHONPATH": str(folder)}))
    assert {checks[name]["status"] for name in ("libraries", "output", "all_reduce")} == {"pass"}
    assert "was timed at" in checks["clocks"]["message"]
    assert os.listdir() == []


@pytest.mark.skipif(not can_mount(), reason="cannot mount a small /dev/shm")
def test_an_unfit_machine():
    Path("file").touch()
    doctor = "feedbench doctor --json --output-dir file/results --data-dir absent"
    command = [
        "unshare",
        "--mount",
        "sh",
        "-c",
        f"mount -t tmpfs -o size=64m none /dev/shm && ulimit -n 256 && {doctor}",
    ]
    env = os.environ | {"PYTHONPATH": str(ROOT / "tests/fake_nvml")}
    checks = checks_of(subprocess.run(command, env=env, capture_output=True, text=True))
    failed = {name for name, check in checks.items() if check["status"] == "fail"}
    assert failed == {"shm", "open_files", "output", "data", "driver"}


def test_a_shard_that_kept_its_size_and_lost_its_content(data_dir):
    shutil.copytree(data_dir / "text", "data/text")
    job = DoctorJob.build({"data_dir": "data"})
    assert checkup._data(job, []).status == "pass"
    shard = next(Path("data/text/arrow").iterdir())
    shard.write_bytes(bytes(shard.stat().st_size))
    assert "damaged in" in checkup._data(job, []).message
