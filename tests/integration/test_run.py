"""`run` on an embedded Ray."""

import json
import os
import re
import shutil
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest
from support import by_function, cli, in_memory, kinds, marked_processes, own, until

import feedbench
from feedbench.actors.contracts.record import finished_trials, load_trial

EPOCH_KEYS = [
    "loader",
    "dataset",
    "batch_size",
    "num_workers",
    "epoch",
    "step",
    "samples_per_sec",
    "total_samples",
    "batches",
    "elapsed_sec",
    "data_stall_pct",
    "gpu_util_pct",
    "gpu_util_min",
    "gpu_mem_gb",
    "cpu_util_pct",
    "ram_used_gb",
    "shm_used_gb",
    "shm_peak_gb",
    "hostname",
    "gpu_name",
    "timestamp",
]


def _can_unshare():
    return shutil.which("ip") and subprocess.run(["unshare", "--net", "true"], capture_output=True).returncode == 0


def test_the_smoke_test_stays_on_loopback_and_leaves_its_results():
    """Where the network can be unshared, the kernel counts each attempt to reach an address that is not loopback."""
    for name in ("actors", "analysis", "orchestrator"):
        Path(f"{name}.py").write_text("raise SystemExit('a module of the user')")
    run = "feedbench run --smoke-test --profile --json >out.json 2>err.txt & "
    watch = "while kill -0 $! 2>/dev/null; do ss -Hltun >>listening; sleep 1; done; wait $!"
    counted = f"ip link set lo up; {run}{watch} && nstat -asz IpOutNoRoutes Ip6OutNoRoutes >routes"
    command = ["unshare", "--net", "sh", "-c", counted] if _can_unshare() else ["sh", "-c", run + "wait $!"]
    env = {name: value for name, value in os.environ.items() if not name.startswith(("RAY_", "HF_"))}
    status = subprocess.run(command, env=env | {"HOME": os.getcwd(), "PYTHONPATH": "."}).returncode
    assert status == 0, Path("err.txt").read_text()
    if _can_unshare():
        assert re.findall(r"OutNoRoutes +(\d+)", Path("routes").read_text()) == ["0", "0"]
        assert all("127.0.0.1" in line.split()[4] for line in Path("listening").read_text().splitlines())

    document = json.loads(Path("out.json").read_text())
    assert [cell["loader"] for cell in document["cells"]] == ["webdataset", "streaming", "ray"]
    assert "built-in generated sample" in " ".join(document["notes"])
    assert not re.search(r"raylet|INFO|WARNING|pid=|\d+ I \d+", Path("err.txt").read_text())
    for cell in document["cells"]:
        assert (cell["status"], cell["verdict"], cell["epochs"][0]["batches"]) == ("ok", "pass", [20])
        assert cell["samples_per_sec"] == cell["unique_samples_per_sec"] > 0
        epoch = json.loads(
            Path(f"results/raw/{cell['loader']}_text_bs64_w{cell['num_workers']}_epoch0.json").read_text()
        )
        assert set(EPOCH_KEYS) <= epoch.keys()
        assert epoch["samples_per_sec"] == pytest.approx(1280 / epoch["elapsed_sec"])
        assert epoch["cpu_util_pct"] > 0 < epoch["ram_used_gb"]
        trace = json.loads(Path(f"results/raw/profiles/{cell['loader']}_text_bs64/epoch0.json").read_text())
        steps = {event["name"] for event in trace["traceEvents"] if event["name"].startswith("ProfilerStep")}
        assert steps == {f"ProfilerStep#{number}" for number in range(2, 7)}
    assert json.loads(cli("report", "--json").stdout)["cells"] == document["cells"]


