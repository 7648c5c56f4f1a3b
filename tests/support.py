"""Helpers that several test modules share."""

import io
import json
import os
import pickle
import shutil
import socket
import subprocess
import time
from contextlib import contextmanager, nullcontext
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import psutil
import pytest
from PIL import Image

from benchmarks.local_cluster import kill_tree
from feedbench.actors.contracts.declaration import Declaration
from feedbench.actors.contracts.job import Job, Step
from feedbench.actors.contracts.record import (
    Hardware,
    NodeRecord,
    RankEpoch,
    RankRecord,
    RunRecord,
    TrialRecord,
    save_trial,
)
from feedbench.actors.contracts.trial import Cell
from feedbench.orchestrator.sweep import run_folder

ROOT = Path(__file__).parents[1]
LOADERS, SCRIPTS = ROOT / "tests/loaders", ROOT / "tests/scripts"


def own(name, file="planted"):
    return f"{LOADERS}/{file}.py:{name}"


def write_jsonl(path, rows):
    Path(path).write_text("".join(json.dumps({"text": r} if isinstance(r, str) else r) + "\n" for r in rows))
    return path


def colour_of(number):
    return number, 255 - number, 7


def image_bytes(kind="JPEG", mode="RGB", colour=(200, 40, 40), size=(40, 30), **options):
    Image.new("RGB", size, colour).convert(mode).save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


def stored(prepared):
    """A prepared data set's samples, from its Parquet files."""
    import pyarrow.parquet as pq

    return pq.read_table(prepared.path("parquet")).to_pylist()


def cli(*arguments, **how):
    return subprocess.run(["feedbench", *map(str, arguments)], capture_output=True, text=True, timeout=280, **how)


def watched(*command, settings=()):
    """The cells of a command that succeeds."""
    result = cli("watch", "--json", *settings, "--", *command)
    assert not result.returncode, result.stderr
    assert "probe met a fault" not in result.stdout, result.stderr
    return json.loads(result.stdout)["cells"]


def kinds(cell):
    return {finding["kind"]: finding["severity"] for finding in cell["findings"]}


def causes(cell):
    assert cell["status"] == "ok", cell["error"]
    return {finding["cause"] for finding in cell["findings"]}


def message(cell, kind):
    return next(finding["message"] for finding in cell["findings"] if finding["kind"] == kind)


def by_function(cells):
    return {cell["loader"].rpartition(":")[2]: cell for cell in cells}


def until(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.1)
    return value


