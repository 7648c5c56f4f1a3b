"""Text sources, as people really save them."""

import csv
import glob
import gzip
import io
import json
import os
import re
import tarfile
from dataclasses import replace
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import zstandard
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from support import stored, write_jsonl

import feedbench
from feedbench.actors.contracts.modality import MODALITIES
from feedbench.actors.prepare.pieces import FieldSpec, File, FileRange
from feedbench.actors.prepare.sources import delimited as csv_source
from feedbench.actors.prepare.sources import jsonl, listing, streams, survey, tars, unpacking

TEXTS = ["plain", 'with "quotes", commas; and\ttabs', "two\nlines", "ünï 漢字 🙂 \u2028 \x85", " padded ", "007", "NA"]
LINES = [json.dumps({"meta": [{"a": 1}, "b", None][n % 3], "text": t}, ensure_ascii=False) for n, t in enumerate(TEXTS)]
CLEAN = "\n".join(LINES).encode() + b"\n"


@pytest.fixture
def prepare(tokenizer):
    def call(source, **settings):
        return feedbench.prepare(input=source, **{"formats": "parquet", "shards": 1, "tokenizer": tokenizer} | settings)

    return call


def in_pieces(monkeypatch, modality, piece_bytes):
    """Text is then unpacked as tokens are, since it is the easier to check."""
    monkeypatch.setitem(MODALITIES, modality, replace(MODALITIES[modality], piece_bytes=piece_bytes))
    monkeypatch.setattr(unpacking, "_AS_FAST_AS_A_COPY", set())


def texts(prepared):
    return [sample["text"] for sample in stored(prepared)]


def delimited(delimiter=",", header=("n", "text"), **options):
    csv.writer(file := io.StringIO(), delimiter=delimiter, **options).writerows([header, *enumerate(TEXTS)])
    return file.getvalue().encode()


def parquet():
    pq.write_table(pa.table({"other": range(7), "text": TEXTS}), file := io.BytesIO(), row_group_size=3)
    return file.getvalue()


def arrow(open_writer):
    table = pa.table({"other": range(7), "text": TEXTS})
    with open_writer(file := io.BytesIO(), table.schema) as writer:
        writer.write_table(table, max_chunksize=2)
    return file.getvalue()


def tar(texts=TEXTS, folder=".", other=b""):
    with tarfile.open(fileobj=(file := io.BytesIO()), mode="w") as archive:
        for number, text in enumerate(texts):
            for name, content in (
                (f"{folder}/._{number}.txt", b"\0"),
                (f"{folder}/{number}.txt", text.encode()),
                (f"{folder}/{number}.json", b"{}"),
                (f"{folder}/{number}.bin", other),
            ):
                member = tarfile.TarInfo(name)
                member.size = len(content)
                archive.addfile(member, io.BytesIO(content))
    return file.getvalue()


SAVED_AS = {
    "clean.jsonl": CLEAN,
    "windows.jsonl": b"\xef\xbb\xbf" + CLEAN.replace(b"\n", b"\r\n"),
    "old-mac.jsonl": CLEAN.replace(b"\n", b"\r"),
    "blank-lines.jsonl": b"\n" + CLEAN.replace(b"\n", b"\n  \n").strip(),
    "lenient.jsonl": CLEAN.replace(b'"meta"', b'"score": NaN, "half": "\\ud83d", "meta"'),
    "c4.json.gz": gzip.compress(CLEAN[:50]) + gzip.compress(CLEAN[50:]),
    "pile.jsonl.zst": zstandard.compress(CLEAN[:50]) + zstandard.compress(CLEAN[50:]),
    "secretly-packed.jsonl": gzip.compress(CLEAN),
    "no ending [1]": CLEAN,
    "commas.csv": delimited(),
    "excel.csv": b"\xef\xbb\xbfsep=;\r\nMy corpus;\r\n;\r\n" + delimited(";", ("N", " Text ")) + b";\r\n",
    "captions.tsv": delimited("\t", ("n", "caption")),
    "quoted.csv.gz": gzip.compress(delimited(quoting=csv.QUOTE_ALL)),
    "table.parquet": parquet(),
    "joined.csv": b"".join(b"\xef\xbb\xbf" + part for part in (delimited(), b"n,text\n")),
    "stream.arrow": arrow(pa.ipc.new_stream),
    "file.arrow": arrow(pa.ipc.new_file),
    "shard.tar": tar(),
    "long-names.tar.gz": gzip.compress(tar(folder="long" * 40)),
    "tars-within.tar": tar(other=tar(["not a sample"] * 4)),
}


