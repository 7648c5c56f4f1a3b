"""What prepare writes, and what it must never lose."""

import hashlib
import io
import json
import os
import subprocess
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import marked_processes, stored, until, write_jsonl

import feedbench
from actors.contracts.manifest import open_prepared
from actors.prepare.formats import lit
from orchestrator import staging
from orchestrator.prepare_tasks import Workers
from orchestrator.sharding import cut_shards, shard_sizes

pytestmark = pytest.mark.usefixtures("ray_here")


def _webdataset(folder):
    import webdataset as wds

    decoders = {"txt": ("text", bytes.decode), "jpg": ("image", bytes), "cls": ("label", int)}
    decoders["npy"] = "tokens", lambda data: np.load(io.BytesIO(data))
    for members in wds.WebDataset(f"{folder}/shard-{{000000..000011}}.tar", shardshuffle=False):
        fields = {name: decode(members[kind]) for kind, (name, decode) in decoders.items() if kind in members}
        yield {"id": int(members["__key__"]), **fields}


def _mds(folder):
    from streaming import StreamingDataset

    return StreamingDataset(local=str(folder), batch_size=1)


def _litdata(folder):
    from litdata import StreamingDataset

    return StreamingDataset(str(folder))


def _arrow(folder):
    return (row for file in sorted(folder.iterdir()) for row in pa.ipc.open_file(file).read_all().to_pylist())


@pytest.mark.parametrize("modality", ["text", "tokens", "images", "image+text"])
@pytest.mark.parametrize("reader", [_webdataset, _mds, _litdata, _arrow])
def test_each_library_reads_the_same_samples(data_dir, modality, reader):
    rows = reader(data_dir / modality / reader.__name__[1:])
    plain = [
        {name: value.tolist() if hasattr(value, "tolist") else value for name, value in row.items()} for row in rows
    ]
    assert plain == pq.read_table(data_dir / modality / "parquet").to_pylist()
    assert [row["id"] for row in plain] == list(range(211))


@pytest.mark.parametrize("modality", ["text", "tokens", "images", "image+text"])
def test_litdata_chunks_are_what_its_own_writer_makes(data_dir, modality):
    from litdata.streaming.writer import BinaryWriter

    ours, writer = data_dir / modality / "litdata", BinaryWriter("theirs", chunk_bytes=lit.CHUNK_BYTES)
    for number, row in enumerate(pq.read_table(data_dir / modality / "parquet/shard-000000.parquet").to_pylist()):
        writer.add_item(number, row | ({"tokens": np.uint16(row["tokens"])} if "tokens" in row else {}))
    writer.done()
    theirs, index = (json.loads(file.read_text()) for file in (Path("theirs/0.index.json"), ours / "index.json"))
    assert (index["config"], index["chunks"][:1]) == (theirs["config"], theirs["chunks"])
    chunks = [Path(folder, "chunk-0-0.bin").read_bytes() for folder in (ours, "theirs")]
    if modality != "tokens":  # an Arrow file lies in the middle, and what pads its buffers is arbitrary
        chunks = [(data[:80], pa.ipc.open_file(data[80:-12]).read_all(), data[-12:]) for data in chunks]
    assert chunks[0] == chunks[1]


def test_a_large_shard_becomes_several_litdata_chunks(monkeypatch, tmp_path):
    monkeypatch.setattr(lit, "CHUNK_BYTES", 100)
    rows = [{"id": number, "tokens": [70000 + number] * 4} for number in range(9)]
    table = pa.Table.from_pylist(rows, pa.schema({"id": pa.int64(), "tokens": pa.list_(pa.int32(), 4)}))
    writer = lit.LitDataWriter(tmp_path, 0, 9)
    for batch in table.to_batches(2):
        writer.write(batch)
    Path("index.json").write_text(json.dumps(index := writer.index([writer.close()])))
    assert [chunk["chunk_size"] for chunk in index["chunks"]] == [4, 4, 1]
    assert [row | {"tokens": row["tokens"].tolist()} for row in _litdata(tmp_path)] == rows


def test_odd_texts_survive_every_format(tokenizer):
    texts = [__file__, "", "\0", "{}", "x" * 511, "y" * 512, "é" * 70000, "a.jpg", "s3://b/c.mp4", "[1]", "1", "null"]
    prepared = feedbench.prepare(input=write_jsonl("a.jsonl", texts), tokenizer=tokenizer)
    for reader in (_webdataset, _mds, _litdata, _arrow):
        assert [row["text"] for row in reader(Path(prepared.folder, reader.__name__[1:]))] == texts


def test_the_saved_tokenizer_opens_with_transformers(data_dir):
    from transformers import AutoTokenizer

    assert AutoTokenizer.from_pretrained(data_dir / "text/tokenizer").eos_token == "<|endoftext|>"


@given(st.lists(st.lists(st.integers(1, 9), max_size=4), min_size=1, max_size=6), st.integers(1, 3), st.data())
def test_shards_are_equal_and_take_each_unit_once(batches, per_sample, data):
    units = [(str(s), b, u) for s, counts in enumerate(batches) for b, n in enumerate(counts) for u in range(n)]
    if samples := len(units) // per_sample:
        sizes = shard_sizes(samples, 0, data.draw(st.integers(1, samples)), None)
        shards = list(cut_shards(sizes, [(str(s), counts) for s, counts in enumerate(batches)], per_sample))
        taken = [
            (cut.spool, cut.batch, u) for shard in shards for cut in shard.cuts for u in range(cut.start, cut.stop)
        ]
        assert taken == units[: samples * per_sample]
        assert max(sizes) - min(sizes) <= 1
        assert [shard.first_id for shard in shards] == np.cumsum([0, *sizes[:-1]]).tolist()


