"""Preparing layouts, and the rule that chooses among them."""

import gzip
import io
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image
from support import cell_of, image_bytes, record_of, save_run, stored, write_jsonl

import feedbench
from feedbench import UsageError
from feedbench.actors.contracts.job import Job
from feedbench.actors.contracts.layout import Layout, Loss
from feedbench.actors.contracts.record import DatasetInfo, load_run
from feedbench.actors.modalities import decode
from feedbench.actors.modalities.images import resized_crop
from feedbench.actors.prepare.recode import Recoder
from feedbench.actors.prepare.sample import picture
from feedbench.orchestrator.plan import datasets, in_place
from feedbench.orchestrator.plan.layouts import promising
from feedbench.orchestrator.sweep import run_folder


@pytest.fixture
def photos():
    for number in range(12):
        (path := Path(f"photos/{number % 2}/{number}.jpg")).parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(picture(number, 300, 400))
    return {"modality": "images", "input": "photos", "formats": "parquet", "shards": 2}


def test_layouts_lie_side_by_side_and_state_their_loss(photos):
    layouts = {"raw": {"encoding": "raw"}, "q95": {"encoding": "jpeg:95"}, "q30": {"encoding": "JPG:30"}}
    layouts |= {"small": {"resize": 150}, "roomy": {"resize": 300}}
    source = stored(feedbench.prepare(**photos))
    made = {name: feedbench.prepare(**photos, name=name, **layout) for name, layout in layouts.items()}
    assert set(datasets.find(Job.build({})).chosen) == {"images", *layouts}
    assert len({data.manifest.source for data in made.values()}) == 1

    assert (made["raw"].manifest.loss, made["roomy"].manifest.loss, stored(made["roomy"])) == (None, None, source)
    for before, after in zip(source, stored(made["raw"]), strict=True):
        assert np.array_equal(Image.open(io.BytesIO(after["image"])), Image.open(io.BytesIO(before["image"])))
        assert (resized_crop(after["image"], box := (9, 0, 200, 400)) == resized_crop(before["image"], box)).all()
    assert {decode.size_of(row["image"]) for row in stored(made["small"])} == {(150, 200)}

    box = 40, 60, 200, 240
    pairs = zip(source, stored(made["q30"]), strict=True)
    error = np.mean([(resized_crop(a["image"], box).float() - resized_crop(b["image"], box)) ** 2 for a, b in pairs])
    assert made["q30"].manifest.loss.psnr_db == pytest.approx(10 * np.log10(255**2 / error), abs=1.5)
    assert made["q95"].manifest.loss.psnr_db > made["q30"].manifest.loss.psnr_db + 5


@settings(max_examples=40)
@given(
    st.sampled_from([("JPEG", "RGB"), ("JPEG", "L"), ("JPEG", "CMYK"), ("PNG", "RGBA"), ("GIF", "P"), ("PPM", "RGB")]),
    st.tuples(st.integers(1, 90), st.integers(1, 90)),
    st.none() | st.integers(8, 60),
    st.sampled_from(["source", "raw", "jpeg:80"]),
)
def test_any_picture_is_called_exact_only_if_it_is(kind, size, resize, encoding):
    recoder, data = Recoder(Layout(resize=resize, encoding=encoding)), image_bytes(*kind, size=size)
    pixels = decode.decode(recoder.picture(data))
    assert min(pixels.shape[:2]) == min(*size, resize or 99)
    assert recoder.changes.pictures or np.array_equal(pixels, decode.decode(data))
    assert bool(recoder.changes.pictures) == (encoding == "jpeg:80" or min(size) > (resize or 99))


def test_a_layout_of_a_lossy_layout_is_no_more_exact_than_that(photos):
    source, small = feedbench.prepare(**photos), feedbench.prepare(**photos, name="small", resize=100)
    raw = feedbench.prepare(**photos | {"input": small.path("parquet")}, name="raw", encoding="raw").manifest
    assert (raw.source, raw.loss) == (source.manifest.source, small.manifest.loss)
    again = feedbench.prepare(**photos | {"input": small.path("parquet")}, name="again", encoding="jpeg:30").manifest
    assert again.loss.psnr_db < small.manifest.loss.psnr_db
    assert feedbench.prepare(**photos | {"input": "photos/0"}, name="other").manifest.source != raw.source


def test_a_part_knows_the_size_of_the_whole(photos):
    assert feedbench.prepare(**photos, limit=4).manifest.full_samples == 12
    assert feedbench.prepare(**photos, limit=40).manifest.full_samples is None


@pytest.mark.parametrize("name", ["a.jsonl", "a.jsonl.gz", "a.csv"])
@pytest.mark.parametrize(("rows", "limit"), [(6, 3), (6, 6), (9000, 20)])
def test_a_part_of_one_file_knows_the_size_of_the_whole(tokenizer, name, rows, limit):
    texts = [np.random.default_rng(n).bytes(1000).hex() for n in range(rows)]
    lines = ["text", *texts] if name.endswith("csv") else [f'{{"text": "{text}"}}' for text in texts]
    content = "\n".join(lines).encode()
    Path(name).write_bytes(gzip.compress(content, 1) if name.endswith("gz") else content)
    manifest = feedbench.prepare(input=name, tokenizer=tokenizer, limit=limit, formats="arrow").manifest
    assert manifest.full_samples == pytest.approx(rows, rel=0.1) and not manifest.is_part_of_unknown


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ({"name": "../up"}, "not a path"),
        ({"name": "own"}, "not a path"),
        ({"name": "images"}, "another modality's"),
        ({"resize": 256}, "are for --modality images"),
        ({"encoding": "jpeg:0"}, "from 1 to 100"),
        ({"compression": "zstd", "formats": "arrow"}, "cannot be compressed"),
        ({"formats": "memmap"}, "for --modality tokens"),
    ],
)
def test_what_would_have_no_effect_is_refused(given, expected):
    with pytest.raises(UsageError, match=expected):
        feedbench.prepare(**given)


