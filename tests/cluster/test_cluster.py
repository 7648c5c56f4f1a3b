"""A real cluster on loopback: a head without a CPU, and two nodes with two logical GPUs each."""

import json
import os
import re
import shutil
import subprocess
import time
import urllib.parse
import urllib.request
from contextlib import suppress
from datetime import datetime
from pathlib import Path

import psutil
import pytest
from s3_store import PRIVATE, far_away, pointed_at, s3_store, upload
from support import ROOT, SCRIPTS, chromium, listens, needs, needs_browser, own, running, until, write_jsonl

import feedbench
from benchmarks.local_cluster import HEAD, LocalCluster, free_port
from feedbench.actors.contracts.record import finished_trials, load_trial
from feedbench.analysis.report import grafana

WORKERS = ("127.0.0.2", "127.0.0.4")
GPU_NODE = ("--num-cpus=2", "--num-gpus=2")
WITH_FAKE_GPU = {"PYTHONPATH": str(ROOT / "tests/fake_nvml")}
_PATIENCE = 500
QUICK_TO_NOTICE = {"RAY_health_check_period_ms": "1000", "RAY_health_check_timeout_ms": "5000"}


@pytest.fixture(scope="module")
def cluster():
    with LocalCluster("--num-cpus=0", environment=WITH_FAKE_GPU | QUICK_TO_NOTICE) as started:
        for address in WORKERS:
            started.add(address, *GPU_NODE)
        yield started


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    """What a user submits: the tracked files."""
    folder = tmp_path_factory.mktemp("project")
    for name in ("feedbench", "actors", "analysis", "orchestrator", "jobs"):
        shutil.copytree(ROOT / name, folder / name, symlinks=True, ignore=shutil.ignore_patterns("__pycache__"))
    return folder


def finish(job, status=0):
    try:
        output = job.communicate(timeout=_PATIENCE)[0]
    finally:
        job.kill()  # or it would hold the nodes that the next test needs
    assert job.returncode == status, output
    return output


def begun(job, folder, count=1):
    """The files by which that many of a job's ranks have said that they run."""
    until(lambda: job.poll() is not None or len(list(folder.glob("began-*"))) >= count)
    assert job.poll() is None, job.communicate()[0]
    return list(folder.glob("began-*"))


def get(url, token=None):
    request = urllib.request.Request(url, headers={"Authorization": f"Bearer {token}"} if token else {})
    with urllib.request.urlopen(request, timeout=30) as response:
        return response.read().decode()


def state(cluster, kind):
    return json.loads(get(f"{cluster.dashboard}/api/v0/{kind}?limit=9999", cluster.token))["data"]["result"]["result"]


def assert_nothing_is_left(cluster):
    def left():
        groups = [group for group in state(cluster, "placement_groups") if group["state"] != "REMOVED"]
        actors = [a["class_name"] for a in state(cluster, "actors") if a["state"] == "ALIVE"]
        servers = [p for p in psutil.process_iter(["cmdline"]) if "fork_server" in " ".join(p.info["cmdline"] or ())]
        return groups + servers + [name for name in actors if re.search("Sampler|Broker|Train|Cleaner|Reserver", name)]

    with suppress(AssertionError):
        until(lambda: not left(), 40)
    assert left() == []


def trials(output_dir):
    folder = feedbench.report(output_dir).folder
    return [load_trial(folder, name) for name in finished_trials(folder)]


def places(record):
    return {node.hardware.address for node in record.nodes}


def holding(folder, **more):
    """A job file whose trials wait for the file `go`."""
    job = {
        "loader": own("waits_for_a_file"),
        "samples": 240,
        "batch_size": 8,
        "num_workers": 1,
        "epochs": 1,
        "repeats": 1,
        "stall_timeout": 120,
        "node_timeout": 60,
    }
    folder.mkdir(exist_ok=True)
    job |= {"options": {"folder": str(folder)}, "output_dir": str(folder / "out")}
    (folder / "job.yaml").write_text(json.dumps(job | more))
    return "python", "jobs/benchmark.py", folder / "job.yaml"