def listens(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


def needs(*programs):
    """In CI a missing program is an error, so that a broken install cannot pass as a skip."""
    missing = [program for program in programs if not shutil.which(program) and not os.environ.get("CI")]
    return pytest.mark.skipif(bool(missing), reason=f"{' and '.join(missing)} must be installed: see .ci/run")


needs_browser = needs("chromium", "chromedriver")


@contextmanager
def running(*command, **how):
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    process = subprocess.Popen(list(map(str, command)), start_new_session=True, **quiet | how)
    try:
        yield process
    finally:
        kill_tree(process)


def marked_processes(mark):
    """The live processes that inherited FEEDBENCH_TEST_MARK. Those that Ray retitles lose it, so folders count too."""
    found = []
    for process in psutil.process_iter(["environ", "cwd", "status", "cmdline"]):
        info = process.info
        is_ours = (info["environ"] or {}).get("FEEDBENCH_TEST_MARK") == mark or info["cwd"] == mark
        if is_ours and info["status"] != psutil.STATUS_ZOMBIE and process.pid != os.getpid():
            found.append(info["cmdline"])
    return found


@contextmanager
def chromium(width=1280):
    from selenium import webdriver

    options = webdriver.ChromeOptions()
    options.binary_location = shutil.which("chromium")
    flags = "headless disable-gpu disable-quic no-first-run disable-background-networking disable-component-update"
    for flag in [*flags.split(), "disable-sync", *["no-sandbox"] * (os.geteuid() == 0)]:
        options.add_argument(f"--{flag}")
    options.add_argument("--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1")
    options.set_capability("goog:loggingPrefs", {"browser": "ALL"})
    with webdriver.Chrome(options, webdriver.ChromeService(shutil.which("chromedriver"))) as browser:
        size = {"width": width, "height": 900, "deviceScaleFactor": 1, "mobile": False}
        browser.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", size)
        yield browser


def epoch_of(batches, workers=0, declared=None, stopped="drained", wait=0.001, step=0.01, **more):
    """A rank's epoch from lists of ids, which its workers made in turn."""
    finished = np.cumsum(np.broadcast_to(np.add(wait, step), len(batches)))
    made = np.arange(len(batches)) % workers if workers else np.full(len(batches), -1)
    fields = {
        "started": 0,
        "arrived": finished - step,
        "finished": finished,
        "sizes": np.array([len(batch) for batch in batches], np.int32),
        "workers": made,
        "ids": np.concatenate([np.asarray(batch) for batch in batches]) if len(batches) else np.empty(0, np.int64),
        "worker_batches": np.bincount(made, minlength=workers).tolist() if workers else None,
        "declared_batches": declared,
        "stopped": stopped,
    }
    return RankEpoch(**fields | more)


def rank_of(epochs, rank=0, **declared):
    return RankRecord(rank=rank, node=0, declaration=Declaration(**declared), epochs=epochs)


def hardware(cpu="Test CPU"):
    facts = {"hostname": "node", "has_cuda": False, "address": "127.0.0.1", "cpus": 8, "memory_bytes": 32 * 10**9}
    return Hardware(cpu=cpu, gpu_names={}, gpu_driver=None, **facts)


def cell_of(loader, batch_size=8, workers=2, ranks=1, dataset="text", **options):
    slug = "".join(filter(str.isalnum, loader)) + "".join(map(str, options.values()))
    name = f"{slug}-{dataset}-bs{batch_size}-w{workers}" + f"-ranks{ranks}" * (ranks > 1)
    shape = {"batch_size": batch_size, "num_workers": workers, "ranks": ranks}
    return Cell(name=name, loader=loader, dataset=dataset, options=options, **shape)


def record_of(cell, rate, repeat=0, cpu="Test CPU", twice=False, batches=20, epochs=2, **more):
    """A trial in which a loader delivered every sample at a given rate, or with `twice` half of them twice."""
    rng, samples = np.random.default_rng(repeat), batches * cell.batch_size * cell.ranks
    orders = [rng.permutation(samples).reshape(cell.ranks, batches, -1) // (1 + twice) for _ in range(epochs)]
    period = cell.batch_size * cell.ranks / rate
    ranks = [
        rank_of([epoch_of(order[rank], wait=period / 4, step=period * 3 / 4) for order in orders], rank)
        for rank in range(cell.ranks)
    ]
    fields = {
        "timestamp": "2026-01-01T00:00:00+00:00",
        "seconds": 1,
        "own_data": False,
        "shuffle": True,
        "ranks": ranks,
    }
    fields |= {"step": Step(kind="sleep", sleep_ms=5), "nodes": [NodeRecord(hardware=hardware(cpu), readings=[])]}
    return TrialRecord(cell=cell, repeat=repeat, **fields | {"samples": samples} | more)


def save_run(output_dir, records, versions=None, **job):
    """A run's folder that holds these trials."""
    run = RunRecord(
        name=run_folder.new_name(),
        command="run",
        timestamp="2026-01-01T00:00:00+00:00",
        job=Job.build({"step": "sleep:5", "epochs": 2} | job).model_dump(exclude={"all", "resume"}, exclude_none=True),
        job_digest="",
        versions=versions or {"torch": "2.14.1"},
        hardware=[hardware()],
        datasets={},
        cells=list({record.cell.name: record.cell for record in records}.values()),
        repeats=max(record.repeat for record in records) + 1,
        notes=[],
    )
    run_folder.save_run(folder := f"{output_dir}/runs/{run.name}", run)
    for record in records:
        save_trial(folder, record)
    return folder


def can_mount():
    return (
        bool(shutil.which("unshare"))
        and not subprocess.run(["unshare", "--mount", "true"], capture_output=True).returncode
    )


@contextmanager
def tasks_in_this_process():
    """Prepare's tasks run in turn with no Ray, on copies of their arguments as they would have there."""

    def in_order(task, calls, sparingly=False):
        return (task(*pickle.loads(pickle.dumps(call))) for call in calls)

    runner = SimpleNamespace(cores=2, share=lambda value: value, in_order=in_order)
    with pytest.MonkeyPatch.context() as patched:
        patched.setattr("feedbench.orchestrator.prepare.driver.task_runner", lambda *_: nullcontext(runner))
        patched.setenv("TOKENIZERS_PARALLELISM", "false")  # which a task sets, so that it is put back
        yield


def in_memory(path):
    """Whether a file system has no disk to be read from again."""
    return subprocess.check_output(["stat", "-f", "-c", "%T", path], text=True).strip() in ("tmpfs", "ramfs")