@pytest.mark.parametrize("stop", [signal.SIGINT, pytest.param(signal.SIGKILL, marks=pytest.mark.long)])
def test_a_stopped_run_leaves_no_process_and_resumes_what_is_unfinished(tmp_path, stop):
    options = {"folder": str(tmp_path), "free": 1}
    job = {
        "loader": own("waits_for_a_file"),
        "samples": 240,
        "num_workers": 1,
        "epochs": 1,
        "repeats": 2,
        "options": options,
    }
    Path("job.yaml").write_text(json.dumps(job))
    scratch_before = set(Path(tempfile.gettempdir()).glob("feedbench-*-0"))
    env = os.environ | {"FEEDBENCH_TEST_MARK": str(tmp_path)}
    process = subprocess.Popen(
        ["feedbench", "run", "job.yaml"],
        env=env,
        stdout=subprocess.PIPE,
        text=True,
        start_new_session=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # a background job inherits it ignored
    )
    until(lambda: len(list(tmp_path.glob("began-*"))) == 2)
    (os.killpg if stop == signal.SIGINT else os.kill)(process.pid, stop)
    table = process.communicate(timeout=60)[0]
    if stop == signal.SIGINT:
        assert (process.returncode, "incomplete" in table) == (130, True)
    until(lambda: not marked_processes(str(tmp_path)), 2 if stop == signal.SIGINT else 30)
    assert set(Path(tempfile.gettempdir()).glob("feedbench-*-0")) <= scratch_before
    (run,) = Path("results/raw/runs").iterdir()
    assert len(finished_trials(str(run))) == 1
    if stop == signal.SIGKILL:
        changed = cli("run", "job.yaml", "--resume", "--epochs", 2)
        assert (changed.returncode, "epochs was 1 and is 2" in changed.stderr) == (2, True)
        Path("go").touch()
        (cell,) = json.loads(cli("run", "job.yaml", "--resume", "--json").stdout)["cells"]
        assert (len(cell["repeats"]), len(list(tmp_path.glob("began-*"))), os.listdir(run.parent)) == (2, 3, [run.name])


def assert_tune_agrees(results):
    from ray import tune

    from feedbench.orchestrator.sweep.trainable import TuneTrial

    experiment = f"{results.folder}/tune"
    grid = {each.config["loader"]: each for each in tune.ResultGrid(tune.ExperimentAnalysis(experiment))}
    assert len(tune.Tuner.restore(experiment, TuneTrial).get_results()) == len(grid) == len(results.cells)
    for cell in results.cells:
        trial = grid[cell["loader"]]
        assert {axis: cell[axis] for axis in ("batch_size", "ranks", "options")}.items() <= trial.config.items()
        if cell["error"]:
            assert cell["error"] in str(trial.error)
        else:
            assert {
                key: cell[key] for key in ("samples_per_sec", "data_stall_pct", "verdict")
            }.items() <= trial.metrics.items()