@pytest.fixture(scope="module")
def swept(cluster, project, tokenizer, tmp_path_factory):
    """The records of a prepare and a sweep."""
    tmp_path = tmp_path_factory.mktemp("corpus")
    documents = write_jsonl(tmp_path / "corpus.jsonl", (ROOT / "README.md").read_text().splitlines() * 50)
    prepare = "python", "jobs/prepare_dataset.py", "--formats", "parquet", "webdataset", "--shards", 16
    output = finish(cluster.submit(*prepare, "--input", documents, "--tokenizer", tokenizer, folder=project))
    assert "on 4 cores" in output
    grid = "--loader", "webdataset", "ray", "--ranks", 2, 4, "--num-workers", 1, "--step", "sleep:20"
    finish(cluster.submit("python", "jobs/benchmark.py", *grid, "--smoke-test", "--max-batches", 10, folder=project))

    return trials(cluster.home / "feedbench/results/raw")  # a relative path left the job's temporary copy


@pytest.mark.long
def test_an_imitated_store_serves_ranks_and_tasks_on_two_nodes(cluster, project, data_dir, tmp_path):
    grid = "--loader", "arrow", "ray", "--ranks", 4, "--num-workers", 1, "--batch-size", 8, "--step", "none"
    where = "--data-dir", data_dir, "--dataset", "text", "--imitate-storage", "5:50", "--output-dir", tmp_path
    finish(cluster.submit("python", "jobs/benchmark.py", *grid, *where, "--smoke-test", folder=project))
    assert [places(record) for record in trials(tmp_path)] == [set(WORKERS)] * 2
    for cell in feedbench.report(tmp_path).cells:
        assert (cell["epochs"][0]["unique"] >= 208, cell["requests"] >= 12) == (True, True)


def test_prepare_and_a_sweep_through_ray_job_submit(cluster, swept):
    records = swept
    assert [(record.error, record.foreign_cpus) for record in records] == [(None, 0)] * 4
    assert {frozenset(places(r)) for r in records if r.cell.ranks == 4} == {frozenset(WORKERS)}
    assert [len(places(r)) for r in records if r.cell.ranks == 2] == [1, 1]
    spans = [(places(r), r.nodes[0].readings[0].time, r.nodes[0].readings[-1].time) for r in records]
    for index, (nodes, start, end) in enumerate(spans):
        assert not any(nodes & others and start < b and a < end for others, a, b in spans[:index])
    assert {cell["verdict"] for cell in feedbench.report(cluster.home / "feedbench/results/raw").cells} == {"pass"}

    addresses = {node["node_id"]: node["node_ip"] for node in state(cluster, "nodes")}
    tasks, nodes_by_job = state(cluster, "tasks"), {}
    for task in tasks:
        if task["name"].startswith("ReadParquet") and task["node_id"]:
            nodes_by_job.setdefault(task["job_id"], set()).add(addresses[task["node_id"]])
    assert sum(len(nodes) > 1 for nodes in nodes_by_job.values()) <= 1  # Ray may not hear of a short job's tasks
    assert HEAD not in set().union(*nodes_by_job.values())
    assert {addresses[task["node_id"]] for task in tasks if task["name"] == "make_shard"} == set(WORKERS)
    assert [task["state"] for task in tasks if task["name"] == "webdataset-text-bs64-w1-ranks2"] == ["FINISHED"]
    assert_nothing_is_left(cluster)


def test_watch_inside_a_submitted_job(cluster, project, tmp_path):
    command = (
        "python",
        "-m",
        "feedbench",
        "watch",
        "--output-dir",
        tmp_path,
        "--",
        "python",
        SCRIPTS / "loops.py",
        "streams",
    )
    assert "workers_alike" in finish(cluster.submit(*command, folder=project))
    assert len(feedbench.report(tmp_path).cells) == 2


