"""The imitated store, through real clients, and the arrow loader on it."""

import os
import socket
import time
from contextlib import contextmanager
from http.client import HTTPConnection
from itertools import islice
from pathlib import Path

import boto3
import numpy as np
import pytest
from botocore.config import Config
from botocore.exceptions import ClientError
from support import write_jsonl

import feedbench
from feedbench import ArrowLoader, UsageError
from feedbench.actors.contracts.imitation import BUCKET, Imitation
from feedbench.actors.contracts.job import Job
from feedbench.actors.contracts.manifest import require_prepared
from feedbench.actors.imitation.store import served_files, start_server, variables_for
from feedbench.analysis.audit.shuffle import shuffle_score

KEY = "THEKEY", "its-secret"
ARROW = f"s3://{BUCKET}/data/arrow"


@contextmanager
def serving(files, setting="0:99999"):
    """Yields the port and the counts."""
    listener = socket.create_server(("127.0.0.1", 0))
    port = listener.getsockname()[1]
    process, counts = start_server(files, Imitation.of(setting), KEY, listener)
    try:
        with pytest.MonkeyPatch.context() as patched:
            for name, value in variables_for(port, KEY).items():
                patched.setenv(name, value)
            yield port, counts
    finally:
        process.kill()
        process.wait()


def client(**keys):
    return boto3.Session(**keys).client("s3", config=Config(retries={"total_max_attempts": 1}))


def refusal(call, **arguments):
    with pytest.raises(ClientError) as error:
        call(**{"Bucket": BUCKET} | arguments)
    return error.value.response["Error"]["Code"]


def test_it_serves_its_files_to_its_key_and_changes_nothing(data_dir):
    data = require_prepared(data_dir / "text")
    with serving(served_files(data)) as (port, counts):
        s3, name = client(), "data/arrow/shard-000000.arrow"
        whole = Path(data.shards("arrow")[0]).read_bytes()
        for asked, part in {"bytes=5-9": whole[5:10], "bytes=-7": whole[-7:], "bytes=9-999999": whole[9:]}.items():
            assert s3.get_object(Bucket=BUCKET, Key=name, Range=asked)["Body"].read() == part
        assert list(counts) == [3, 5 + 7 + len(whole) - 9]
        assert refusal(s3.get_object, Key=name, Range="bytes=999999-") == "InvalidRange"
        assert refusal(s3.put_object, Key=name, Body=b"") == refusal(s3.delete_object, Key=name) == "AccessDenied"
        for outside in ("data/../tokens/manifest.json", f"{data_dir}/tokens/manifest.json", "data/arrow"):
            assert refusal(s3.get_object, Key=outside) == "NoSuchKey"
        assert refusal(s3.get_object, Key=name, Bucket="other") == "NoSuchBucket"
        for key, secret in ((KEY[0], "a guess"), ("OTHER", KEY[1])):
            stranger = client(aws_access_key_id=key, aws_secret_access_key=secret)
            assert refusal(stranger.get_object, Key=name) == refusal(stranger.list_objects_v2) == "AccessDenied"
        (unsigned := HTTPConnection("127.0.0.1", port)).request("GET", f"/{BUCKET}/{name}")
        assert unsigned.getresponse().status == 403
    assert Path(data.shards("arrow")[0]).read_bytes() == whole


def test_odd_names_are_listed_in_pages_and_read():
    names = ["a b+c.tar", "a/1", "a/2", "a&<é>%41", "b/c/d", "b0", "z"]
    Path("file").write_text("x")
    with serving(dict.fromkeys(names, os.path.abspath("file"))):
        s3 = client()
        pages = s3.get_paginator("list_objects_v2").paginate(Bucket=BUCKET, Delimiter="/", MaxKeys=2)
        listed = [
            each.get("Key") or each["Prefix"]
            for page in pages
            for part in ("Contents", "CommonPrefixes")
            for each in page.get(part, ())
        ]
        assert sorted(listed) == ["a b+c.tar", "a&<é>%41", "a/", "b/", "b0", "z"]
        assert [each["Key"] for each in s3.list_objects_v2(Bucket=BUCKET, Prefix="a/")["Contents"]] == ["a/1", "a/2"]
        assert {s3.get_object(Bucket=BUCKET, Key=name)["Body"].read() for name in names} == {b"x"}