def test_zstd_shrinks_every_format_and_reads_back(tokenizer):
    usual = {"input": write_jsonl("a.jsonl", [f"{n} " + "ba ke " * 200 for n in range(60)]), "tokenizer": tokenizer}
    plain, small = (
        feedbench.prepare(**usual, shards=2),
        feedbench.prepare(**usual, shards=2, name="z", compression="zstd"),
    )
    assert small.manifest.formats == ["parquet", "webdataset", "mds", "litdata"]
    for format in small.manifest.formats:
        assert small.bytes_of(format) < plain.bytes_of(format) / 4
        back = feedbench.prepare(
            input=small.path(format), tokenizer=tokenizer, name="back", formats="parquet", shards=2
        )
        assert stored(back) == stored(plain)


def test_a_name_that_is_not_there_gets_the_nearest(photos):
    feedbench.prepare(**photos, name="raw-256")
    with pytest.raises(UsageError, match="Did you mean 'raw-256'"):
        feedbench.audit(dataset="raw256")


def test_what_is_worth_trying():
    assert list(promising(375, 375 * 500, may_lose=True)) == ["raw", "256-raw", "256"]
    assert list(promising(1500, 1500 * 2000, may_lose=True)) == ["256-raw", "512", "256"]
    assert list(promising(375, 375 * 500, may_lose=False)) == list(promising(64, 64 * 64, may_lose=True)) == ["raw"]


def results_of(**layouts):
    """Each is a rate, and for a lossy one its dB. Preparing any takes 12 s."""
    records, infos = [], {}
    for name, (rate, decibels, *other) in layouts.items():
        records += [record_of(cell_of("hf-map", dataset=name), rate * (1 + n / 500), n) for n in range(3)]
        facts = {"modality": "images", "source": "one", "samples": 160, "full_samples": 16_000, "shards": 1}
        facts |= {"folder": name, "bytes_by_format": {"parquet": 160_000}} | dict(*other)
        infos[name] = DatasetInfo(
            fingerprint=name,
            built_in_sample=False,
            layout=Layout() if name == "images" else Layout(encoding="raw"),
            loss=Loss(pictures=160, psnr_db=decibels) if decibels else None,
            prepare_seconds={"parquet": 0.12},
            **facts,
        )
    folder = save_run("results", records)
    run_folder.save_run(folder, load_run(folder).model_copy(update={"datasets": infos}))
    return feedbench.report(folder)


def test_an_exact_layout_is_preferred_and_its_payback_is_told():
    results = results_of(images=(1000, None), raw=(4000, None), small=(6000, 33))
    advice, rows = results.advice[-1], {row["dataset"]: row for row in results.as_json()["layouts"]}
    assert (advice.dataset, advice.sure) == ("raw", True)
    assert "small is 1.50x as fast, but lossy at 33.0 dB" in advice.text
    assert (rows["raw"]["gain"], rows["raw"]["payback_epochs"]) == pytest.approx((4, 1), rel=0.01)  # of 16 s, 12 go


def test_a_lossy_layout_is_called_so_with_the_best_exact_one_beside_it():
    results = results_of(images=(100, None), raw=(300, None), small=(2000, 33), medium=(1990, 40))
    assert "Use medium, which is lossy at 40.0 dB" in results.advice[-1].text
    assert "The best exact layout is raw: 301 samples/s" in results.advice[-1].text
    assert all("lossy at 33.0 dB" in each.text for each in results.advice if each.subject.startswith("small"))


def test_a_layout_that_gains_nothing_is_not_worth_a_change():
    assert results_of(raw=(1010, None), images=(1000, None)).advice[-1].text.startswith("Keep images")


def test_a_part_of_an_input_of_unknown_size_is_not_called_the_whole(tokenizer):
    pq.write_table(pa.table({"text": [np.random.default_rng(n).bytes(5000).hex() for n in range(1000)]}), "a.parquet")
    data = feedbench.prepare(input="a.parquet", tokenizer=tokenizer, limit=3, formats="arrow")
    assert DatasetInfo.of(data).is_part_of_unknown
    results = results_of(images=(1000, None), raw=(4000, None, {"is_part_of_unknown": True}))
    assert "input of unknown size, raw takes" in results.advice[-1].text


def test_a_part_in_far_smaller_shards_than_the_whole_gives_no_sure_answer_on_a_store():
    def answer(**facts):
        facts = {"full_samples": 1_000_000, "folder": "s3://bucket/data"} | facts
        return results_of(images=(1000, None, facts), raw=(4000, None, facts))

    small = answer()
    assert not small.advice[-1].sure and "98 times as large" in small.advice[-1].text
    assert "--limit 125000 --shard-size 15625" in small.notes[-1]
    for fair in answer(folder="local"), answer(samples=125_000, shards=8, bytes_by_format={"parquet": 125_000_000}):
        assert fair.advice[-1].sure and "fairer" not in " ".join(fair.notes)


@pytest.mark.parametrize("format", ["webdataset", "arrow"])
def test_raw_shards_are_read_in_place_as_images(photos, format):
    data = feedbench.prepare(**photos | {"formats": format}, encoding="raw")
    shards = in_place.look(Job.build({"input": data.path(format)}), "run")
    assert shards.manifest.modality == "images"


def test_other_data_is_not_compared():
    results = results_of(images=(1000, None), other=(4000, None, {"source": "two"}))
    assert not results.layouts and "images and other are not compared" in results.notes[-1]
