"""What prepare writes, and what it must never lose."""

import errno
import hashlib
import io
import itertools
import json
import os
import shutil
import struct
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.dataset
import pyarrow.parquet as pq
import pytest
import xxhash
from hypothesis import given
from hypothesis import strategies as st
from support import can_mount, marked_processes, stored, tasks_in_this_process, until, write_jsonl

import feedbench
from feedbench.actors.contracts import storage
from feedbench.actors.contracts.manifest import open_prepared
from feedbench.actors.prepare.formats import lit
from feedbench.orchestrator.prepare import integrity, staging
from feedbench.orchestrator.prepare.data_lock import reading
from feedbench.orchestrator.prepare.integrity import corrupt_files
from feedbench.orchestrator.prepare.passes import Passes
from feedbench.orchestrator.prepare.sharding import cut_shards, shard_sizes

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
    return pyarrow.dataset.dataset(folder, format="arrow").to_table().to_pylist()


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
        shards = list(
            cut_shards(sizes, [(str(s), counts) for s, counts in enumerate(batches)], per_sample, iter([(0, samples)]))
        )
        taken = [
            (cut.spool, cut.batch, u) for shard in shards for cut in shard.cuts for u in range(cut.start, cut.stop)
        ]
        assert taken == units[: samples * per_sample]
        assert max(sizes) - min(sizes) <= 1
        assert [shard.first_id for shard in shards] == np.cumsum([0, *sizes[:-1]]).tolist()


def untimed(data):
    return data.manifest.model_dump(exclude={"prepare_seconds"})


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
    assert all(snapshot()[name] == facts for name, facts in before.items())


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


def test_the_shards_do_not_depend_on_the_number_of_tasks(prepare):
    formats = ["parquet", "webdataset", "mds", "litdata", "arrow"]
    prepare(formats=formats)
    with tasks_in_this_process():
        prepare(formats=formats, output_dir="serial")
    folders = "data-output/text", "serial/text"
    first, second = ({k: v[0] for k, v in snapshot(each).items() if k != "manifest.json"} for each in folders)
    assert first == second
    assert untimed(open_prepared(folders[0])) == untimed(open_prepared(folders[1]))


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
    assert (prepared.manifest.samples, corrupt_files(prepared, prepared.manifest.formats, False)) == (3000, [])
    assert os.stat(prepared.shards("mds")[3]).st_mtime_ns == finished


def test_a_prepare_killed_at_any_step_of_publishing_leaves_a_whole_data_set_to_the_next(prepare, monkeypatch):
    prepare(shards=2)
    write_jsonl("a.jsonl", map(str, range(7)))
    with monkeypatch.context() as patched, pytest.raises(KeyboardInterrupt):
        patched.setattr(staging.Staging, "_apply", lambda *_: dies_at(0, itertools.count(), None)())
        prepare(shards=1, formats=["parquet", "arrow"])
    os.rename("data-output", "killed")
    for step in itertools.count():
        shutil.rmtree("data-output", ignore_errors=True)
        shutil.copytree("killed", "data-output")
        steps = itertools.count()
        with monkeypatch.context() as patched:
            for name in ("rename", "replace", "remove", "unlink", "rmdir", "mkdir"):
                patched.setattr(os, name, dies_at(step, steps, getattr(os, name)))
            try:
                staging.Staging("data-output/text").current()
                break
            except KeyboardInterrupt:
                pass
        assert not (between := open_prepared("data-output/text")) or not corrupt(between)
        data = staging.Staging("data-output/text").current()
        assert (data.manifest.samples, corrupt(data)) == (7, [])
        assert snapshot().keys() == {*data.manifest.files, "manifest.json"}
    assert step > 20


def dies_at(step, steps, call):
    def dying(*arguments, **options):
        if next(steps) >= step:
            raise KeyboardInterrupt
        return call(*arguments, **options)

    return dying


def corrupt(data, only_touched=False):
    return integrity.corrupt_files(data, data.manifest.entries, only_touched)


def damage(path):
    with open(path, "r+b") as file:
        file.seek(20)
        file.write(b"\xff" * 8)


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


@pytest.mark.parametrize("reason", ["added", "repaired", "forced"])
def test_a_format_is_not_written_among_the_users_files(prepare, reason):
    data = prepare(formats="mds") if reason == "added" else prepare()
    if reason == "repaired":
        os.remove(data.shards("parquet")[0])
    storage.write(mine := f"{data.folder}/parquet/shard-000009.parquet", "mine")
    before = snapshot()
    with pytest.raises(feedbench.UsageError, match=r"did not write \(parquet/shard-000009"):
        prepare(force=reason == "forced")
    assert snapshot() == before
    os.rename(mine, f"{data.folder}/notes.txt" if reason != "forced" else "notes.txt")
    assert len(stored(prepare(force=reason == "forced"))) == 100