@pytest.mark.long
def test_a_scripts_loader_is_swept_across_two_nodes(cluster, tmp_path):
    grid = "--ranks", 4, "--num-workers", 0, 1, "--step", "sleep:5", "--epochs", 1, "--repeats", 1
    finish(
        on_cluster(
            cluster, "feedbench", "run", "--script", f"{SCRIPTS}/loops.py split", *grid, "--output-dir", tmp_path
        )
    )
    assert [places(record) for record in trials(tmp_path)] == [set(WORKERS)] * 2
    assert [cell["epochs"][0]["unique"] for cell in feedbench.report(tmp_path).cells] == [128, 128]


@needs_browser
def test_the_dashboard_lists_trials_by_name(cluster, swept):
    job = next(task["job_id"] for task in state(cluster, "tasks") if task["name"].startswith("webdataset-text"))
    with chromium(1500) as browser:
        browser.execute_cdp_cmd("Network.enable", {})
        browser.execute_cdp_cmd(
            "Network.setExtraHTTPHeaders", {"headers": {"Authorization": f"Bearer {cluster.token}"}}
        )
        browser.get(f"{cluster.dashboard}/#/jobs/{job}")
        until(lambda: "webdataset-text-bs64-w1-ranks2" in browser.page_source, 60)
        browser.save_screenshot("dashboard.png")


@pytest.mark.long
@needs("prometheus", "prometheus-pushgateway")
def test_two_sweeps_keep_to_their_own_nodes_and_every_panel_has_data(cluster, project, tmp_path):
    gateway, prometheus = free_port(), free_port()
    config = (ROOT / "monitoring/prometheus.yml").read_text().replace("localhost:9091", f"127.0.0.1:{gateway}")
    Path("prometheus.yml").write_text(config.replace("/tmp/ray", f"{cluster.home}/ray"))

    Path("ray-token").write_text(cluster.token)

    def series(expression):
        query = urllib.parse.quote(expression.replace("$loader", ".*").replace("$dataset", ".*"))
        return json.loads(get(f"http://127.0.0.1:{prometheus}/api/v1/query?query={query}"))["data"]["result"]

    with (
        running("prometheus-pushgateway", f"--web.listen-address=127.0.0.1:{gateway}", "--persistence.file="),
        running(
            "prometheus",
            "--config.file=prometheus.yml",
            "--storage.tsdb.path=tsdb",
            f"--web.listen-address=127.0.0.1:{prometheus}",
        ),
    ):
        until(lambda: listens(gateway) and listens(prometheus))
        first = cluster.submit(*holding(tmp_path / "a", pushgateway=f"127.0.0.1:{gateway}"), folder=project)
        begun(first, tmp_path / "a")
        second = cluster.submit(
            *holding(tmp_path / "b", pushgateway=f"127.0.0.1:{free_port()}", batch_size=4), folder=project
        )
        began = [begun(job, tmp_path / name)[0] for job, name in ((first, "a"), (second, "b"))]
        assert until(began[0].read_text) != until(began[1].read_text)

        shipped = json.loads((ROOT / "monitoring/grafana-dashboard.json").read_text())
        assert shipped == grafana.dashboard()
        for panel in shipped["panels"]:  # one sweep is seen through the gateway, the other through Ray alone
            until(
                lambda panel=panel: {s["metric"]["node"] for s in series(panel["targets"][0]["expr"])} == set(WORKERS),
                60,
            )
        (pushed,) = series("gpu_util_pct")
        assert (pushed["value"][1], pushed["metric"]["gpu"], pushed["metric"]["batch_size"]) == ("73", "0", "8")

        for name in "ab":
            (tmp_path / name / "go").touch()
        assert (finish(first).count("No Pushgateway"), finish(second).count("No Pushgateway")) == (0, 1)
        assert "feedbench" not in get(f"http://127.0.0.1:{gateway}/metrics")
        until(lambda: not series(grafana.query("cpu_util_pct")), 60)
    assert [[record.cell.ranks for record in trials(tmp_path / name / "out")] for name in "ab"] == [[2], [2]]


