"""--input: a user's own shards, read where they lie."""

import re
import runpy
import shlex
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from loaders.shards import SIZES, write
from support import image_bytes, kinds, own, tasks_in_this_process

import feedbench
from feedbench import helpers, transforms
from feedbench.actors.in_place import counting
from feedbench.orchestrator.cli.parser import parse

pytestmark = pytest.mark.usefixtures("ray_here")
SAMPLES = sum(SIZES)
READERS = {"webdataset": ["webdataset"], "mds": ["streaming"], "litdata": ["litdata"], "arrow": ["hf", "hf-map"]}
READERS["parquet"] = ["ray", "hf", "hf-map"]


def files(folder):
    return {path: (path.stat().st_mtime_ns, path.stat().st_size) for path in (Path(folder), *Path(folder).rglob("*"))}


def script_of(cell):
    return runpy.run_path(cell["script"], run_name="exported")["make_loader"]()


@pytest.mark.parametrize(
    ("format", "kind", "compression"),
    [
        ("webdataset", "images", None),
        ("mds", "tokens", "zstd"),
        ("litdata", "images", "zstd"),
        ("parquet", "text", None),
        ("arrow", "chat", None),
        *(
            pytest.param(format, kind, compression, marks=pytest.mark.long)
            for format, cases in {
                "webdataset": [("chat", "gz"), ("tokens", None)],
                "mds": [("images", None), ("text", None)],
                "litdata": [("tokens", None), ("text", None)],
                "parquet": [("images", None), ("tokens", None)],
            }.items()
            for kind, compression in cases
        ),
    ],
)
def test_each_format_is_audited_exported_and_sampled_and_left_as_it_was(format, kind, compression, tokenizer):
    before = files(folder := write(format, kind, "shards", compression=compression))
    settings = {"tokenizer": tokenizer} | ({"seq_len": 16} if (format, kind) == ("litdata", "tokens") else {})
    results = feedbench.audit(input=folder, ranks=2, num_workers=2, batch_size=10, stored_shuffled=True, **settings)
    assert [cell["loader"] for cell in results.cells] == READERS[format]
    for cell in results.cells:
        assert (cell["error"], cell["findings"], cell["dataset"]) == (None, [], kind.replace("chat", "text"))
        assert [epoch["unique"] for epoch in cell["epochs"]] == [SAMPLES] * 2
    for batch in script_of(results.cells[-1]):
        ids = batch["id"]
        if kind == "images":
            assert (batch["label"] == ids % 7).all() and batch["image"].shape[1:] == (3, 224, 224)
        else:
            assert (batch["input_ids"][:, 0] == ids if kind == "tokens" else batch["attention_mask"].any(1)).all()
    advised = parse(shlex.split(re.search("`feedbench (prepare.*?)`", " ".join(results.notes))[1]))
    with tasks_in_this_process():
        prepared = feedbench.prepare(**{name: value for name, value in advised.items() if name != "command"})
    assert prepared.manifest.samples in (100, SAMPLES)
    assert files(folder) == before


@pytest.mark.parametrize(("format", "loader"), [("webdataset", "stock_webdataset"), ("parquet", "stock_datasets")])
def test_what_the_sharding_allows_is_what_a_stock_loader_meets(format, loader, tokenizer):
    folder = write(format, "text", "shards", [30, 10, 10, 30])
    results = feedbench.audit(
        input=folder,
        loader=own(loader, "shards"),
        ranks=[2, 4],
        num_workers=1,
        batch_size=10,
        epochs=1,
        tokenizer=tokenizer,
    )
    said = results.as_json()["datasets"]["text"]["in_place"]["sharding"]
    assert ["uneven_ranks" in kinds(cell) for cell in results.cells] == [False, True]
    assert (said["even_ranks"], said["uneven_ranks"][0], said["most_readers"]) == ([2], 4, 4)


def test_shards_that_are_too_many_to_count_are_timed_and_not_blamed(monkeypatch, tokenizer):
    monkeypatch.setattr(counting, "_QUICK_SHARDS", 2)
    folder = write("parquet", "text", "shards", [400, 50, 900, 200])
    results = feedbench.run(
        input=folder,
        tokenizer=tokenizer,
        step="none",
        repeats=1,
        num_workers=1,
        ranks=2,
        time_budget=5,
        padding="longest",
        stored_shuffled=True,
    )
    assert not results.as_json()["datasets"]["text"]["in_place"]["counted"]
    for cell in results.cells:
        assert (cell["error"], "fail" in kinds(cell).values(), 0 < cell["padding_pct"] < 60) == (None, False, True)


def test_a_users_collate_function_runs_in_every_loader(data_dir):
    every = ["webdataset", "streaming", "ray", "hf", "hf-map", "litdata", "arrow"]
    settings = {"dataset": "text", "data_dir": data_dir, "step": "none", "epochs": 1, "repeats": 1, "num_workers": 1}
    results = feedbench.run(loader=every, collate=own("packing", "shards"), batch_size=16, **settings)
    assert [(cell["error"], cell["epochs"][0]["unique"], cell["padding_pct"]) for cell in results.cells] == [
        (None, 211, 0)
    ] * 7
    assert len({round(cell["tokens_per_sec"] / cell["samples_per_sec"], 3) for cell in results.cells}) == 1
    assert len(next(iter(script_of(results.cells[0])))["input_ids"]) == 1


def test_what_cannot_be_read_in_place_is_named():
    Path("a.jsonl").write_text('{"text": "a"}')
    write("parquet", "text", "two/a")
    tars = write("webdataset", "images", "two/b")
    Path(tars, "part 3.tar").write_bytes(Path(tars, "part 3.tar").read_bytes()[:5000])
    for settings, cause in [
        ({"input": "a.jsonl"}, "holds no shards.*feedbench prepare --input a.jsonl"),
        ({"input": "two"}, "several formats"),
        ({"input": "."}, "results would be written inside"),
        ({"input": tars}, "part 3.tar: .*(ends early|unexpected end)"),
        ({"input": "two/a", "text_field": "body"}, "no field 'body'. Their fields are 'id', 'content', 'url'"),
        ({"input": "two/a", "modality": "images"}, "hold no image"),
        ({"input": "two/a", "loader": "webdataset"}, "Use ray, hf, hf-map"),
    ]:
        with pytest.raises(feedbench.UsageError, match=cause):
            feedbench.audit(**settings)
    assert helpers.shards_in_place("two/a").fields == {"text": "content"}


def test_stored_masks_and_class_names_reach_the_batch():
    def batch(name, rows, **settings):
        pq.write_table(pa.Table.from_pylist(rows), name)
        data = helpers.shards_in_place(name, **settings)
        pipeline = helpers.loader_context(data, transforms.shared(data), batch_size=2).pipeline
        return pipeline.transform_and_collate([row | {"id": 0} for row in rows])

    padded = [
        {"input_ids": [5, 6, 9, 9], "attention_mask": [1, 1, 0, 0]},
        {"input_ids": [9, 9, 9, 7], "attention_mask": [0, 0, 0, 1]},
    ]
    found = batch("a.parquet", padded)
    assert (found["input_ids"].shape, found["input_ids"][found["attention_mask"]].tolist()) == ((2, 4), [5, 6, 7])
    named = [{"image": image_bytes(), "label": name} for name in ("dog", "cat")]
    assert batch("b.parquet", named, classes=["cat", "dog"])["label"].tolist() == [1, 0]