def test_no_answer_comes_sooner_than_was_asked():
    Path("file").write_bytes(bytes(200_000))
    with serving({"file": os.path.abspath("file")}, "50:2"):
        s3, began = client(), time.perf_counter()
        body = s3.get_object(Bucket=BUCKET, Key="file")["Body"]
        assert time.perf_counter() - began > 0.049
        assert len(body.read()) == 200_000 and time.perf_counter() - began > 0.149


@pytest.mark.parametrize(("given", "read"), [("s3", "30:90"), ("S3", "30:90"), ("100ms: 0.5MB/s", "100:0.5")])
def test_the_setting_as_people_type_it(given, read):
    assert Job.build({"imitate_storage": given}).imitate_storage == [read]


@pytest.mark.parametrize("given", ["30", "30:0", "-1:90", "gcs", "30:90:1", "30:90Mbps", 1890])
def test_a_bad_setting_is_refused(given):
    with pytest.raises(UsageError, match="MS:MBPS such as 30:90"):
        Job.build({"imitate_storage": given})


@pytest.fixture
def many_blocks(tokenizer, monkeypatch):
    """1,000 record batches, and so many windows."""
    monkeypatch.setattr("feedbench.actors.prepare.formats.columnar._RECORD_BATCH_BYTES", 1000)
    texts = [f"{n} " + "x" * (n % 190) for n in range(10_007)]
    return feedbench.prepare(input=write_jsonl("a.jsonl", texts), tokenizer=tokenizer, formats="arrow", shards=7)


def checked_ids(batches):
    found = []
    for batch in batches:
        found.append(batch["id"].tolist())
        assert batch["text"] == [f"{n} " + "x" * (n % 190) for n in found[-1]]
    return found


@pytest.mark.parametrize(("workers", "size"), [(0, 64), (2, 64), (2, 1500)])
def test_arrow_keeps_its_promises_on_s3(many_blocks, workers, size):
    with serving(served_files(many_blocks)) as (_, counts):
        loaders = [ArrowLoader(ARROW, size, rank=rank, world_size=2, num_workers=workers) for rank in range(2)]
        first, second = map(checked_ids, loaders)
        order = np.concatenate([*first, *second])
        assert (sorted(order), len(first)) == (list(range(10_007)), len(second))
        assert counts[1] < 1.2 * many_blocks.bytes_of("arrow")  # no worker fetches for itself
        if size == 64:
            assert shuffle_score([(order, np.array([len(each) for each in first + second]))], 10_007, 2) >= 0.9
            slots = loaders[0]._batches.store._free
            assert os.fstat(memfd(loaders[0])).st_blocks * 512 < many_blocks.bytes_of("arrow") / 2 and len(slots) > 250
        assert checked_ids(loaders[0]) != first


def memfd(loader):
    return int(loader._batches.store._arguments[0].rpartition("/")[2])


def test_arrow_resumes_on_s3_at_once_and_on_other_ranks(many_blocks):
    with serving(served_files(many_blocks)) as (_, counts):
        before = []
        for rank in range(2):
            before += checked_ids(islice(stopped := ArrowLoader(ARROW, 50, rank=rank, world_size=2), 90))
        time.sleep(0.5)
        counts[1] = 0
        (restored := ArrowLoader(ARROW, 100, num_workers=1)).load_state_dict(stopped.state_dict())
        rest = checked_ids(restored)
        assert sorted(np.concatenate(before + rest)) == list(range(10_007))
        assert counts[1] < many_blocks.bytes_of("arrow") / 2
    with pytest.raises(UsageError, match="had another order"):
        ArrowLoader(many_blocks.path("arrow"), 50).load_state_dict(stopped.state_dict())


def test_arrow_names_what_is_wrong_on_s3(many_blocks):
    files, shard = served_files(many_blocks), "data/arrow/shard-000003.arrow"
    faults = {
        "has no .index.json": {key: path for key, path in files.items() if "index" not in key},
        "cannot read .*000003": {key: path for key, path in files.items() if key != shard},
        "000003.arrow is damaged": files | {shard: files["data/arrow/shard-000001.arrow"]},
    }
    for expected, served in faults.items():
        with serving(served), pytest.raises(UsageError, match=expected):
            checked_ids(ArrowLoader(ARROW, 64))
    slips = {
        "s3://other/data/arrow": "NoSuchBucket",
        ARROW.removesuffix("/arrow"): "Name its folder",
        f"{ARROW}s": "holds no",
    }
    with serving(files):
        for path, expected in slips.items():
            with pytest.raises(UsageError, match=expected):
                ArrowLoader(path, 64)
