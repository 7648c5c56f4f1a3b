"""Data and results on S3, served by SeaweedFS on loopback; storage that goes away; a full disk."""

import json
import multiprocessing
import os
import subprocess
from pathlib import Path

import pytest
from s3_store import PRIVATE, PUBLIC, SECRET, answering, s3_store, without_credentials
from support import can_mount, cli, needs, own, stored, write_jsonl

import feedbench
from benchmarks.local_cluster import free_port, kill_tree
from feedbench.actors.contracts import storage
from feedbench.actors.contracts.s3 import access
from feedbench.orchestrator.cluster import connection
from feedbench.orchestrator.prepare.integrity import corrupt_files

TEXTS = [f"{number} " + "word " * 300 for number in range(400)]


@pytest.fixture(scope="class")
def s3(tmp_path_factory, tokenizer):
    """A store with a data set in s3://bucket/data, and a Ray that can reach it."""
    folder = tmp_path_factory.mktemp("seaweed")
    with s3_store(folder) as store, connection.connect():
        source = write_jsonl(folder / "a.jsonl", TEXTS)
        feedbench.prepare(input=source, output_dir="s3://bucket/data", tokenizer=tokenizer, shards=4)
        yield store


@needs("weed")
class TestOnS3:
    def test_prepare_reads_from_it_writes_to_it_and_replaces_what_it_wrote(self, s3, tokenizer):
        settings = {"input": "s3://bucket/in/*.jsonl", "output_dir": "s3://bucket/again", "tokenizer": tokenizer}
        storage.write("s3://bucket/in/a.jsonl", write_jsonl(Path("a.jsonl"), "abcdefghi").read_bytes())
        feedbench.prepare(**settings, formats="mds", shards=9)
        storage.write("s3://bucket/in/a.jsonl", write_jsonl(Path("a.jsonl"), TEXTS).read_bytes())
        feedbench.prepare(**settings, formats="mds", shards=4)
        prepared = feedbench.prepare(**settings, shards=4)
        assert storage.sizes("s3://bucket/again").keys() == {
            f"text/{n}" for n in (*prepared.manifest.files, "manifest.json")
        }
        again = feedbench.prepare(input="s3://bucket/again/text/webdataset", formats="parquet", tokenizer=tokenizer)
        assert [row["text"] for row in stored(again)] == TEXTS

    def test_every_loader_streams_from_it(self, s3):
        places = {"data_dir": "s3://bucket/data", "output_dir": "s3://bucket/results"}
        results = feedbench.run(
            all=True, batch_size=20, num_workers=2, epochs=2, repeats=1, step="none", stall_timeout=30, **places
        )
        cells = {cell["loader"]: cell for cell in feedbench.report("s3://bucket/results").cells}
        assert {name: cell["error"] or cell["verdict"] for name, cell in cells.items()} == dict.fromkeys(
            ["webdataset", "streaming", "ray", "hf", "hf-map", "litdata", "arrow"], "pass"
        )
        assert any("spdl is left out" in note for note in results.notes)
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

    def test_a_public_bucket_needs_no_credentials(self, s3, monkeypatch):
        storage.write(f"{PUBLIC}/open/a.txt", "for all")
        assert not access(PUBLIC).anonymous
        without_credentials(monkeypatch)
        assert access(PUBLIC) == (True, "us-east-1", s3.endpoint)
        assert (storage.children(f"{PUBLIC}/open"), storage.read(f"{PUBLIC}/open/a.txt")) == (["a.txt"], b"for all")
        with pytest.raises(feedbench.UsageError, match=r"HTTP 403 AccessDenied.*No AWS credentials were found"):
            storage.exists(f"{PRIVATE}/data")

    def test_a_forked_child_reads_from_it(self, s3):
        assert storage.exists("s3://bucket/data/text/manifest.json")
        with multiprocessing.get_context("fork").Pool(1) as pool:
            assert pool.apply_async(storage.exists, ["s3://bucket/data/text/manifest.json"]).get(60)

    @pytest.mark.parametrize(
        ("variable", "value", "place", "said"),
        [
            ("AWS_ACCESS_KEY_ID", "nobody", PRIVATE, "HTTP 403 InvalidAccessKeyId.*Check the access key"),
            ("AWS_SECRET_ACCESS_KEY", "wrong", PRIVATE, "HTTP 403 SignatureDoesNotMatch.*Check the secret key"),
            ("AWS_MAX_ATTEMPTS", "1", "s3://no-such-bucket", "HTTP 404 NoSuchBucket.*Check the bucket's name"),
            ("AWS_MAX_ATTEMPTS", "1", "s3://no such bucket", "Invalid bucket name"),
            ("AWS_ENDPOINT_URL", "http://127.0.0.1:{port}", PRIVATE, "Could not connect.*Check the store's address"),
            ("AWS_PROFILE", "nobody", PRIVATE, r"profile \(nobody\) could not be found"),
            ("AWS_MAX_ATTEMPTS", "1", "s4://bucket", "Protocol not known"),
        ],
    )
    def test_a_wrong_setting_gets_one_line_that_says_which(self, s3, monkeypatch, variable, value, place, said):
        monkeypatch.setenv(variable, value.format(port=free_port()))
        write_jsonl("a.jsonl", "abc")
        calls = (
            lambda: feedbench.prepare(input=f"{place}/in/*.jsonl"),
            lambda: feedbench.prepare(input="a.jsonl", output_dir=f"{place}/data"),
            lambda: feedbench.report(place),
            lambda: feedbench.compare(f"{place}/old", f"{place}/new"),
            lambda: storage.sizes(f"{place}/data"),
            lambda: storage.children(f"{place}/data"),
            lambda: storage.filesystem(place).isfile(f"{place}/data"),
        )
        for call in calls:
            with pytest.raises(feedbench.UsageError, match=said) as raised:
                call()
            assert "\n" not in str(raised.value)

    def test_the_command_line_exits_with_2_for_a_wrong_bucket(self, s3):
        result = cli("report", "s3://no-such-bucket/results")
        assert (result.returncode, result.stderr.count("\n"), "NoSuchBucket" in result.stderr) == (2, 1, True)

    def test_damage_is_found_and_repaired_under_a_name_that_looks_like_a_glob(self, s3, tokenizer):
        output, neighbour = f"{PRIVATE}/a?[1]::b", f"{PRIVATE}/ax1::b/text/mds/shard.00001.mds"
        storage.write(neighbour, "mine")
        settings = {"input": write_jsonl("a.jsonl", "abc"), "output_dir": output, "tokenizer": tokenizer}
        feedbench.prepare(**settings, formats="mds", shards=2)
        data = feedbench.prepare(**settings, formats="mds", shards=1)
        assert storage.sizes(output).keys() == {f"text/{name}" for name in (*data.manifest.files, "manifest.json")}
        content = storage.read(shard := data.shards("mds")[0])
        storage.write(shard, bytes(len(content)))
        for only_touched in (False, True):
            assert corrupt_files(data, ["mds", "tokenizer"], only_touched) == ["mds/shard.00000.mds"]
        feedbench.prepare(**settings, formats="mds", shards=1)
        assert (storage.read(shard), storage.read(neighbour)) == (content, b"mine")
        with pytest.raises(feedbench.UsageError, match="must not hold"):
            storage.write(f"{PRIVATE}/a?versionId=1/b", "")

    def test_folder_markers_are_no_files(self, s3, tokenizer):
        for key in ("marked/text/", "marked/text/parquet/", "marked/text/mds_$folder$"):
            storage.filesystem(PRIVATE).call_s3("put_object", Bucket="bucket", Key=key)
        assert storage.sizes(f"{PRIVATE}/marked") == {}
        assert "text" not in storage.children(f"{PRIVATE}/marked/text")
        settings = {"output_dir": f"{PRIVATE}/marked", "tokenizer": tokenizer, "formats": "parquet"}
        assert feedbench.prepare(input=write_jsonl("a.jsonl", "ab"), **settings).manifest.samples == 2


