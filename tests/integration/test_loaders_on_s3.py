"""Every loader against a store that is 30 ms away: a public bucket, another region, and odd names."""

import io
import json
import shutil
from pathlib import Path

import pyarrow.parquet as pq
import pytest
from loaders.shards import SIZES, write
from s3_store import PRIVATE, PUBLIC, far_away, pointed_at, s3_store, upload, without_credentials
from support import cli, image_bytes, needs, tasks_in_this_process

import feedbench
from feedbench.actors.contracts import storage

pytestmark = needs("weed")
REMOTE = ["webdataset", "streaming", "ray", "hf", "hf-map", "litdata", "arrow"]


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


@pytest.mark.long
@pytest.mark.parametrize("format", ["webdataset", "mds", "litdata", "parquet", "arrow"])
def test_shards_are_read_in_place_and_nothing_is_written_there(store, format):
    compression = "zstd" if format in ("mds", "litdata") else None
    upload(Path(write(format, "text", "shards", compression=compression)), folder := f"{PRIVATE}/in place/{format}")
    before = storage.sizes(folder)
    result = cli("audit", "--input", folder, "--ranks", 2, "--num-workers", 1, "--batch-size", 10, "--json")
    assert result.returncode == 0, result.stderr
    assert {cell["epochs"][0]["unique"] for cell in json.loads(result.stdout)["cells"]} == {sum(SIZES)}
    assert storage.sizes(folder) == before


def test_a_zip_is_shuffled_from_and_to_the_store_and_small_shards_are_told(store):
    for number in range(40):
        (path := Path(f"pets/{'ab'[number // 20]}/{number}.jpg")).parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(image_bytes())
    shutil.make_archive("archives/pets", "zip", "pets")
    upload(Path("archives"), f"{PRIVATE}/archives")
    settings = {"modality": "images", "formats": "parquet", "shards": 2, "on_bad_sample": "skip"}
    with tasks_in_this_process():
        prepared = feedbench.prepare(input=f"{PRIVATE}/archives/pets.zip", output_dir=f"{PRIVATE}/pets", **settings)
    first = pq.read_table(io.BytesIO(storage.read(prepared.shards("parquet")[0])))
    assert (prepared.manifest.classes, set(first["label"].to_pylist())) == (["a", "b"], {0, 1})
    planned = cli("run", "--data-dir", f"{PRIVATE}/pets", "--loader", "hf", "--dry-run", "--json")
    assert "small for an object store" in planned.stdout
