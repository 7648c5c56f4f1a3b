"""Labels, shuffling, --limit and room."""

import gzip
import io
import os
import re
import shutil
import tarfile
import zipfile
from collections import Counter
from dataclasses import replace
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from support import image_bytes, stored, write_jsonl

import feedbench
from feedbench.actors.contracts.modality import MODALITIES
from feedbench.actors.modalities import decode
from feedbench.orchestrator.prepare import room
from feedbench.orchestrator.prepare.sharding import cut_shards, shard_sizes, shuffled_runs

JPEG = image_bytes()


def packed(names, packing):
    """Each picture ends with its own name."""
    files = {name: JPEG + name.encode() if name.endswith("jpg") else b"words" for name in names}
    if packing == "zip":
        with zipfile.ZipFile("in.zip", "w") as archive:
            for name, content in files.items():
                archive.writestr(name, content)
    elif packing == "tar.gz":
        with tarfile.open("in.tar.gz", "w:gz") as archive:
            for name, content in files.items():
                (member := tarfile.TarInfo(f"./{name}")).size = len(content)
                archive.addfile(member, io.BytesIO(content))
    else:
        for name, content in files.items():
            Path("in.folder", name).parent.mkdir(parents=True, exist_ok=True)
            Path("in.folder", name).write_bytes(content)
    return f"in.{packing}"


def prepare(source, **settings):
    return feedbench.prepare(input=source, **{"modality": "images", "formats": "parquet", "shards": 1} | settings)


def classes(prepared):
    names = prepared.manifest.classes or [None]
    return {row["image"][len(JPEG) :].decode(): names[row["label"]] for row in stored(prepared)}


def tree(*folders, each=4):
    return [f"{folder}/{number}.jpg" for folder in folders for number in range(each)]


PACKINGS = pytest.mark.parametrize("packing", ["folder", "zip", "tar.gz"])


@PACKINGS
@pytest.mark.parametrize(
    ("names", "others", "said"),
    [
        (tree("pets/cat", "pets/dog"), ["pets/LICENSE.txt"], "2 classes, from the folders: cat (4), dog (4)"),
        (tree("images/cat", "images/dog"), ["preview.jpg"], "Left out 1 picture"),
        (tree("bus", "train", "truck"), [], "train (4)"),
        (tree("bullet_train", "freight_train"), [], "2 classes"),
        (tree("train/bus", "train/train", "test/bus", "test/train"), [], "test, train are merged"),
        (tree("seg_train/seg_train/sea", "seg_train/seg_train/sky", "seg_test/seg_test/sea"), [], "are merged"),
        (["cat/cat.1.jpg", "cat/cat.2.jpg", "dog/dog.1.jpg"], [], "cat (2)"),
    ],
)
def test_the_class_is_the_pictures_folder(names, others, said, packing, capsys):
    assert classes(prepare(packed([*others, *names], packing))) == {name: name.split("/")[-2] for name in names}
    assert said in capsys.readouterr().err


@PACKINGS
@pytest.mark.parametrize(
    ("names", "last_advice"),
    [
        (["docs/banner.jpg", *tree("images/cat", "images/dog")], {"cat", "dog"}),
        (tree("train/cat", "train/dog", "extra/cat"), {"cat", "dog"}),
        (tree("train/cat", "train/dog", "test"), {None}),
    ],
)
def test_an_ambiguous_tree_stops_and_each_advice_works(names, last_advice, packing):
    with pytest.raises(feedbench.UsageError, match="--label-field") as refusal:
        prepare(source := packed(names, packing))
    advised = re.findall(r"folder:\d|none(?=\.$)", str(refusal.value))
    found = [set(classes(prepare(source, label_field=each)).values()) for each in advised]
    assert (len(found), len(found[0]), found[-1]) == (2, 2, last_advice)


def table(name="a.parquet", rows=12, **columns):
    images = [[{"bytes": JPEG + b"%d" % number, "path": None}] for number in range(rows)]
    pq.write_table(
        pa.table({"images": images} | {key: list(map(of, range(rows))) for key, of in columns.items()}), name
    )
    return name


def test_label_fields(capsys):
    assert prepare(table(fine_label=lambda n: n % 3, coarse_label=lambda n: 0)).manifest.num_classes == 3
    assert prepare(table(category_id=lambda n: n % 4)).manifest.num_classes == 4
    with pytest.raises(feedbench.UsageError, match=r"'super_class' or 'target'. Choose one with --label-field"):
        prepare(source := table(super_class=lambda n: n % 2, target=lambda n: n % 5))
    assert prepare(source, label_field="target").manifest.num_classes == 5
    assert prepare(source := table(meta=lambda n: {"breed": "ab"[n % 2]})).manifest.num_classes == 1
    assert "No labels were found" in capsys.readouterr().err
    assert prepare(source, label_field="meta.breed").manifest.classes == ["a", "b"]


def test_merged_splits_and_links_are_told(capsys):
    prepare([table(f"{split}-00000-of-00001.parquet", label=int) for split in ("train", "test")])
    assert "test, train are merged" in capsys.readouterr().err
    prepare(source := packed(tree("cat", "dog"), "folder"))
    assert not re.search("are merged|come twice", capsys.readouterr().err)
    os.symlink("cat", f"{source}/kitten")
    prepare(source)
    assert "4 file(s) come twice" in capsys.readouterr().err