def snapshot(folder="data-output/text"):
    files = sorted(path for path in Path(folder).rglob("*") if path.is_file())
    return {str(p.relative_to(folder)): (hashlib.sha256(p.read_bytes()).digest(), p.stat().st_mtime_ns) for p in files}


@pytest.fixture
def prepare(tokenizer):
    write_jsonl("a.jsonl", map(str, range(100)))
    usual = {"input": "a.jsonl", "tokenizer": tokenizer, "shards": 4, "formats": ["parquet", "mds"]}
    return lambda **settings: feedbench.prepare(**usual | settings)


def test_the_default_is_64_equal_shards(prepare):
    assert sorted(prepare(shards=None).manifest.shard_samples) == [1] * 28 + [2] * 36


def test_an_unchanged_rerun_does_nothing_and_a_new_format_keeps_the_others(prepare):
    prepare()
    before = snapshot()
    prepare()
    assert snapshot() == before
    assert prepare(formats="webdataset").manifest.formats == ["parquet", "webdataset", "mds"]
    del before["manifest.json"]
    assert all(snapshot()[name] == facts for name, facts in before.items() if not name.startswith("tokenizer"))


def test_a_lost_shard_is_noticed_and_written_again(prepare):
    shard = Path(prepare().shards("mds")[1])
    content = shard.read_bytes()
    shard.write_bytes(content[:10])
    with pytest.raises(feedbench.UsageError, match="Run prepare again"):
        feedbench.audit(loader="streaming")
    prepare(formats="parquet")
    assert shard.read_bytes() == content


def test_changed_input_leaves_no_old_shard(prepare):
    prepare()
    write_jsonl("a.jsonl", ["new", "newer"])
    assert [row["text"] for row in stored(prepare(shards=2, formats="parquet"))] == ["new", "newer"]
    assert sorted(os.listdir("data-output/text")) == ["manifest.json", "parquet", "tokenizer"]


def test_the_shards_do_not_depend_on_the_number_of_tasks(prepare, monkeypatch):
    formats = ["parquet", "webdataset", "mds", "litdata", "arrow"]
    prepare(formats=formats)
    monkeypatch.setattr(
        Workers, "in_order", lambda self, task, calls, sparingly=False: (task(*map(_fetched, call)) for call in calls)
    )
    prepare(formats=formats, output_dir="serial")
    assert {k: v[0] for k, v in snapshot().items()} == {k: v[0] for k, v in snapshot("serial/text").items()}


def _fetched(value):
    import ray

    return ray.get(value) if isinstance(value, ray.ObjectRef) else value


def test_a_failed_prepare_leaves_the_earlier_one(prepare):
    prepare()
    before = snapshot()
    write_jsonl("a.jsonl", ["fine", {"broken": 1}])
    with pytest.raises(feedbench.UsageError):
        prepare()
    assert snapshot() == before


def test_a_killed_prepare_leaves_the_earlier_one_and_its_rerun_skips_finished_shards(prepare, tokenizer):
    prepare()
    before = snapshot()
    write_jsonl("b.jsonl", map(str, range(3000)))
    command = f"feedbench prepare --input b.jsonl --shards 1500 --formats mds --tokenizer {tokenizer}"
    process = subprocess.Popen(command.split(), stderr=subprocess.DEVNULL)
    until(Path("data-output/.text.partial/done/shard-3.json").exists)
    process.kill()
    process.wait()
    until(lambda: not marked_processes(os.getcwd()))
    assert snapshot() == before
    finished = Path("data-output/.text.partial/new/mds/shard.00003.mds").stat().st_mtime_ns
    prepared = prepare(input="b.jsonl", shards=1500, formats="mds")
    assert (prepared.manifest.samples, prepared.damaged()) == (3000, set())
    assert os.stat(prepared.shards("mds")[3]).st_mtime_ns == finished


def test_a_prepare_killed_between_its_two_renames_is_finished_by_the_next(prepare, monkeypatch):
    prepare()
    write_jsonl("a.jsonl", map(str, range(7)))
    rename = os.rename

    def dies_on_the_second(source, target):
        if source.endswith("/new"):
            raise KeyboardInterrupt
        rename(source, target)

    with monkeypatch.context() as patched, pytest.raises(KeyboardInterrupt):
        patched.setattr(staging.os, "rename", dies_on_the_second)
        prepare()
    assert staging.Staging("data-output/text").current().manifest.samples == 7


@pytest.mark.parametrize("ours_too", [False, True])
def test_files_that_feedbench_did_not_write_are_never_cleared(prepare, ours_too):
    if ours_too:
        prepare()
    Path("data-output/text/parquet").mkdir(parents=True, exist_ok=True)
    Path("data-output/text/parquet/thesis.txt").write_text("mine")
    with pytest.raises(feedbench.UsageError, match=r"did not write \(parquet/thesis.txt"):
        prepare(shards=2)
    assert Path("data-output/text/parquet/thesis.txt").read_text() == "mine"


def test_the_output_never_replaces_its_own_input_and_the_sample_never_replaces_real_data(prepare):
    prepare()
    with pytest.raises(feedbench.UsageError, match="lies where the output would go"):
        prepare(input="data-output/text/parquet")
    with pytest.raises(feedbench.UsageError, match="sample would replace"):
        feedbench.prepare()
    assert open_prepared("data-output/text").manifest.samples == 100