@pytest.mark.usefixtures("ray_here")
class TestOnOneRay:
    def run(self, names, **settings):
        usual = {"samples": 240, "batch_size": 8, "num_workers": 2, "epochs": 1, "repeats": 1}
        return feedbench.run(loader=[own(name) for name in names.split()], **usual | settings)

    def test_each_fault_fails_its_own_cell_with_its_cause(self):
        causes = {
            "raises": r"rank 1: KeyError: 'a planted error' \(planted.py, line \d+\)",
            "raises_in_a_worker": "ZeroDivisionError",
            "runs_out_of_memory": "rank 1: out of memory at batch size 8",
            "is_killed": "rank 1: the process was killed by SIGKILL",
            "loses_a_worker": "DataLoader worker",
            "hangs": "no progress for 3 s, with rank 1 waiting for a batch in epoch 0",
        }
        results = self.run(" ".join([*causes, "sound", "uneven"]), ranks=2, step="sleep:1", stall_timeout=3)
        cells = by_function(results.cells)
        for name, cause in causes.items():
            assert (cells[name]["status"], cells[name]["samples_per_sec"]) == ("failed", None)
            assert re.search(cause, cells[name]["error"])
        assert "_planted_hang" in load_trial(results.folder, cells["hangs"]["name"] + "-r0").log
        assert (cells["sound"]["verdict"], kinds(cells["uneven"])["uneven_ranks"]) == ("pass", "fail")
        assert [cell["loader"] for cell in results.cells if cell["recommended"]] == [own("sound")]
        assert not list(Path("/dev/shm").glob("feedbench-test-*"))
        assert_tune_agrees(results)
        assert sorted(path.name for path in Path("results/raw").glob("*.json")) == [
            f"planted-{name}_own_bs8_w2_ranks2_epoch0.json" for name in ("sound", "uneven")
        ]

    def test_planted_bottlenecks_are_told_apart(self):
        bounds = {
            "instant": "step",
            "slow_to_start": "start-up",
            "one_slow_rank": "slow rank",
            "slow_to_read": "reading",
            "slow_to_decode": "transform",
            "slow_to_hand_over": "hand-over",
        }
        cells = by_function(self.run(" ".join(bounds), ranks=2, num_workers=1, step="sleep:5", epochs=2).cells)
        assert {name: cell["diagnosis"]["bound_by"] for name, cell in cells.items()} == bounds
        assert cells["slow_to_read"]["diagnosis"]["stages"][0]["where"].startswith("planted.py:")
        slow = cells["one_slow_rank"]  # sleeps can only overrun, so these bounds hold on any machine
        assert slow["samples_per_sec"] <= 16 / 0.035 * 1.01
        assert slow["data_stall_pct"] > 60
        assert cells["slow_to_decode"]["cpu_seconds_per_sample"] >= 0.0045

    @pytest.mark.long
    def test_keeping_workers_alive_cures_a_slow_start(self):
        names = "workers_start_slowly workers_are_kept"
        restarted, kept = self.run(names, num_workers=1, step="sleep:2", epochs=3).cells
        assert "keep workers alive" in restarted["diagnosis"]["message"]
        assert kept["later_epochs_samples_per_sec"] > 2 * restarted["later_epochs_samples_per_sec"]

    def test_ddp_keeps_the_ranks_weights_equal_and_survives_uneven_ranks(self):
        settings = {"ranks": 2, "model": own("model"), "id_key": 1}
        assert self.run("tuples", **settings).cells[0]["verdict"] == "pass"
        first, second = (Path(f"weights-{rank}.txt").read_text().split() for rank in range(2))
        assert first == second
        assert len(set(first)) == len(first) > 15
        for step in ("train", "forward"):
            assert self.run("uneven_tuples", step=step, **settings).cells[0]["epochs"][0]["batches"] == [20, 10]

    def test_a_users_transform_swept_options_and_a_cold_cache(self, data_dir):
        options = {"prefetch_factor": 3, "webdataset": {"shuffle_buffer": [1, 200]}}
        settings = {
            "dataset": "text",
            "data_dir": data_dir,
            "batch_size": 8,
            "num_workers": 1,
            "epochs": 2,
            "repeats": 1,
        }
        more = {"transform": own("transform"), "options": options, "cache": "cold", "diagnose": True}
        results = feedbench.run(loader=["webdataset", "hf"], **settings, **more)
        small, large, hf = results.cells
        assert [kinds(cell) for cell in results.cells] == [{"poor_shuffle": "warn"}, {}, {}]
        assert hf["options"] == {"prefetch_factor": 3, "persistent_workers": True, "shuffle_buffer": 1000}
        assert small["shuffle_score"] < 0.3 < 0.7 < large["shuffle_score"]
        assert (hf["resident_fraction"] > 0.5, "was not cold" in " ".join(results.notes)) == (in_memory(data_dir),) * 2
        assert hf["diagnosis"]["cold_samples_per_sec"] > 0 < hf["diagnosis"]["loader_alone_samples_per_sec"]
        assert Path("results/raw/webdataset_text_bs8_w1_shuffle_buffer=200_epoch1.json").exists()

    def test_tune_confirms_its_choice_and_writes_a_script_that_runs(self, data_dir):
        space = {"loader": ["hf-map", "webdataset"], "num_workers": [0, 1], "options": {"prefetch_factor": 2}}
        results = feedbench.tune(dataset="text", data_dir=data_dir, batch_size=8, step="sleep:2", repeats=2, **space)
        (winner,) = [cell for cell in results.cells if cell["recommended"]]
        assert (len(winner["repeats"]), winner["verdict"]) == (2, "pass")
        assert sum("screened" in cell["marks"] for cell in results.cells) >= 4
        assert results.advice == feedbench.report().advice
        output = subprocess.check_output([sys.executable, f"{results.folder}/{winner['name']}.py"], text=True)
        assert "epoch 1: 27 batches" in output
