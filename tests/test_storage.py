"""Data and results on S3, served by SeaweedFS on loopback; storage that goes away; a full disk."""

import json
import os
import subprocess
from pathlib import Path

import pytest
from support import cli, listens, needs, own, running, stored, until, write_jsonl

import feedbench
from actors.contracts import storage
from benchmarks.local_cluster import free_port, kill_tree

SECRET = "a-secret-that-no-record-may-hold"


@pytest.fixture(scope="module")
def s3(tmp_path_factory):
    folder, port = tmp_path_factory.mktemp("seaweed"), free_port()
    keys = {"accessKey": "test-access-key", "secretKey": SECRET}
    identity = {"name": "test", "credentials": [keys], "actions": ["Admin", "Read", "Write", "List"]}
    (folder / "s3.json").write_text(json.dumps({"identities": [identity]}))
    ports = [f"-{part}.port{kind}={free_port()}" for part in ("master", "volume", "filer") for kind in ("", ".grpc")]
    server = (
        "weed",
        "server",
        f"-dir={folder}",
        "-ip=127.0.0.1",
        "-ip.bind=127.0.0.1",
        "-master.telemetry=false",
        *ports,
    )
    gateway = "-s3", f"-s3.port={port}", f"-s3.port.grpc={free_port()}", f"-s3.config={folder}/s3.json"
    small = "-master.volumeSizeLimitMB=64", "-volume.max=20", "-volume.minFreeSpace=0"
    with running(*server, *gateway, *small, cwd=folder) as process, pytest.MonkeyPatch.context() as patched:
        settings = {"ACCESS_KEY_ID": keys["accessKey"], "SECRET_ACCESS_KEY": SECRET, "DEFAULT_REGION": "us-east-1"}
        for name, value in (settings | {"ENDPOINT_URL": f"http://127.0.0.1:{port}", "MAX_ATTEMPTS": "1"}).items():
            patched.setenv(f"AWS_{name}", value)
        until(lambda: listens(port))
        storage.filesystem("s3://").mkdir("bucket")
        from orchestrator import cluster

        with cluster.connect():
            yield process


@needs("weed")
class TestOnS3:
    def test_prepare_reads_from_it_writes_to_it_and_replaces_what_it_wrote(self, s3, tokenizer):
        settings = {"input": "s3://bucket/in/*.jsonl", "output_dir": "s3://bucket/data", "tokenizer": tokenizer}
        storage.write("s3://bucket/in/a.jsonl", write_jsonl(Path("a.jsonl"), "abcdefghi").read_bytes())
        feedbench.prepare(**settings, formats="mds", shards=9)
        texts = [f"{number} " + "word " * 300 for number in range(400)]
        storage.write("s3://bucket/in/a.jsonl", write_jsonl(Path("a.jsonl"), texts).read_bytes())
        feedbench.prepare(**settings, formats="mds", shards=4)
        prepared = feedbench.prepare(**settings, shards=4)
        assert storage.sizes("s3://bucket/data").keys() == {
            f"text/{n}" for n in (*prepared.manifest.files, "manifest.json")
        }
        again = feedbench.prepare(input="s3://bucket/data/text/webdataset", formats="parquet", tokenizer=tokenizer)
        assert [row["text"] for row in stored(again)] == texts

    def test_every_loader_streams_from_it(self, s3):
        places = {"data_dir": "s3://bucket/data", "output_dir": "s3://bucket/results"}
        results = feedbench.run(
            all=True, batch_size=20, num_workers=2, epochs=2, repeats=1, step="none", stall_timeout=30, **places
        )
        cells = {cell["loader"]: cell for cell in feedbench.report("s3://bucket/results").cells}
        assert {name: cell["error"] or cell["verdict"] for name, cell in cells.items()} == dict.fromkeys(
            ["webdataset", "streaming", "ray", "hf", "hf-map", "litdata"], "pass"
        )
        assert any("arrow is left out" in note for note in results.notes)
        fetched = {name: [epoch["fetched_bytes"] for epoch in cell["epochs"]] for name, cell in cells.items()}
        sizes = {name: sum(storage.sizes(f"s3://bucket/data/text/{name}").values()) for name in ("webdataset", "mds")}
        assert fetched["webdataset"] == [sizes["webdataset"]] * 2
        assert fetched["streaming"] == [sizes["mds"], 0]  # its cache is the trial's own, and serves the second epoch
        assert fetched["ray"] == [None, None]

    def test_credentials_reach_no_record(self, s3):
        Path("leaky.py").write_text(
            "import os\ndef make(ctx):\n    print(os.environ)\n    raise OSError(os.environ['AWS_SECRET_ACCESS_KEY'])"
        )
        result = cli("audit", "--loader", "leaky.py:make", "--samples", 1, "--json")
        assert json.loads(result.stdout)["cells"][0]["error"].startswith("OSError: ***")
        written = b"".join(path.read_bytes() for path in Path("results").rglob("*") if path.is_file())
        assert SECRET not in result.stdout + result.stderr + written.decode(errors="replace")

    def test_when_it_goes_away_the_cell_fails_and_the_sweep_goes_on(self, s3):
        Path("outage.py").write_text(
            "import psutil, fsspec\n"
            "def pulls_the_plug(ctx):\n"
            f"    psutil.Process({s3.pid}).kill()\n"
            "    return [fsspec.filesystem('s3').cat(ctx.shards('parquet')[0])]\n"
            "def needs_nothing(ctx):\n"
            "    return [list(range(400))]\n"
        )
        loaders = ["outage.py:pulls_the_plug", "outage.py:needs_nothing"]
        settings = {"epochs": 1, "repeats": 1, "step": "none", "stall_timeout": 20, "transform": own("transform")}
        broken, fine = feedbench.run(loader=loaders, data_dir="s3://bucket/data", **settings).cells
        assert ("Could not connect" in broken["error"], fine["status"]) == (True, "ok")
        kill_tree(s3)
        with pytest.raises(feedbench.UsageError, match="cannot read --data-dir"):
            feedbench.run(data_dir="s3://bucket/data")


@pytest.mark.skipif(
    subprocess.run(["unshare", "--mount", "true"], capture_output=True).returncode, reason="cannot mount a small disk"
)
def test_a_full_disk_fails_the_cell_with_that_cause_and_still_prints_the_table():
    os.mkdir("small")
    Path("big.py").write_text("def make(ctx):\n    return [range(n, n + 1000) for n in range(0, 100_000, 1000)]\n")
    run = f"feedbench run --loader big.py:make {own('sound')} --samples 100000 --repeats 1 --output-dir small --json"
    command = ["unshare", "--mount", "sh", "-c", f"mount -t tmpfs -o size=300k none small && {run}"]
    result = subprocess.run(command, capture_output=True, text=True)
    big, small = json.loads(result.stdout)["cells"]
    assert (result.returncode, "No space left on device" in big["error"], small["status"]) == (1, True, "ok")