def test_a_grid_that_cannot_fit_and_a_path_that_a_node_cannot_see(cluster, tmp_path):
    def refusal(*arguments):
        env = cluster.env | {"RAY_ADDRESS": cluster.address}
        result = subprocess.run(["feedbench", "run", *map(str, arguments)], env=env, capture_output=True, text=True)
        assert result.returncode == 2, result.stderr
        return result.stderr

    assert "ranks=6 needs 6 GPUs" in refusal("--ranks", 6)
    # Each process sees its own folder there, as each node would see its own disk.
    unseen = refusal("--loader", own("sound"), "--samples", 240, "--output-dir", "/proc/self/cwd/out")
    assert re.search(r"the node 127.0.0.[24] cannot take part: it cannot see /proc/self/cwd/out", unseen)


@pytest.mark.long
def test_a_killed_driver_leaves_nothing(cluster, tmp_path):
    env = cluster.env | {"RAY_ADDRESS": cluster.address}
    driver = subprocess.Popen(["feedbench", "run", holding(tmp_path)[-1]], env=env, stderr=subprocess.DEVNULL)
    until(lambda: list(tmp_path.glob("began-*")))
    driver.kill()
    driver.wait()
    assert_nothing_is_left(cluster)


def on_cluster(cluster, *command, **variables):
    """Starts a command on the head, outside any submitted job."""
    env = cluster.env | {"RAY_ADDRESS": cluster.address} | variables
    piped = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    return subprocess.Popen(list(map(str, command)), env=env, **piped)


OTHER_JOB = """
import ray, sys
file, node = sys.argv[1:]
task = ray.remote(lambda: open(file, "w").close())
ray.get(task.options(name="foreign", label_selector={"ray.io/node-id": node}).remote())
"""


@pytest.mark.long
def test_ranks_have_the_nodes_gpus_and_the_commands_variables_and_other_jobs_keep_off(cluster, tmp_path):
    forwarded = {"NCCL_DEBUG": "WARN", "HF_TOKEN": "hf_of_the_driver_alone", "AWS_DEFAULT_REGION": "eu-west-2"}
    not_there = {"NCCL_SOCKET_IFNAME": "heads0", "HF_HUB_CACHE": "/only/on/the/head"}
    job_file = holding(tmp_path, loader=own("tells_its_surroundings"), nodes=1)[-1]
    job = on_cluster(cluster, "feedbench", "run", job_file, **forwarded, **not_there)
    node = until(begun(job, tmp_path, 2)[0].read_text)
    other = on_cluster(cluster, "python", "-c", OTHER_JOB, tmp_path / "landed", node)
    until(lambda: any(task["name"] == "foreign" for task in state(cluster, "tasks")))
    time.sleep(2)
    assert not (tmp_path / "landed").exists()
    (tmp_path / "go").touch()
    finish(job), finish(other)

    *ranks, task = (json.loads((tmp_path / f"{name}.json").read_text()) for name in ("rank-0", "rank-1", "task"))
    assert [(rank["LOCAL_RANK"], rank["CUDA_VISIBLE_DEVICES"]) for rank in ranks] == [("0", "0,1"), ("1", "0,1")]
    for seen in (*ranks, task):
        assert (forwarded.items() <= seen.items(), not_there.keys() & seen.keys()) == (True, set())
        assert seen["niceness"] == os.nice(0)
    shown = [get(f"{cluster.dashboard}/api/{page}", cluster.token) for page in ("jobs/", "v0/actors?detail=1")]
    logs = [path.read_text(errors="replace") for path in cluster.home.glob("ray/session_latest/logs/*.*")]
    assert not any(forwarded["HF_TOKEN"] in text for text in shown + logs)


ACTOR_OF_ANOTHER_JOB = """
import pathlib, ray, sys, time
folder, node = pathlib.Path(sys.argv[1]), sys.argv[2]
ray.init()
cpus = next(each["Resources"]["CPU"] for each in ray.nodes() if each["NodeID"] == node)
actor = ray.remote(type("Colleague", (), {})).options(num_cpus=cpus, label_selector={"ray.io/node-id": node}).remote()
(folder / "go").touch()
ray.get(actor.__ray_ready__.remote())
(folder / "taken").touch()
while not (folder / "leave").exists():
    time.sleep(0.1)
"""