@needs("weed")
@pytest.mark.long
class TestAnOutage:
    def test_when_it_goes_away_the_cell_fails_and_the_sweep_goes_on(self, s3):
        Path("outage.py").write_text(
            "import psutil, fsspec\n"
            "def pulls_the_plug(ctx):\n"
            f"    psutil.Process({s3.process.pid}).kill()\n"
            "    return [fsspec.filesystem('s3').cat(ctx.shards('parquet')[0])]\n"
            "def needs_nothing(ctx):\n"
            "    return [list(range(400))]\n"
        )
        loaders = ["outage.py:pulls_the_plug", "outage.py:needs_nothing"]
        settings = {"epochs": 1, "repeats": 1, "step": "none", "stall_timeout": 20, "transform": own("transform")}
        broken, fine = feedbench.run(loader=loaders, data_dir="s3://bucket/data", **settings).cells
        assert ("Could not connect" in broken["error"], fine["status"]) == (True, "ok")
        kill_tree(s3.process)
        with pytest.raises(feedbench.UsageError, match="cannot read s3://bucket/data: Could not connect"):
            feedbench.run(data_dir="s3://bucket/data")


@pytest.mark.parametrize("status", [200, 301, 403])
def test_the_region_is_the_one_that_the_store_reports(status):
    with answering(lambda request: (status, {"x-amz-bucket-region": "eu-north-1"}, "")) as requests:
        assert access("s3://far/a").region == "eu-north-1"
        asked = len(requests)
        assert (access("s3://far/b").region, len(requests)) == ("eu-north-1", asked)
        if status == 200:
            storage.write("s3://far/a", "")
            assert "/eu-north-1/s3/" in requests[-1].headers["Authorization"]