@pytest.mark.parametrize("name", SAVED_AS)
def test_every_way_of_saving_gives_the_same_samples_whole_or_in_pieces(prepare, name, monkeypatch, capsys):
    Path(name).write_bytes(SAVED_AS[name])
    assert texts(prepare(name)) == TEXTS
    capsys.readouterr()
    in_pieces(monkeypatch, "text", len(SAVED_AS[name]) // (3 if "tar.gz" in name else 9))
    assert texts(prepare(name, output_dir="in-pieces")) == TEXTS
    assert re.search(r"in \d+ pieces", capsys.readouterr().err)
    assert Path(name).read_bytes() == SAVED_AS[name]


def test_spaces_after_the_commas_are_not_text_where_the_header_has_them_too(prepare):
    Path("a.csv").write_text('n, text\n1, one\n2, "two, three"\n')
    assert texts(prepare("a.csv")) == ["one", "two, three"]


def test_a_tsv_without_quoting_keeps_its_quotes(prepare):
    Path("a.tsv").write_text('text\turl\n"Hello" she said\tu\n"never closed\tu\nlast\tu\n')
    assert texts(prepare("a.tsv")) == ['"Hello" she said', '"never closed', "last"]


@pytest.mark.parametrize(
    ("name", "content", "expected"),
    [
        ("a.jsonl", b'{"text": "a"}\n\n{"text": "b\n', r"a.jsonl, line 3: not valid JSON"),
        ("a.jsonl", b'{"content": "a", "url": 1}\n', r"line 1: no field 'text'. Its fields are 'content', 'url'"),
        ("a.jsonl", b'{"text": null}\n', r"line 1: its field 'text' is null"),
        ("a.jsonl", b'{"text": "\\ud83d"}\n', r"line 1: .* not valid Unicode"),
        ("a.jsonl", b'{"text": "caf\xe9"}\n', r"line 1: .*not UTF-8"),
        ("a.jsonl", CLEAN.decode().encode("utf-16"), r"UTF-16"),
        ("a.json", json.dumps({"data": [{"text": "a"}]}, indent=1).encode(), r"one JSON document"),
        ("a.jsonl", b"\n", r"no usable sample"),
        ("a.jsonl.gz", gzip.compress(CLEAN)[:-12], r"cannot read .*a.jsonl.gz"),
        ("a.jsonl.zst", zstandard.compress(CLEAN)[:-5], r"ends early"),
        ("a.csv", b"n,text\n1,one, two\n", r"a.csv, line 2: 3 cells"),
        ("a.csv", b"n,body\n1,one\n", r"no header names a column 'text'.*n,body"),
        ("a.parquet", parquet()[:-20], r"cannot read .*a.parquet"),
        ("a.tar", tar()[:3072], r"ends early"),
    ],
)
def test_bad_input_is_named(prepare, name, content, expected):
    Path(name).write_bytes(content)
    with pytest.raises(feedbench.UsageError, match=expected):
        prepare(name)
    assert not Path("data-output/text").exists()


def test_skipped_samples_are_listed_and_cost_no_others(prepare):
    Path("a.csv").write_text('n,text\n1,one\n2,"never closed\n3,three\n4,four, too many\n5,five\n')
    prepared = prepare("a.csv", on_bad_sample="skip")
    assert texts(prepared) == ["one", "three", "five"]
    listed = [json.loads(line) for line in Path(prepared.folder, "skipped.jsonl").read_text().splitlines()]
    assert ([entry["at"] for entry in listed], prepared.manifest.skipped) == (["line 3", "line 5"], 2)


def test_a_broken_file_is_never_skipped(prepare):
    Path("a.jsonl.gz").write_bytes(gzip.compress(CLEAN)[:-12])
    with pytest.raises(feedbench.UsageError, match="cannot read"):
        prepare("a.jsonl.gz", on_bad_sample="skip")


def test_a_split_file_keeps_its_order_line_numbers_and_limit(prepare, monkeypatch):
    in_pieces(monkeypatch, "text", 200)
    write_jsonl("a.jsonl", [*map(str, range(90)), {"wrong": 1}])
    with pytest.raises(feedbench.UsageError, match="line 91:"):
        prepare("a.jsonl")
    assert texts(prepare("a.jsonl", limit=90, shards=7)) == list(map(str, range(90)))


@settings(max_examples=25, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.text('ab,,"""\n\n\r\té', min_size=60, max_size=120), st.integers(8, 40), st.sampled_from(",\t"))
def test_a_csv_read_in_pieces_gives_the_same_samples_and_bad_lines(prepare, monkeypatch, rows, piece_bytes, between):
    Path("a.csv").write_bytes(f"n{between}text\n0{between}first\n{rows}".encode())
    found = []
    for size in (1000, piece_bytes):
        in_pieces(monkeypatch, "text", size)
        prepared = prepare("a.csv", on_bad_sample="skip", output_dir=str(size))
        found.append((texts(prepared), [file.read_text() for file in Path(prepared.folder).glob("skipped.jsonl")]))
    assert found[0] == found[1]


def test_ordinary_csv_and_tar_are_entered_where_a_sample_begins():
    """A wrong guess costs no sample, but it has the piece read again on its own."""
    Path("a.csv").write_bytes(delimited() + delimited()[8:] * 50)
    Path("a.tar").write_bytes(tar(TEXTS * 20))
    for name in ("a.csv", "a.tar"):
        found = survey.survey([name], FieldSpec("text"), "out").parts[0]
        parts = streams.byte_ranges(found.reader, File(name, found.size, ""), found.size // 6 + 1)
        assert min(len(list(part.reader(part, FieldSpec("text")))) for part in parts) > 0
        assert [part.ended for part in parts[:-1]] == [part.began for part in parts[1:]]


@pytest.mark.parametrize(("modality", "unpacked"), [("text", []), ("tokens", [0])])
def test_json_lines_are_unpacked_only_for_slow_work(modality, unpacked):
    parts = [FileRange(jsonl.read, "a.jsonl.gz", 1 << 30)]
    assert unpacking.worth_unpacking(parts, FieldSpec(modality), 1 << 20) == unpacked


@pytest.mark.parametrize("name", ["a.jsonl.gz", "a.parquet"])
def test_an_unpacked_file_is_still_named_with_its_line(prepare, monkeypatch, name):
    in_pieces(monkeypatch, "text", 1000)
    rows = [{"text": text} for text in [*map(str, range(4999)), None]]
    Path("a.jsonl.gz").write_bytes(gzip.compress(Path(write_jsonl("a.jsonl", rows)).read_bytes()))
    pq.write_table(pa.Table.from_pylist(rows), "a.parquet", row_group_size=3000)
    with pytest.raises(feedbench.UsageError, match=f"/{name}, (line|row) 5000: its field 'text' is null"):
        prepare(name)
    assert Path("data-output/.text.partial/unpacked/0").exists()


@given(st.lists(st.text(max_size=30), max_size=20), st.integers(1, 60), st.sampled_from(["\n", "\r\n"]))
def test_byte_ranges_hold_each_line_once(tmp_path_factory, documents, piece_bytes, ending):
    path = tmp_path_factory.getbasetemp() / "ranges.jsonl"
    path.write_bytes(ending.join(json.dumps({"text": text}, ensure_ascii=False) for text in documents).encode())
    parts = jsonl.split(File(str(path), path.stat().st_size, ""), piece_bytes)
    assert [row["text"] for part in parts for _, row in jsonl.read(part, FieldSpec("text"))] == documents


def test_a_line_past_the_limit_is_refused_without_reading_it_all(monkeypatch):
    monkeypatch.setattr(jsonl, "MAX_SAMPLE_BYTES", 50)
    write_jsonl("a.jsonl", ["x" * 500, "short"])
    rows = [row for _, row in jsonl.read(*jsonl.split(File("a.jsonl", 0, ""), 1000), FieldSpec("text"))]
    assert ("larger than the limit" in str(rows[0]), rows[1:]) == (True, [{"text": "short"}])


def test_folders_and_globs_take_each_file_once_and_no_litter(prepare):
    Path("data/sub").mkdir(parents=True)
    for name in ("b.jsonl", "a.jsonl", "sub/c.jsonl"):
        write_jsonl(f"data/{name}", [name])
    for name in ("._a.jsonl", ".DS_Store", "README.md", "dataset_info.json", "stats.json"):
        Path("data", name).write_text("litter")
    expected = ["a.jsonl", "b.jsonl", "sub/c.jsonl"]
    assert texts(prepare(None)) == texts(prepare(["data/{a,b}.jsonl", "data/**/*.jsonl"])) == expected


def _endless(kind):
    """Two sound samples about one that is far past a limit of 1 MiB."""
    large = "x" * (9 << 20)
    if kind == "parquet":
        pq.write_table(pa.table({"text": ["a", large, "b"]}), file := io.BytesIO(), compression="zstd")
        return file.getvalue()
    lines = "".join(json.dumps({"text": text}) + "\n" for text in ("a", large, "b"))
    return {"jsonl": lines.encode(), "csv": f"text\na\n{large}\nb\n".encode(), "tar": tar(["a", large, "b"])}[kind]


@pytest.mark.parametrize("name", ["a.jsonl.gz", "a.jsonl.zst", "a.csv.gz", "a.tar.zst", "a.parquet"])
def test_a_sample_past_the_limit_is_never_unpacked_to_the_disk(monkeypatch, name):
    for module in (unpacking, jsonl, csv_source, tars):
        monkeypatch.setattr(module, "MAX_SAMPLE_BYTES", 1 << 20)
    pack = {".gz": gzip.compress, ".zst": zstandard.compress}.get(Path(name).suffix, bytes)
    Path(name).write_bytes(pack(_endless(name.split(".")[1])))
    [part] = survey.survey([name], wanted := FieldSpec("text"), "out").parts
    unpacking.unpack(part, wanted, copy := str(Path("copy").absolute()))
    assert (Path(copy).stat().st_size, unpacking.split_copy(part, copy, 100)) == (0, [part])
    if name != "a.parquet":  # whose rows are measured once they are read
        first, large, last = (row for _, row in part.reader(part, wanted))
        assert "larger than the limit" in str(large)
        assert [row.get("text") or row["txt"].decode() for row in (first, last)] == ["a", "b"]


@pytest.mark.parametrize(
    ("name", "start", "expected"),
    [
        ("a.jsonl.zst", b"", "line 1: the line is larger than the limit"),
        ("a.csv.zst", b"", "line 1 is larger than the limit"),
        ("a.csv.zst", b"text\n", "line 2: the line is larger than the limit"),
        ("a.tar.zst", b"", "no usable sample"),
    ],
)
def test_a_terabyte_that_never_ends_its_line_is_refused_at_once(prepare, monkeypatch, name, start, expected):
    in_pieces(monkeypatch, "text", 1000)
    Path(name).write_bytes(zstandard.compress(start) + zstandard.compress(bytes(1 << 24)) * (1 << 16))
    with pytest.raises(feedbench.UsageError, match=expected):
        prepare(name)


ODD = ["what?", "a::b", "set[1]", "x{1,2}"]


@pytest.mark.parametrize("odd", ODD)
def test_odd_characters_are_ordinary_in_real_names(monkeypatch, tmp_path, odd):
    for folder in (odd, "whatx", "set1", "x1"):  # with what a glob would take it for
        for name in (f"{folder}-0.jsonl", f"{folder}-1.jsonl", "a.jsonl"):
            (path := tmp_path / folder / folder / name).parent.mkdir(parents=True, exist_ok=True)
            path.touch()
    monkeypatch.chdir(odd)
    folder = tmp_path / odd / odd
    for start in (odd, folder, f"file://{folder}"):
        assert listing.expand(f"{start}/{odd}-0.jsonl") == [f"{folder}/{odd}-0.jsonl"]
        for rest in ("*-[01].jsonl", "**/*-?.jsonl", "*-{0..1}.jsonl"):
            assert listing.expand(f"{start}/{rest}") == [f"{folder}/{odd}-{n}.jsonl" for n in range(2)]
    assert listing.expand("../*/*/set[1]-*.jsonl") == sorted(
        map(str, tmp_path.glob("*/*/set[[]1]-*" if odd == "set[1]" else "*/*/set1-*"))
    )


@pytest.mark.parametrize("name", ["clean.jsonl", "commas.csv", "table.parquet", "file.arrow", "long-names.tar.gz"])
def test_every_kind_is_read_below_odd_names(prepare, monkeypatch, name):
    (folder := Path(odd := "".join(ODD), odd)).mkdir(parents=True)
    (folder / f"{odd}{name}").write_bytes(SAVED_AS[name])
    monkeypatch.chdir(odd)
    in_pieces(monkeypatch, "text", len(SAVED_AS[name]) // 3)
    prepared = prepare(odd)
    assert (
        pq.ParquetFile(io.BytesIO(Path(prepared.shards("parquet")[0]).read_bytes())).read()["text"].to_pylist() == TEXTS
    )


@pytest.mark.parametrize(
    "pattern", ["*", "*/", "**", "**/*.x", "*/b.x", "a/**/c*", "[ab]/*", "*/.*/*", "l/*", "?/../a/*"]
)
def test_globs_match_what_pythons_do(pattern):
    for name in ("a/b.x", "a/s/c.x", "a/s/t/c.y", "a/.h/d.x", "b/b.x", "top.x"):
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).touch()
    Path("l").symlink_to("a")
    expected = {os.path.abspath(name) for name in glob.glob(f"./{pattern}", recursive=True)}
    assert listing.expand(pattern) == sorted(expected)


def test_a_folder_of_copies_in_several_formats_is_refused(prepare, data_dir):
    with pytest.raises(feedbench.UsageError, match="several kinds of data"):
        prepare(data_dir / "text")


@pytest.mark.parametrize("modality", ["text", "tokens", "images", "image+text"])
@pytest.mark.parametrize("format", ["parquet", "webdataset", "mds", "arrow", "litdata"])
def test_existing_shards_give_their_samples(prepare, data_dir, modality, format, monkeypatch):
    if format == "mds":
        in_pieces(monkeypatch, modality, 500)
    again = prepare(data_dir / modality / format, modality=modality, seq_len=16, shuffle=False)
    assert stored(again) == pq.read_table(data_dir / modality / "parquet").to_pylist()


def test_shards_from_the_libraries_own_writers(prepare):
    import datasets
    from streaming import MDSWriter

    with MDSWriter(
        out="mds", columns={"text": "str", "n": "int", "meta": "pkl"}, compression="zstd", size_limit=200
    ) as writer:
        for number, text in enumerate(TEXTS):
            writer.write({"text": text, "n": number, "meta": {}})
    dataset = datasets.Dataset.from_dict({"text": TEXTS})
    dataset.save_to_disk("saved", num_shards=2)
    datasets.load_from_disk("saved").map(lambda row: {"text": "a cache file, not a shard"})
    assert texts(prepare("mds")) == texts(prepare("saved")) == TEXTS


def test_tokens_are_packed_with_an_end_of_text_between_documents(prepare, tokenizer, monkeypatch):
    from tokenizers import Tokenizer

    from feedbench.actors.prepare.sample import documents

    in_pieces(monkeypatch, "tokens", 3000)
    written = [*documents(40, 60), "", " ".join(documents(1200))]  # the last is tokenised in stretches
    assert len(written[-1]) > 1 << 20
    prepared = prepare(write_jsonl("a.jsonl", written), modality="tokens", seq_len=50, shards=7)
    encode = Tokenizer.from_file(f"{tokenizer}/tokenizer.json").encode
    expected = [token for text in written for token in [*encode(text).ids, prepared.manifest.tokenizer.end_of_text]]
    assert [token for sample in stored(prepared) for token in sample["tokens"]] == expected[: len(expected) // 50 * 50]