def test_a_file_that_the_user_adds_meanwhile_is_kept(prepare, monkeypatch):
    prepare(formats="mds")
    mine = Path("data-output/text/parquet/shard-000000.parquet")
    meanwhile(monkeypatch, lambda: storage.write(str(mine), "mine"))
    with pytest.raises(feedbench.UsageError, match="did not write"):
        prepare()
    assert mine.read_text() == "mine"


def meanwhile(monkeypatch, action):
    read = Passes.read
    monkeypatch.setattr(Passes, "read", lambda self: (action(), read(self)))


def test_the_users_empty_folders_stay_and_links_are_foreign(prepare):
    shard = prepare().shards("mds")[0]
    os.makedirs("data-output/text/mine/empty")
    os.symlink("nowhere", "data-output/text/link")
    os.rename(shard, "moved")
    os.symlink(os.path.abspath("moved"), shard)
    with pytest.raises(feedbench.UsageError, match=r"did not write \(link.* mds/shard.00000.mds"):
        prepare(shards=2)
    os.remove("data-output/text/link")
    os.remove(shard)
    assert prepare(shards=2).manifest.shard_samples == [50, 50]
    assert os.path.isdir("data-output/text/mine/empty")


@pytest.mark.parametrize("mine", [".text.partial/new/a", ".text.partial/key", ".text.partial", ".text.lock"])
def test_the_users_own_files_with_the_names_of_prepares_work_are_kept(prepare, mine):
    storage.write(f"data-output/{mine}", "mine")
    with pytest.raises(feedbench.UsageError, match="did not write"):
        prepare()
    assert Path("data-output", mine).read_text() == "mine"


@pytest.mark.parametrize("format_is_linked", [False, True])
def test_links_to_the_data_sets_own_shards_are_no_input_for_it(prepare, format_is_linked):
    if format_is_linked:
        link_format("parquet", Path("elsewhere").absolute())
    os.mkdir("links")
    for shard in prepare().shards("parquet"):
        os.symlink(os.path.realpath(shard), f"links/{os.path.basename(shard)}")
    with pytest.raises(feedbench.UsageError, match="lies where the output would go"):
        prepare(input="links", shards=2)
    assert prepare(input="links", output_dir="other").manifest.samples == 100


def test_the_data_sets_own_tokenizer_serves_unless_the_user_has_changed_it(prepare):
    own = Path(prepare().tokenizer_file)
    content = own.read_bytes()
    prepare(tokenizer=own.parent, shards=2)
    assert own.read_bytes() == content
    own.write_text(edited := json.dumps(json.loads(content), indent=1))
    with pytest.raises(feedbench.UsageError, match="Copy it to another folder"):
        prepare(tokenizer=own.parent)
    assert own.read_text() == edited
    assert prepare(tokenizer=shutil.copytree(own.parent, "copy")).manifest.samples == 100


def link_format(name, target):
    os.makedirs("data-output/text", exist_ok=True)
    os.makedirs(target, exist_ok=True)
    os.symlink(target, f"data-output/text/{name}")


def test_a_format_may_be_a_link_to_another_disk(prepare):
    with tempfile.TemporaryDirectory(dir="/dev/shm") as disk:
        link_format("mds", disk)
        damage(prepare().shards("mds")[0])
        assert corrupt(prepare()) == []
        assert corrupt(prepare(shards=2)) == []
        assert sorted(os.listdir(disk)) == ["index.json", "shard.00000.mds", "shard.00001.mds"]
        Path(disk, "mine").write_text("mine")
        with pytest.raises(feedbench.UsageError, match=r"did not write \(mds/mine"):
            prepare()
        os.remove(f"{disk}/mine")
        prepare(formats="parquet")
        assert (os.readlink("data-output/text/mds"), os.listdir(disk)) == (disk, [])
    with pytest.raises(feedbench.UsageError, match="there is no such folder"):
        prepare()


def test_a_link_to_the_format_of_another_data_set_is_not_written_through(prepare):
    theirs = prepare(output_dir="theirs", limit=50)
    shutil.rmtree(prepare().path("mds"))
    link_format("mds", theirs.path("mds"))
    with pytest.raises(feedbench.UsageError, match="which another format or data set uses"):
        prepare()
    assert corrupt(theirs) == []


def permissions(path):
    status = os.stat(path)
    return status.st_mode, status.st_gid, {name: os.getxattr(path, name) for name in os.listxattr(path)}