def test_the_configured_region_stands_in_until_the_store_reports_one(monkeypatch):
    answers = iter([(503, {}, ""), (200, {"x-amz-bucket-region": "eu-north-1"}, "")])
    with answering(lambda request: next(answers)):
        monkeypatch.setenv("AWS_DEFAULT_REGION", "ap-south-1")
        assert [access("s3://far").region for _ in range(2)] == ["ap-south-1", "eu-north-1"]


def test_an_outage_is_not_taken_for_absence():
    with answering(lambda request: (503, {}, "")):
        fs = storage.filesystem("s3://busy")
        for call in (storage.exists, storage.sizes, storage.children, storage.read, fs.isdir, fs.isfile, fs.glob):
            with pytest.raises(storage.StoreError, match="HTTP 503 Service Unavailable"):
                call("s3://busy/a")


def test_a_download_that_breaks_off_names_its_file(monkeypatch):
    with answering(lambda request: (200, {"Content-Length": "100"}, "short")):
        monkeypatch.setattr(storage.filesystem("s3://cut"), "retries", 1)
        for call in (storage.read, lambda location: storage.open_stream(location).read()):
            with pytest.raises(storage.StoreError, match="cannot read s3://cut/a: "):
                call("s3://cut/a")


def test_a_delete_that_is_refused_for_one_key_fails():
    refused = "<Error><Key>a/b</Key><Code>AccessDenied</Code><Message>Access Denied</Message></Error>"
    with (
        answering(lambda request: (200, {}, f"<DeleteResult>{refused}</DeleteResult>")),
        pytest.raises(storage.StoreError, match="cannot delete s3://kept/a/b: AccessDenied"),
    ):
        storage.remove_files("s3://kept/a", ["b", "c"])


def test_errors_of_other_clients_are_explained_too():
    import fsspec

    with answering(lambda request: (403, {}, "<Error><Code>AllAccessDisabled</Code></Error>")):
        with pytest.raises(OSError) as of_s3fs:
            fsspec.filesystem("s3", skip_instance_cache=True).ls("shut/a")
        with pytest.raises(OSError) as of_aiohttp:
            fsspec.filesystem("http").info(f"{os.environ['AWS_ENDPOINT_URL']}/a")
    assert storage.explain(of_s3fs.value) == "HTTP 403 AllAccessDisabled"
    assert storage.explain(of_aiohttp.value) == "HTTP 403 Forbidden"
    assert storage.explain(ValueError("two\nlines")) == "two lines"


@pytest.mark.long
@pytest.mark.skipif(not can_mount(), reason="cannot mount a small disk")
def test_a_full_disk_fails_the_cell_with_that_cause_and_still_prints_the_table():
    os.mkdir("small")
    Path("big.py").write_text("def make(ctx):\n    return [range(n, n + 1000) for n in range(0, 100_000, 1000)]\n")
    run = f"feedbench run --loader big.py:make {own('sound')} --samples 100000 --repeats 1 --output-dir small --json"
    command = ["unshare", "--mount", "sh", "-c", f"mount -t tmpfs -o size=300k none small && {run}"]
    result = subprocess.run(command, capture_output=True, text=True)
    big, small = json.loads(result.stdout)["cells"]
    assert (result.returncode, "No space left on device" in big["error"], small["status"]) == (1, True, "ok")


def test_a_key_that_may_only_read_gets_one_line():
    refused = "<Error><Code>AccessDenied</Code><Message>Access Denied</Message></Error>"
    with (
        answering(lambda request: (403, {}, refused)),
        pytest.raises(storage.StoreError, match=r"cannot delete s3://kept.*AccessDenied.*what the credentials may do"),
    ):
        storage.remove_files("s3://kept/a", ["b"])
