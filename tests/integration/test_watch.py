"""`feedbench watch` on scripts that know nothing of it."""

import json
import os
import signal
import subprocess
import sys
import sysconfig
import venv
import zipfile
from pathlib import Path

import numpy as np
import pytest
from support import SCRIPTS, causes, cli, running, until, watched

import feedbench
from benchmarks.local_cluster import free_port

LOOPS = SCRIPTS / "loops.py"
ON_LOOPBACK = "--master-addr=127.0.0.1", "--nproc-per-node=2"


def slowest(cell):
    return cell["diagnosis"]["stages"][0]["name"]


def test_the_script_sees_and_prints_the_same_and_nothing_of_its_samples_or_secrets_is_stored(monkeypatch):
    Path("site").mkdir()
    Path("site/sitecustomize.py").write_text("MARK = 'their own'")
    monkeypatch.setenv("PYTHONPATH", f"{Path('site').resolve()}:{os.environ.get('PYTHONPATH', '/nowhere')}")
    command = sys.executable, LOOPS, "prints_all", "--hf-token", "hunter2", "--note=unmarked-secret"
    alone = subprocess.run(command, capture_output=True, text=True)
    inside = cli("watch", "--", *command)
    assert (inside.returncode, inside.stderr, alone.returncode) == (7, alone.stderr, 7)
    assert inside.stdout.startswith(alone.stdout)
    assert "their own" in alone.stdout
    assert "hunter2" not in inside.stdout.removeprefix(alone.stdout)

    stored = b""
    for path in filter(Path.is_file, Path("results").rglob("*")):
        stored += path.read_bytes()
        if path.suffix == ".npz":
            stored += b"".join(map(zipfile.ZipFile(path).read, zipfile.ZipFile(path).namelist()))
    assert [cell["samples"] for cell in feedbench.report().cells if cell["identified_by"] == "indices"] == [128, 128]
    for secret in b"hunter2", b"unmarked-secret", b"confidential", np.int64(7_654_321_005).tobytes():
        assert secret not in stored


def test_each_fault_of_a_loop_on_two_ranks_gets_its_cause():
    cells = watched("torchrun", *ON_LOOPBACK, f"--master-port={free_port()}", LOOPS, "on_ranks")
    cells.sort(key=lambda cell: int(cell["where"].partition(":")[2]))
    assert [(cell["role"], cell["verdict"], causes(cell)) for cell in cells] == [
        ("training", "pass", set()),
        ("training", "warn", {"epoch_not_passed"}),
        ("training", "fail", {"ranks_alike"}),
        ("validation", "warn", {"ranks_alike"}),
        ("training", "warn", {"seeds_alike"}),
    ]
    assert "Call set_epoch(epoch) on the sampler" in cells[1]["findings"][0]["message"]
    assert [(epoch["unique"], epoch["batches"]) for epoch in cells[0]["epochs"]] == [(128, [8, 8])] * 2


def test_streams_and_a_peek_that_is_no_epoch():
    unsplit, sound = watched(sys.executable, LOOPS, "streams")
    assert [epoch["unique"] for epoch in sound["epochs"]] == [128, 128]
    assert ("workers_alike" in causes(unsplit), "workers_alike" in causes(sound)) == (True, False)


def test_spawned_workers_in_an_environment_that_has_only_torch():
    venv.create(folder := Path("theirs").resolve(), symlinks=True)
    theirs = next(folder.glob("lib/*/site-packages"))
    for name in "torch*", "functorch", "numpy*", "nvidia", "typing_extensions.py", "sympy", "mpmath":
        for package in Path(sysconfig.get_path("purelib")).glob(name):
            (theirs / package.name).symlink_to(package)
    python = ["env", "-C", os.getcwd(), folder / "bin/python"]
    assert subprocess.run([*python, "-c", "import xxhash"], capture_output=True).returncode
    (cell,) = watched(*python, LOOPS, "spawned")
    assert (cell["verdict"], slowest(cell), cell["diagnosis"]["stages"][0]["where"]) == (
        "pass",
        "jitter",
        "loops.py:17",
    )
    assert "same_randomness" not in cell["checks_skipped"]


def test_each_librarys_loader(data_dir):
    names = "torchdata", "webdataset", "streaming", "litdata"
    cells = watched(sys.executable, SCRIPTS / "libraries.py", data_dir / "text", *names)
    assert [[epoch["unique"] for epoch in cell["epochs"]] for cell in cells] == [[211, 211]] * 4
    assert [cell["verdict"] for cell in cells if cell["verdict"] == "fail"] == []


