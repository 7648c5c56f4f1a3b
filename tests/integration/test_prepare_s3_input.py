"""Inputs on S3: odd keys and folder markers on a real store, and refusals from a stand-in."""

import json

import pytest
from s3_store import answering, s3_store
from support import image_bytes, needs

from feedbench import UsageError
from feedbench.actors.contracts import storage
from feedbench.actors.prepare.pieces import BadSample, FieldSpec
from feedbench.actors.prepare.rows import read_file
from feedbench.actors.prepare.sources.survey import survey
from feedbench.actors.prepare.spool import ReadConfig, SpoolStats, checked_batches

JPEG = image_bytes()


def read(source, modality="text"):
    parts = survey([source], wanted := FieldSpec(modality), "out").parts
    batches = checked_batches(parts, ReadConfig(wanted, True, None, None), spooled := SpoolStats())
    texts = [text for batch in batches for text in batch["text"].to_pylist()]
    assert spooled.bad == []
    return texts


@pytest.fixture(scope="class")
def store(tmp_path_factory):
    with s3_store(tmp_path_factory.mktemp("seaweed")):
        yield


@needs("weed")
@pytest.mark.usefixtures("store")
class TestOnS3:
    @pytest.mark.parametrize(("odd", "lookalike"), [("what?", "whatx"), ("a::b", "b"), ("set[1]", "set1")])
    def test_odd_characters_are_ordinary_in_real_keys(self, odd, lookalike):
        for folder in (odd, lookalike):
            for number in range(2):
                text = json.dumps({"text": f"{folder}{number}"})
                storage.write(f"s3://bucket/{folder}/{folder}-{number}.jsonl", text)
        assert read(f"s3://bucket/{odd}/{odd}-1.jsonl") == [f"{odd}1"]
        for rest in ("", "/", "/*.jsonl", "/**/*-[01].jsonl", f"/{odd}-{{0..1}}.jsonl", f"/{odd}-*"):
            assert read(f"s3://bucket/{odd}{rest}") == [f"{odd}0", f"{odd}1"]

    def test_folder_markers_are_not_files(self):
        for key in ("marked/", "marked/empty.jpg/", "marked/sub/", "bare/"):
            storage.filesystem("s3://bucket").call_s3("put_object", Bucket="bucket", Key=key, Body=b"")
        storage.write("s3://bucket/marked/sub/a [1].jpg", JPEG)
        storage.write("s3://bucket/marked/sub/a [1].txt", "a")
        for source in ("s3://bucket/marked", "s3://bucket/marked/*", "s3://bucket/marked/sub/*"):
            assert read(source, "image+text") == ["a"]
            assert survey([source], FieldSpec("images"), "out").notes == []
        with pytest.raises(UsageError, match="holds no"):
            read("s3://bucket/bare")

    def test_rows_name_images_as_they_would_on_a_disk(self):
        storage.write("s3://bucket/named/a.jpg", JPEG)
        storage.write("s3://bucket/named/rows/a.csv", "file_name,text\n../a.jpg,up\n./../a.jpg,here\n")
        assert read("s3://bucket/named/rows/a.csv", "image+text") == ["up", "here"]


@pytest.mark.parametrize(
    ("status", "code", "kind", "expected"),
    [
        (403, "AccessDenied", UsageError, "HTTP 403 AccessDenied"),
        (500, "InternalError", UsageError, "HTTP 500"),
        (404, "NoSuchKey", BadSample, "no such file"),
    ],
)
def test_only_an_absent_key_is_a_bad_sample(status, code, kind, expected):
    def answer(request):
        if "list-type" in request.path:
            return 200, {}, "<ListBucketResult><KeyCount>0</KeyCount></ListBucketResult>"
        return status, {}, f"<Error><Code>{code}</Code></Error>"

    with answering(answer), pytest.raises(kind, match=expected):
        read_file("s3://bucket/a.jpg")
