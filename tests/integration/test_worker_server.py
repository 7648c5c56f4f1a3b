"""The forked workers of an embedded Ray."""

import os
import subprocess
import sys
import tempfile
from contextlib import suppress

import psutil
import pytest
import ray
from support import marked_processes, until

from feedbench.actors.contracts.names import WORKER_SERVER
from feedbench.orchestrator.cluster import connection

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="only there are workers forked")


def new_worker(**options):
    class Worker:
        def facts(self):
            return {
                "parent": os.getppid(),
                "has_preload": "this" in sys.modules,
                "variable": os.environ.get("MINE"),
                "random": ray.NodeID.from_random().hex(),
            }

    worker = ray.remote(Worker).options(num_cpus=0, **options).remote()
    return ray.get(worker.facts.remote(), timeout=60)


@pytest.mark.parametrize("name", ["raylet", "ray::NodeBroker"])
def test_a_driver_that_is_killed_as_ray_starts_leaves_nothing(tmp_path, name):
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:
        env = os.environ | {"FEEDBENCH_TEST_MARK": str(tmp_path), "RAY_TMPDIR": folder}
        driver = psutil.Popen(["feedbench", "run", "--smoke-test", "--loader", "webdataset"], env=env)

        def has_started():
            with suppress(psutil.Error):
                return any(child.name().startswith(name) for child in driver.children(recursive=True))

        until(has_started)
        driver.kill()
        driver.wait()
        until(lambda: not marked_processes(str(tmp_path)) and not os.listdir(folder), 20)


def test_only_our_own_workers_are_forks_and_none_needs_the_server():
    with connection.connect(["this"]):
        server = psutil.Process(int(os.environ[WORKER_SERVER]))
        first, second, third = new_worker(), new_worker(), new_worker(runtime_env={"env_vars": {"MINE": "1"}})
        assert [(each["parent"], each["has_preload"]) for each in (first, second, third)] == [(server.pid, True)] * 3
        assert (first["variable"], third["variable"]) == (None, "1")
        assert first["random"] != second["random"]

        code = "import os, ray; ray.init(); print(ray.get(ray.remote(lambda: os.getppid()).remote()))"
        of_a_loader = subprocess.check_output([sys.executable, "-c", code], env=os.environ | connection.for_ranks())
        assert psutil.Process(int(of_a_loader.split()[-1])).name() == "raylet"

        server.kill()
        assert psutil.Process(new_worker()["parent"]).name() == "raylet"
