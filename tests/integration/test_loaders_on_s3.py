"""Every loader against a store that is 30 ms away: a public bucket, another region, and odd names."""

import json

import pytest
from s3_store import PRIVATE, PUBLIC, far_away, pointed_at, s3_store, upload, without_credentials
from support import cli, needs

pytestmark = needs("weed")
REMOTE = ["webdataset", "streaming", "ray", "hf", "hf-map", "litdata"]


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    with s3_store(tmp_path_factory.mktemp("seaweed")) as started:
        yield started


def audit(location, *more):
    shape = "--batch-size", 8, "--num-workers", 4, "--epochs", 1
    result = cli("audit", "--data-dir", location, *shape, "--json", *more)
    assert result.returncode == 0, result.stderr
    document = json.loads(result.stdout)
    return {cell["loader"]: cell["epochs"][0]["unique"] for cell in document["cells"]}, document["notes"]


@pytest.mark.long
def test_a_public_bucket_needs_no_credentials(store, data_dir, monkeypatch):
    upload(data_dir / "text", f"{PUBLIC}/data/text")
    with far_away(store) as port, pointed_at(port), monkeypatch.context() as patched:
        without_credentials(patched)
        assert audit(f"{PUBLIC}/data", "--loader", *REMOTE)[0] == dict.fromkeys(REMOTE, 211)


@pytest.mark.long
def test_a_bucket_in_another_region_than_the_configured_one(store, data_dir):
    upload(data_dir / "text", f"{PRIVATE}/a[1] b/text")
    with far_away(store, region="eu-west-2") as port, pointed_at(port):
        assert audit(f"{PRIVATE}/a[1] b", "--loader", *REMOTE)[0] == dict.fromkeys(REMOTE, 211)


@pytest.mark.long
@pytest.mark.parametrize(("name", "left_out"), [("a?b#c", {"streaming", "litdata"}), ("a::b", {"hf", "hf-map"})])
def test_a_name_that_a_library_misreads_is_refused_for_that_library_alone(store, data_dir, name, left_out):
    upload(data_dir / "text", f"{PRIVATE}/{name}/text")
    delivered, notes = audit(f"{PRIVATE}/{name}", "--all")
    assert delivered == dict.fromkeys(set(REMOTE) - left_out, 211)
    assert sum("misreads" in note for note in notes) == 2


def test_a_download_while_the_loader_is_built_is_on_the_clock(store, data_dir):
    upload(data_dir / "text", f"{PRIVATE}/timed/text")
    shape = "--batch-size", 8, "--num-workers", 1, "--step", "none", "--repeats", 1, "--json"
    with far_away(store) as port, pointed_at(port):
        result = cli("run", "--data-dir", f"{PRIVATE}/timed", "--loader", "hf-map", "webdataset", *shape)
    copying, streaming = json.loads(result.stdout)["cells"]
    assert copying["epoch_seconds"] > copying["build_sec"] > 12 * 0.03
    assert copying["samples_per_sec"] < copying["later_epochs_samples_per_sec"] / 2
    assert (copying["diagnosis"]["bound_by"], streaming["diagnosis"]["bound_by"] != "download") == ("download", True)