@PACKINGS
def test_labelled_images_are_shuffled_by_a_seed_and_a_limit_takes_of_every_class(packing):
    source = packed(names := tree(*"abcdefghij", each=20), packing)
    order = list(classes(prepare(source, shards=4)))
    assert sorted(order) == sorted(names)
    assert all(len({name[0] for name in order[start : start + 20]}) > 5 for start in range(0, 200, 20))
    assert (
        list(classes(prepare(source, shards=4, force=True)))
        == order
        != list(classes(prepare(source, shards=4, seed=1)))
    )
    assert [name[0] for name in classes(prepare(source, shuffle=False))] == [name[0] for name in names]
    counts = Counter(classes(prepare(source, limit=50)).values())
    assert (counts.total(), len(counts)) == (50, 10)


@pytest.mark.parametrize("modality", ["text", "tokens"])
def test_other_data_is_shuffled_on_request(modality, tokenizer):
    def samples(**settings):
        rows = stored(prepare(source, modality=modality, tokenizer=tokenizer, seq_len=16, shards=3, **settings))
        assert [row["id"] for row in rows] == list(range(len(rows)))
        return [row[modality] for row in rows]

    source = write_jsonl("a.jsonl", [f"document {number}" for number in range(5000)])
    plain, shuffled, drawn = samples(), samples(shuffle=True), samples(shuffle=True, limit=30)
    assert sorted(plain) == sorted(shuffled) != shuffled != plain
    assert max(map(plain.index, drawn)) > len(plain) / 2


@given(st.lists(st.integers(1, 3000), min_size=1, max_size=8), st.integers(1, 5), st.integers(1, 7), st.integers(0, 9))
def test_shuffled_cuts_take_each_unit_once(batches, per_sample, shards, seed):
    if samples := sum(batches) // per_sample:
        sizes = shard_sizes(samples, samples, min(shards, samples), None)
        cut = list(cut_shards(sizes, [("a", batches)], per_sample, shuffled_runs(samples, sizes, samples, seed)))
        units = [sum(batches[: c.batch]) + unit for shard in cut for c in shard.cuts for unit in range(c.start, c.stop)]
        assert sorted(units) == list(range(samples * per_sample))


def test_too_little_room_is_refused_beforehand(monkeypatch, capsys):
    source, usage = packed(tree("cat", "dog", each=200), "folder"), shutil.disk_usage(".")
    needed = sum(prepare(source, formats=["parquet", "webdataset"]).manifest.files.values())
    assert float(re.search(r"needs about (\S+) MB", capsys.readouterr().err)[1]) == pytest.approx(needed / 1e6, 0.1)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage._replace(free=needed // 2))
    with pytest.raises(feedbench.UsageError, match="this needs about"):
        prepare(source, formats=["parquet", "webdataset"], output_dir="other")
    assert ("Writing" in capsys.readouterr().err, list(Path("other").rglob("*.parquet"))) == (False, [])
    assert prepare(source, output_dir="other").manifest.samples == 400


@pytest.mark.parametrize("kind", ["JPEG", "PNG"])
def test_exif_rotation_is_ignored_as_by_torchvision(kind):
    from torchvision.datasets.folder import pil_loader

    (exif := Image.Exif())[0x112] = 6
    Path("a").write_bytes(data := image_bytes(kind, exif=exif))
    assert decode.decode(data).shape == np.asarray(pil_loader("a")).shape == (30, 40, 3)


def test_layouts_of_public_data_sets():
    names = tree("tiny/train/n1/images", "tiny/train/n2/images")
    found = classes(prepare(packed([*names, *tree("tiny/val/images")], "zip")))
    assert found == {name: name.split("/")[2] for name in names}

    Path(source := packed(tree("images"), "folder"), "labels.csv").write_text(
        "filename,label\n0,a\n1.jpg,b\n2.jpg,b\n3.jpg,a"
    )
    assert classes(prepare(source)) == dict(zip(tree("images"), "abba", strict=True))
    with pytest.raises(feedbench.UsageError, match="Unpack the archive"):
        prepare(packed([*tree("images"), "labels.csv"], "tar.gz"))

    tars = [shutil.move(packed([f"{name}_1.jpg"], "tar.gz"), f"{name}.tar.gz") for name in ("n1", "n2")]
    assert classes(prepare(tars, label_field="folder")) == {"n1_1.jpg": "n1", "n2_1.jpg": "n2"}


def test_the_room_for_one_long_stream_is_known_from_its_beginning(monkeypatch, tokenizer, capsys):
    monkeypatch.setattr(room, "_LOOKED_AT_BYTES", 2 << 20)
    monkeypatch.setitem(MODALITIES, "text", replace(MODALITIES["text"], piece_bytes=1 << 20))
    rng, usage = np.random.default_rng(0), shutil.disk_usage(".")
    lines = (b'{"text": "%b"}\n' % rng.bytes(500).hex().encode() for _ in range(20_000))
    Path("a.jsonl.gz").write_bytes(gzip.compress(b"".join(lines), 1))
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage._replace(free=20 * 10**6))
    with pytest.raises(feedbench.UsageError, match=r"needs about [34]\d"):
        prepare("a.jsonl.gz", modality="text", tokenizer=tokenizer)
    assert "Reading" not in capsys.readouterr().err