@pytest.mark.long
def test_a_loader_that_another_job_starves_is_not_blamed(cluster, tmp_path):
    job_file = holding(tmp_path, loader=own("needs_a_cpu_of_rays"), nodes=1, stall_timeout=12)[-1]
    job = on_cluster(cluster, "feedbench", "run", job_file)
    node = until(begun(job, tmp_path, 2)[0].read_text)
    other = on_cluster(cluster, "python", "-c", ACTOR_OF_ANOTHER_JOB, tmp_path, node)
    finish(job, 1)
    (tmp_path / "leave").touch()
    finish(other)
    [missing] = feedbench.report(tmp_path / "out").missing
    assert "it stalled while another job held" in missing.cause
    finish(on_cluster(cluster, "feedbench", "run", job_file, "--resume"))


@pytest.mark.long
def test_a_trial_whose_task_is_killed_is_missing_and_the_printed_command_finishes_the_run(cluster, project, tmp_path):
    job = cluster.submit(
        "env", "NCCL_DEBUG=WARN", *holding(tmp_path, num_workers=[1, 2], ranks=1, nodes=1), folder=project
    )
    rank = psutil.Process(int(begun(job, tmp_path)[0].name.rpartition("-")[2]))
    (task,) = until(lambda: [t for t in state(cluster, "tasks") if t["state"] == "RUNNING" and "planted" in t["name"]])
    psutil.Process(task["worker_pid"]).kill()
    begun(job, tmp_path, 2)
    until(lambda: not rank.is_running())
    (tmp_path / "go").touch()
    output = finish(job, 1)
    assert re.search(rf"1 trial of {task['name']}: its Ray task was killed", output)
    assert ("No recommendation yet" in output, "Use " in output) == (True, False)

    assert re.search("Give it the same .*NCCL_DEBUG", output)
    command = re.search(r"To finish the run: ray job submit --working-dir . -- (.*)", output)[1]
    output = finish(cluster.submit(*command.split(), folder=project))
    assert ("1 of 2 trials are done" in output, "Use " in output, "Missing" in output) == (True, True, False)


@pytest.mark.long
def test_ray_job_stop_leaves_the_table_and_the_report(cluster, project, tmp_path):
    options = {"folder": str(tmp_path), "free": 1}
    job = cluster.submit(*holding(tmp_path, batch_size=[4, 8], ranks=1, nodes=1, options=options), folder=project)
    begun(job, tmp_path, 2)
    jobs = json.loads(get(f"{cluster.dashboard}/api/jobs/", cluster.token))
    (name,) = [each["submission_id"] for each in jobs if each["status"] == "RUNNING" and each["submission_id"]]
    subprocess.run(["ray", "job", "stop", f"--address={cluster.dashboard}", name], env=cluster.env, check=True)
    output = finish(job)
    assert re.search(r"(?s)samples/s.*Missing.*1 trial of .*: never ran.*jobs/benchmark.py .* --resume", output)
    assert not re.search("SIGTERM|Traceback", output)
    assert "--resume" in next(tmp_path.glob("out/runs/*/report.html")).read_text()
    assert_nothing_is_left(cluster)


@pytest.mark.long
@needs("weed")
def test_every_loader_reads_photos_from_a_far_store_across_two_nodes(cluster, data_dir, tmp_path):
    """Only the driver has the credentials."""
    with s3_store(tmp_path) as store:
        upload(data_dir / "images", f"{PRIVATE}/data/images")
        with far_away(store) as port, pointed_at(port):
            keys = {name: value for name, value in os.environ.items() if name.startswith("AWS_")}
            grid = "--all --batch-size 8 --ranks 4 --num-workers 2 --epochs 1 --repeats 1 --step none"
            where = "--data-dir", f"{PRIVATE}/data", "--output-dir", f"{PRIVATE}/results"
            finish(on_cluster(cluster, "feedbench", "run", *grid.split(), *where, **keys))
            records, cells = trials(f"{PRIVATE}/results"), feedbench.report(f"{PRIVATE}/results").cells
    assert [places(record) for record in records] == [set(WORKERS)] * 7
    assert {cell["verdict"] for cell in cells} <= {"pass", "warn"}