def test_a_replaced_data_set_keeps_its_permissions(prepare):
    folder, group = Path(prepare(shards=2).folder), 4321 if os.geteuid() == 0 else os.getgroups()[-1]
    # What `setfacl -m u:1234:r` stores: a version, then the owner, that user, the group, the mask and the others.
    rules = [(1, 7, -1), (2, 4, 1234), (4, 5, -1), (16, 5, -1), (32, 0, -1)]
    acl = struct.pack("<I", 2) + b"".join(struct.pack("<HHi", *rule) for rule in rules)
    for path in (folder, *folder.rglob("*")):
        os.chown(path, -1, group)
        os.setxattr(path, "system.posix_acl_access", acl)
        path.chmod(0o2750 if path.is_dir() else 0o640)
    before = {True: permissions(folder), False: permissions(folder / "manifest.json")}
    prepare(shards=3)
    assert all(permissions(path) == before[path.is_dir()] for path in (folder, *folder.rglob("*")))
    prepare(shards=3, formats="arrow")
    assert permissions(folder / "arrow") == before[True]
    assert {path.stat().st_gid for path in folder.rglob("*")} == {group}


@pytest.mark.skipif(not can_mount(), reason="cannot mount a small disk")
def test_a_full_disk_is_named_and_gets_its_room_back(tokenizer):
    write_jsonl("a.jsonl", ["word " * 200] * 1000)
    Path("fills.py").write_text(
        "import os, shutil, subprocess, feedbench\n"
        "from feedbench.orchestrator.cluster import connection\n"
        "from feedbench.orchestrator.prepare.room import Room\n"
        "Room.expect = lambda *_, **__: None  # as if another program filled the disk meanwhile\n"
        "os.makedirs('linked/text'), os.mkdir('small'), os.symlink('../../small', 'linked/text/mds')\n"
        "with connection.connect():\n"
        "    for size, output, formats in [('500k', 'small', 'mds'), ('500k', 'linked', 'mds'),\n"
        "                                  *[('1500k', 'small', name) for name in ('parquet', 'webdataset')]]:\n"
        "        subprocess.run(f'mount -t tmpfs -o size={size} none small'.split(), check=True)\n"
        "        try:\n"
        "            feedbench.prepare(input='a.jsonl', output_dir=output, formats=formats, shards=1,\n"
        f"                              tokenizer='{tokenizer}')\n"
        "        except OSError as error:\n"
        "            print(shutil.disk_usage('small').used, error)\n"
    )
    result = subprocess.run(["unshare", "--mount", "python", "fills.py"], capture_output=True, text=True)
    places = ["small/.text.partial/spool", "small", "small/.text.partial/new", "small/.text.partial/new"]
    assert [line.partition(". Make room")[0] for line in result.stdout.splitlines()] == [
        f"0 cannot write to {os.path.abspath(place)}: No space left on device. The unfinished work is removed"
        for place in places
    ], result.stderr


@pytest.mark.parametrize("number", [errno.EFBIG, errno.EROFS, errno.EACCES])
def test_a_failure_to_write_an_unpacked_copy_is_not_blamed_on_the_input(monkeypatch, number):
    from feedbench.actors.prepare import tasks

    def fails(part, wanted, location):
        with storage.writable(os.path.dirname(location)):
            raise OSError(number, os.strerror(number), *[location] if number == errno.EACCES else [])

    monkeypatch.setattr(tasks, "unpack", fails)
    with pytest.raises(OSError, match=f"cannot write to .*work/unpacked.*: {os.strerror(number)}"):
        tasks.unpack_part(os.path.abspath("work"), 0, None, None, 1)


@pytest.mark.parametrize("name", ["a?b", "a::b", "a[1]", "a*{1,2}#%41"])
def test_odd_characters_in_the_output_path_are_ordinary(prepare, name):
    formats = ["parquet", "webdataset", "mds", "litdata", "arrow"]
    feedbench.prepare(output_dir=name, limit=10, formats="arrow")
    prepare(output_dir=name, formats=formats)
    assert corrupt(prepare(output_dir=name, formats=formats, shards=2)) == []
    assert (sorted(os.listdir()), len(os.listdir(f"{name}/text/parquet"))) == (sorted([name, "a.jsonl"]), 2)


def test_every_file_has_its_checksum_and_damage_to_any_is_repaired(prepare, capfd):
    write_jsonl("a.jsonl", [*"abcd", {"broken": 1}])
    settings = {"formats": ["parquet", "webdataset", "mds", "litdata", "arrow"], "shards": 1, "on_bad_sample": "skip"}
    data = prepare(**settings)
    files = {name: Path(data.folder, name) for name in snapshot() if name != "manifest.json"}
    assert data.manifest.checksums == {name: xxhash.xxh3_64_hexdigest(p.read_bytes()) for name, p in files.items()}
    for name, path in files.items():
        before = snapshot()
        damage(path)
        assert corrupt(data) == corrupt(data, only_touched=True) == [name]
        assert prepare(**settings).manifest == data.manifest
        assert f"Gone or changed: {name}" in capfd.readouterr().err
        after = snapshot()
        assert {n: facts[0] for n, facts in after.items()} == {n: facts[0] for n, facts in before.items()}
        assert {n.partition("/")[0] for n in files if after[n] != before[n]} == {name.partition("/")[0]}