@pytest.mark.parametrize(
    ("framework", "launcher"),
    [
        ("trainer", ["python"]),
        ("lightning", ["python"]),
        pytest.param("accelerate", ["accelerate", "launch", "--cpu"], marks=pytest.mark.long),
        *(pytest.param(name, ["torchrun", *ON_LOOPBACK], marks=pytest.mark.long) for name in ("trainer", "lightning")),
    ],
)
def test_frameworks_have_their_training_and_validation_told_apart(framework, launcher):
    training, validation = watched(*launcher, SCRIPTS / "frameworks.py", framework)
    assert [(cell["role"], cell["samples"]) for cell in (training, validation)] == [
        ("training", 128),
        ("validation", 48),
    ]
    assert [(epoch["unique"], epoch["duplicates"]) for epoch in training["epochs"]] == [(128, 0)] * 2
    assert (slowest(training), causes(training) - {"seeds_alike"}) == ("augment", set())


def test_it_answers_after_its_seconds_and_passes_each_signal_on_once():
    command = "feedbench", "watch", "--json", "--seconds", 1, "--", sys.executable, LOOPS, "endless"
    with open("answer", "w") as answer, running(*command, stdout=answer) as watch:
        until(lambda: Path("answer").read_text().endswith("\n}\n"))
        (cell,) = json.loads(Path("answer").read_text())["cells"]
        os.kill(watch.pid, signal.SIGUSR1)
        until(Path("signals").exists)
        os.killpg(watch.pid, signal.SIGUSR1)
        until(lambda: Path("signals").read_text().count("SIGUSR1") == 2)
        assert watch.poll() is None
        watch.terminate()
        assert watch.wait(30) == -signal.SIGTERM
    assert Path("signals").read_text().count("SIGUSR1") == 2
    assert feedbench.report().cells[0]["batches"] == cell["batches"] > 16


def test_a_run_that_is_killed_with_its_watch_leaves_its_record():
    with running("feedbench", "watch", "--", sys.executable, LOOPS, "endless") as watch:
        until(lambda: list(Path("results").rglob("*-pass1.npz")))
        os.killpg(watch.pid, signal.SIGKILL)
    (cell,) = feedbench.report(html="page.html").cells
    assert (cell["epochs"][0]["unique"], "jitter" in Path("page.html").read_text()) == (128, True)


@pytest.mark.parametrize(
    ("part", "workers"),
    [
        ("probe.fetch_notes.states", 0),
        ("watch.audited_pass.is_on_a_device", 1),
        *(pytest.param(part, 1, marks=pytest.mark.long) for part in ("probe.fetch_notes.states", "watch.files.save")),
    ],
)
def test_a_fault_in_the_probe_does_not_stop_the_training(part, workers):
    result = cli("watch", "--", sys.executable, LOOPS, "breaks_the_probe", part, workers)
    assert (result.returncode, result.stdout.splitlines()[0]) == (0, "batches 16")
    assert ("ZeroDivisionError" in result.stdout, "confidential" in result.stdout) == (True, False)


def test_no_loader_and_no_command():
    result = cli("watch", "--json", "--", "sh", "-c", "echo theirs; exit 3")
    assert (result.returncode, json.loads(result.stdout)["cells"]) == (3, [])
    assert ("theirs" in result.stderr, "torch DataLoader" in " ".join(result.stderr.split())) == (True, True)
    assert "failed, with status 3" in json.loads(result.stdout)["notes"][0]
    assert [cli("watch", *words).returncode for words in ([], ["--", "no-such-program"])] == [2, 2]


def test_report_joins_two_nodes_and_one_alone_blames_nothing():
    place = "--nnodes=2", "--nproc-per-node=1", "--master-addr=127.0.0.1", f"--master-port={free_port()}"
    with running("feedbench", "watch", "--", "torchrun", *place, "--node-rank=1", LOOPS, "split") as other:
        assert not cli("watch", "--", "torchrun", *place, "--node-rank=0", LOOPS, "split").returncode
        assert not other.wait(60)
    (cell,) = feedbench.report().cells
    assert (cell["ranks"], cell["verdict"], cell["epochs"][0]["unique"]) == (2, "pass", 128)
    min(Path("results/raw/runs").iterdir()).rename("moved")
    alone = feedbench.report()
    assert (alone.cells[0]["findings"], "lacks 1 rank" in alone.notes[0]) == ([], True)
