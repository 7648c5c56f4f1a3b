"""Ray's real autoscaler, with its provider that starts nodes as processes on this machine."""

import json
import subprocess

import pytest
from support import own, until

import feedbench
from benchmarks.local_cluster import LocalCluster, free_port

HEAD_ID = "fffffffffffffffffffffffffffffffffffffffffffffffffff00000"  # the id that this provider expects


@pytest.fixture
def cluster(tmp_path):
    config = {
        "cluster_name": "test",
        "max_workers": 2,
        "idle_timeout_minutes": 0.05,
        "provider": {
            "type": "external",  # by its own name, it would look for a file that Ray's wheel lacks
            "module": "ray.autoscaler._private.fake_multi_node.node_provider.FakeMultiNodeProvider",
            "gcs_address": f"127.0.0.1:{(port := free_port())}",
            "use_node_id_as_ip": True,
            "disable_node_updaters": True,
            "disable_launch_config_check": True,
            "launch_multiple": True,
            "head_node_id": HEAD_ID,
        },
        "head_node_type": "ray.head.default",
        "available_node_types": {
            "ray.head.default": {"resources": {"CPU": 0}, "node_config": {}, "max_workers": 0},
            "gpu": {
                "resources": {"CPU": 1, "GPU": 1, "object_store_memory": 10**8},
                "node_config": {},
                "max_workers": 2,
            },
        },
        "auth": {},
        "upscaling_speed": 1.0,
        **{
            name: []
            for name in ("initialization_commands", "setup_commands", "head_setup_commands", "worker_setup_commands")
        },
        **{name: [] for name in ("head_start_ray_commands", "worker_start_ray_commands", "cluster_synced_files")},
        "file_mounts": {},
    }
    (tmp_path / "autoscaler.json").write_text(json.dumps(config))
    environment = {"AUTOSCALER_UPDATE_INTERVAL_S": "1", "RAY_FAKE_CLUSTER": "1", "RAY_enable_autoscaler_v2": "1"}
    environment |= {"RAY_CLOUD_INSTANCE_ID": HEAD_ID, "RAY_OVERRIDE_NODE_ID_FOR_TESTING": HEAD_ID}
    flags = "--num-cpus=0", "--include-dashboard=false", f"--autoscaling-config={tmp_path}/autoscaler.json"
    with LocalCluster(*flags, environment=environment, head="127.0.0.1", port=port) as started:
        yield started


@pytest.mark.long
def test_a_sweep_asks_for_its_nodes_waits_a_bounded_time_and_lets_them_go(cluster):
    def run(*arguments):
        command = "feedbench", "run", "--loader", own("sound"), "--samples", "240", "--smoke-test", *arguments
        return subprocess.run(
            command, env=cluster.env | {"RAY_ADDRESS": cluster.address}, capture_output=True, text=True
        )

    def status():
        return subprocess.check_output(["ray", "status", f"--address={cluster.address}"], env=cluster.env, text=True)

    never = run("--gpus-per-node", "8", "--node-timeout", "2")
    assert (never.returncode, "after 2 s the sweep has 0 of the 1 node" in never.stderr) == (2, True), never.stderr

    result = run("--ranks", "2", "--node-timeout", "60")
    assert result.returncode == 0, result.stderr
    assert feedbench.report().cells[0]["epochs"][0]["batches"] == [2, 2]
    assert len(feedbench.report().run.hardware) == 2
    until(lambda: "GPU" not in status(), 90)


@pytest.mark.long
def test_prepare_asks_for_a_node_where_the_head_has_no_cpu(cluster):
    command = "feedbench", "prepare", "--formats", "parquet", "--limit", "100"
    result = subprocess.run(command, env=cluster.env | {"RAY_ADDRESS": cluster.address}, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert ("for the autoscaler to start a node" in result.stderr, "100 samples" in result.stderr) == (True, True)