def test_only_the_files_that_were_touched_are_read_at_the_start_of_a_run(prepare, monkeypatch):
    data, read = prepare(), []
    is_intact = integrity.is_intact
    monkeypatch.setattr(integrity, "is_intact", lambda path, file: read.append(path) or is_intact(path, file))
    assert (corrupt(data, only_touched=True), read) == ([], [])
    shard = data.shards("mds")[2]
    time.sleep(0.02)
    os.utime(shard, (0, 0))
    assert (integrity.corrupt_files(data, ["parquet"], only_touched=True), read) == ([], [])
    assert (corrupt(data, only_touched=True), read) == ([], [shard])
    prepare()
    read.clear()
    assert (corrupt(data, only_touched=True), read) == ([], [])


def test_a_slow_check_says_how_far_it_is(prepare, monkeypatch, capfd):
    data = prepare()
    monkeypatch.setattr(integrity, "_FIRST_LINE_SECONDS", 0.01)
    monkeypatch.setattr(integrity, "is_intact", lambda path, file: time.sleep(0.2) or True)
    assert (corrupt(data), f"Verifying {data.folder}: 0" in capfd.readouterr().err) == ([], True)


def test_a_data_set_without_checksums_is_kept_and_gets_them_by_force(prepare, capfd):
    data = prepare()
    Path(data.folder, "manifest.json").write_text(data.manifest.model_dump_json(exclude={"checksums"}))
    assert prepare().manifest.checksums == {}
    assert "only sizes are compared" in capfd.readouterr().err
    assert untimed(prepare(force=True, formats="mds")) == untimed(data)


def test_force_reads_the_input_again_and_takes_up_no_unfinished_work(prepare, monkeypatch):
    prepare()
    with ExitStack() as run, monkeypatch.context() as patched, pytest.raises(feedbench.UsageError):
        meanwhile(patched, lambda: run.enter_context(reading("data-output/text")))
        prepare(force=True)
    status = os.stat("a.jsonl")
    write_jsonl("a.jsonl", ["x", *map(str, range(1, 100))])
    os.utime("a.jsonl", ns=(status.st_atime_ns, status.st_mtime_ns))
    assert [stored(prepare(force=force))[0]["text"] for force in (False, True)] == ["0", "x"]


def test_data_that_a_run_reads_may_only_gain_a_format(prepare):
    data = prepare()
    with reading(data.folder):
        prepare()
        touched = storage.statuses(data.folder, data.manifest.files)
        assert "arrow" in prepare(formats="arrow").manifest.formats
        assert storage.statuses(data.folder, data.manifest.files) == touched
        damage(data.shards("mds")[0])
        for settings in ({}, {"shards": 2}, {"force": True}):
            with pytest.raises(feedbench.UsageError, match="a run is reading"):
                prepare(**settings)
        assert not os.path.exists("data-output/.text.partial")
    assert corrupt(prepare()) == []


def test_a_run_that_began_meanwhile_stops_the_publishing_and_the_work_is_kept(prepare, monkeypatch):
    prepare()
    before = snapshot()
    with ExitStack() as run, monkeypatch.context() as patched:
        meanwhile(patched, lambda: run.enter_context(reading("data-output/text")))
        with pytest.raises(feedbench.UsageError, match="The finished work is kept"):
            prepare(shards=2)
    assert snapshot() == before
    finished = snapshot("data-output/.text.partial/new")
    damage("data-output/.text.partial/new/mds/shard.00001.mds")
    assert corrupt(prepare(shards=2)) == []
    assert snapshot()["mds/shard.00000.mds"] == finished["mds/shard.00000.mds"]


def test_tasks_that_fail_together_do_not_abort_the_driver():
    program = """
import tempfile
from feedbench.orchestrator.prepare.task_runner import task_runner
with task_runner(tempfile.mkdtemp(dir="."), [], None) as runner:
    for _ in range(100):
        try:
            list(runner.in_order(lambda: 1 / 0, [()] * 6))
        except ZeroDivisionError:
            print("raised")
"""
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, timeout=200)
    assert (result.returncode, result.stdout.count("raised")) == (0, 100), result.stderr[-2000:]
