"""Image sources, and what scraped sets really hold."""

import errno
import io
import json
import os
import struct
import unicodedata
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from support import image_bytes, stored

import feedbench
from feedbench.actors.modalities import decode
from feedbench.actors.modalities.images import resized_crop
from feedbench.actors.prepare.pieces import FieldSpec
from feedbench.actors.prepare.sample import picture
from feedbench.actors.prepare.sources.survey import survey

JPEG = image_bytes()


def write(files):
    for name, content in files.items():
        Path("in", name).parent.mkdir(parents=True, exist_ok=True)
        Path("in", name).write_bytes(content if isinstance(content, bytes) else content.encode())


@pytest.fixture
def prepare(tokenizer):
    def call(modality="images", **settings):
        usual = {"input": "in", "formats": "parquet", "shards": 1, "tokenizer": tokenizer}
        return feedbench.prepare(modality=modality, **usual | settings)

    return call


def test_every_colour_mode_and_odd_name_is_kept_as_it_came_and_decodes(prepare):
    Image.fromarray(np.full((9, 9), 0x8000, np.uint16)).save(deep := io.BytesIO(), "PNG")
    files = {
        "a cmyk.jpg": image_bytes(mode="CMYK"),
        "b.grey.v2.JPEG": image_bytes(mode="L"),
        "c-progressive.jpg": image_bytes(progressive=True),
        "d-png-in-disguise.jpg": image_bytes("PNG", "RGBA"),
        "e-palette.gif": image_bytes("GIF", "P"),
        "f-no-ending": image_bytes("WEBP"),
        "g-one-bit.tiff": image_bytes("TIFF", "1"),
        "h-猫 [1].png": image_bytes("PNG", "LA"),
        "i-16-bit.png": deep.getvalue(),
        "j-one-pixel.bmp": image_bytes("BMP", size=(1, 1)),
        "k-trailing.jpg": JPEG + b"trailing bytes",
        os.fsdecode(b"l-latin-\xe9.jpg"): image_bytes(size=(900, 3)),
    }
    write(files | dict.fromkeys(["._a.jpg", "Thumbs.db", "__MACOSX/x.jpg", ".cache/y.jpg", "notes.txt"], b"litter"))
    assert [sample["image"] for sample in stored(prepare())] == list(files.values())
    assert {resized_crop(data).shape for data in files.values()} == {(3, 224, 224)}
    assert np.abs(decode.decode(files["a cmyk.jpg"])[0, 0].astype(int) - (200, 40, 40)).max() < 5
    assert decode.decode(files["i-16-bit.png"])[0, 0].tolist() == [128] * 3


def test_class_folders_give_labels_across_splits(prepare):
    write(dict.fromkeys(["train/dog/1.jpg", "train/10/images/1.jpg", "val/dog/1.jpg", "val/cat/1.jpg"], JPEG))
    prepared = prepare(shuffle=False)
    assert prepared.manifest.classes == ["10", "cat", "dog"]
    assert [sample["label"] for sample in stored(prepared)] == [0, 2, 1, 2]


def test_captions_beside_the_images(prepare):
    captions = {"a.txt": b"\xef\xbb\xbfa cat\r\n", "b.jpg.txt": "a dog", "c.json": json.dumps({"caption": "a bird"})}
    write(dict.fromkeys(["a.jpg", "b.jpg", "c.jpg"], JPEG) | captions)
    assert [sample["text"] for sample in stored(prepare("image+text"))] == ["a cat", "a dog", "a bird"]
    write({"a.txt": "another cat"})
    assert stored(prepare("image+text"))[0]["text"] == "another cat"


@pytest.mark.parametrize(
    "metadata",
    [
        {"metadata.csv": "file_name,caption,label\nsub\\é.jpg,second,4\n./a.jpg,first,9\n"},
        {"labels.csv": "File Name;Caption;Label\nsub/é.jpg;second;4.00e+00\na.jpg;first;9.0\n"},
        {
            "metadata.jsonl": '{"file_name": "a.jpg", "text": "first", "label": 9}\n'
            '{"file_name": "sub/é.jpg", "text": "second", "label": 4}'
        },
    ],
)
def test_a_metadata_file_gives_captions_and_labels(prepare, metadata):
    write({"a.jpg": JPEG, unicodedata.normalize("NFD", "sub/é.jpg"): JPEG} | metadata)
    assert [sample["text"] for sample in stored(prepare("image+text"))] == ["first", "second"]
    assert [sample["label"] for sample in stored(prepare())] == [9, 4]


def test_a_saved_hugging_face_data_set(prepare):
    import datasets

    features = datasets.Features({"image": datasets.Image(), "label": datasets.ClassLabel(names=["a", "b"])})
    datasets.Dataset.from_dict({"image": [{"bytes": JPEG, "path": None}], "label": [1]}, features).save_to_disk("in")
    assert stored(prepare()) == [{"id": 0, "image": JPEG, "label": 1}]


def _huge():
    at = JPEG.index(b"\xff\xc0") + 5
    return JPEG[:at] + struct.pack(">HH", 60000, 60000) + JPEG[at + 4 :]