@pytest.mark.long
def test_a_window_ends_on_ranks_across_two_nodes(cluster, tmp_path):
    job = {
        "loader": own("fast", "timed"),
        "samples": 10**8,
        "options": {"samples": 10**8},
        "batch_size": 50,
        "ranks": 4,
    }
    job |= {"num_workers": 0, "step": "sleep:2", "repeats": 1, "time_budget": 1, "output_dir": str(tmp_path)}
    Path("job.yaml").write_text(json.dumps(job))
    finish(on_cluster(cluster, "feedbench", "run", "job.yaml"))
    assert [(places(r), {rank.epochs[0].stopped for rank in r.ranks}) for r in trials(tmp_path)] == [
        (set(WORKERS), {"window"})
    ]
    assert feedbench.report(tmp_path).cells[0]["epoch_seconds"] > 0.9 * 5000


@pytest.mark.long
def test_the_doctor_starts_ranks_on_each_node_and_across_them(cluster, project, tmp_path):
    job = cluster.submit("feedbench", "doctor", "--json", "--output-dir", tmp_path / "out", folder=project)
    output = job.communicate(timeout=_PATIENCE)[0]
    checks = json.loads(re.search(r"(?s)\{\n \"fit.*?\n\}", output)[0])["checks"]
    passed = {(check["name"], check["node"]) for check in checks if check["status"] == "pass"}
    assert {(name, node) for name in ("all_reduce", "storage", "shm") for node in WORKERS} <= passed
    assert ("network", None) in passed
    (driver, _) = [check for check in checks if check["name"] == "driver"]  # the fake NVML's
    assert (job.returncode, driver["status"], "Upgrade the driver to 580" in driver["remedy"]) == (1, "fail", True)
    assert_nothing_is_left(cluster)


@pytest.fixture
def node_to_lose(cluster):
    yield WORKERS[0]
    until(lambda: sum(node["state"] == "ALIVE" for node in state(cluster, "nodes")) == 2)
    cluster.add(WORKERS[0], *GPU_NODE)


@pytest.mark.long
def test_a_trial_that_needs_a_lost_node_says_what_it_waits_for_and_ends(cluster, project, tmp_path, node_to_lose):
    job = cluster.submit(*holding(tmp_path, ranks=4, node_timeout=8), folder=project)
    begun(job, tmp_path, 4)
    cluster.kill(node_to_lose)
    output = finish(job, 1)
    assert re.search(r"(?s)needs 2 node\(s\), and 1 are left. Waiting up to 8 s.*Missing.*--resume", output)
    assert "Install" not in output


def test_a_lost_nodes_trial_is_tried_again_elsewhere(cluster, project, tmp_path, node_to_lose):
    job = cluster.submit(*holding(tmp_path, repeats=2, ranks=1), folder=project)
    begun(job, tmp_path, 2)
    cluster.kill(node_to_lose)
    lost = time.time()
    (tmp_path / "go").touch()
    assert WORKERS[0] in re.search(r"note: .* lost.*", finish(job))[0]
    records = trials(tmp_path / "out")
    assert [(record.error, places(record)) for record in records] == [(None, {WORKERS[1]})] * 2
    assert max(datetime.fromisoformat(record.timestamp).timestamp() for record in records) > lost
    assert_nothing_is_left(cluster)


def test_the_launcher_file_is_valid():
    from ray.autoscaler._private.util import prepare_config, validate_config
    from ruamel.yaml import YAML

    validate_config(prepare_config(config := YAML(typ="safe").load(ROOT / "cluster.yaml")))
    for kind in config["available_node_types"].values():  # Ray's own image is too old, and its profile the head's alone
        assert {"ImageId", "IamInstanceProfile"} <= kind["node_config"].keys()
    assert (
        f"ray=={re.search(r'ray:([0-9.]+)', config['docker']['image'])[1]}" in (ROOT / "requirements.txt").read_text()
    )