@pytest.mark.parametrize(
    ("files", "modality", "expected"),
    [
        ({"bad.jpg": picture(0)[:5000]}, "images", "bad.jpg: the image cannot be decoded: .*truncated"),
        ({"bad.jpg": b"<html>404</html>"}, "images", "bad.jpg: .*begins with b'<html>"),
        ({"bad.jpg": b""}, "images", "bad.jpg: the image file is empty"),
        ({"bad.jpg": _huge()}, "images", "bad.jpg: .*60000 x 60000 pixels is past the limit"),
        ({"a.txt": "x", "bad.jpg": JPEG}, "image+text", "bad.jpg: it has no caption"),
        ({"metadata.csv": "file_name,label\na.jpg,1\nbad.jpg,1\n"}, "images", "bad.jpg: .*no such image"),
        ({"metadata.csv": "file_name,label\na.jpg,1\n", "bad.jpg": JPEG}, "images", "bad.jpg: .*no row for it"),
    ],
)
def test_a_bad_image_stops_the_job_or_is_skipped(prepare, files, modality, expected):
    write({"a.jpg": JPEG} | files)
    with pytest.raises(feedbench.UsageError, match=expected):
        prepare(modality)
    manifest = prepare(modality, on_bad_sample="skip").manifest
    assert (manifest.samples, manifest.skipped) == (1, 1)


@pytest.mark.parametrize(
    ("files", "failing", "source"),
    [
        ({"a.txt": "a", "b.txt": "b", "b.jpg": JPEG}, "b.jpg", "in"),
        ({"a.txt": "a", "b.txt": "b", "b.jpg": JPEG}, "b.txt", "in"),
        ({"metadata.csv": "file_name,text\na.jpg,a\nb.jpg,b\n", "b.jpg": JPEG}, "metadata.csv", "in"),
        ({"rows.csv": "file_name,text\na.jpg,a\nb.jpg,b\n", "b.jpg": JPEG}, "b.jpg", "in/rows.csv"),
    ],
)
def test_a_failing_disk_is_never_a_bad_sample(prepare, files, failing, source):
    write({"a.jpg": JPEG} | files)
    Path("in", failing).unlink()
    Path("in", failing).symlink_to("/proc/self/mem")  # reading its first byte gives EIO
    with pytest.raises(feedbench.UsageError, match=f"cannot read .*{failing}: Input/output error.$"):
        prepare("image+text", input=source, on_bad_sample="skip")
    Path("in", failing).unlink()
    write(files)
    assert prepare("image+text", input=source, on_bad_sample="skip").manifest.samples == 2


@pytest.mark.parametrize("pattern", ["in", "i*/*.jpg"])
def test_a_folder_that_cannot_be_listed_is_not_taken_for_empty(monkeypatch, pattern):
    def stale(folder):
        raise OSError(errno.ESTALE, os.strerror(errno.ESTALE), folder)

    write({"a.jpg": JPEG, "a.txt": "a"})
    monkeypatch.setattr(os, "listdir", stale)
    with pytest.raises(feedbench.UsageError, match="Stale file handle"):
        survey([pattern], FieldSpec("image+text"), "out")


def test_a_row_that_names_no_file_is_a_bad_sample(prepare):
    names = ["a.jpg", "gone.jpg", "a.jpg/b.jpg", ".", "n" * 300, "nul\0.jpg"]
    write({"a.jpg": JPEG, "rows.jsonl": "\n".join(json.dumps({"file_name": name}) for name in names)})
    manifest = prepare(input="in/rows.jsonl", on_bad_sample="skip").manifest
    assert (manifest.samples, manifest.skipped) == (1, 5)


def test_images_given_as_text_name_the_modality(prepare):
    write({"a.jpg": JPEG})
    with pytest.raises(feedbench.UsageError, match="--modality images"):
        prepare("text")


SMALL = picture(1, 48, 64)


@given(st.lists(st.tuples(st.integers(0, len(SMALL) - 1), st.sampled_from([0, 1, 0x7F, 0xC4, 0xD9, 0xFF])), max_size=6))
def test_whatever_prepare_accepts_the_loaders_decode(damage):
    data = bytearray(SMALL)
    for at, value in damage:
        data[at] = value
    try:
        decode.check(bytes(data))
    except Exception:
        assert damage
    else:
        assert decode.decode(bytes(data)).shape[2] == decode.decode(bytes(data), rows=1).shape[2] == 3


def test_plain_files_are_written_on_request_and_go_with_their_data_set(data_dir):
    usual = {"modality": "images", "input": data_dir.parent / "pictures", "shards": 3, "shuffle": False}
    assert "files" not in feedbench.prepare(**usual).manifest.formats
    folder = Path(feedbench.prepare(formats="files", **usual).path("files"))
    pictures = sorted(folder.glob("*/*.jpg"))
    assert [path.read_bytes() for path in pictures] == [p.read_bytes() for p in sorted(usual["input"].glob("*/*.png"))]
    feedbench.prepare(limit=10, **usual)
    assert not folder.exists()
    with pytest.raises(feedbench.UsageError, match="files is for images on a local disk"):
        feedbench.prepare(formats="files")
