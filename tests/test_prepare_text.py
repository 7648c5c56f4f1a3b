"""Text sources, as people really save them."""

import csv
import gzip
import io
import json
import tarfile
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import zstandard
from hypothesis import given
from hypothesis import strategies as st
from support import stored, write_jsonl

import feedbench
from actors.prepare.pieces import File, Wanted
from actors.prepare.sources import jsonl, survey

pytestmark = pytest.mark.usefixtures("ray_here")

TEXTS = ["plain", 'with "quotes", commas; and\ttabs', "two\nlines", "ünï 漢字 🙂 \u2028 \x85", " padded ", "007", "NA"]
LINES = [json.dumps({"meta": [{"a": 1}, "b", None][n % 3], "text": t}, ensure_ascii=False) for n, t in enumerate(TEXTS)]
CLEAN = "\n".join(LINES).encode() + b"\n"


@pytest.fixture
def prepare(tokenizer):
    def call(source, **settings):
        return feedbench.prepare(input=source, **{"formats": "parquet", "shards": 1, "tokenizer": tokenizer} | settings)

    return call


def texts(prepared):
    return [sample["text"] for sample in stored(prepared)]


def delimited(delimiter=",", header=("n", "text"), **options):
    csv.writer(file := io.StringIO(), delimiter=delimiter, **options).writerows([header, *enumerate(TEXTS)])
    return file.getvalue().encode()


def parquet():
    pq.write_table(pa.table({"other": range(7), "text": TEXTS}), file := io.BytesIO(), row_group_size=3)
    return file.getvalue()


def tar():
    with tarfile.open(fileobj=(file := io.BytesIO()), mode="w") as archive:
        for number, text in enumerate(TEXTS):
            for name, content in (
                (f"./._{number}.txt", b"\0"),
                (f"./{number}.txt", text.encode()),
                (f"./{number}.json", b"{}"),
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
    "shard.tar": tar(),
}


@pytest.mark.parametrize("name", SAVED_AS)
def test_every_way_of_saving_gives_the_same_samples(prepare, name):
    Path(name).write_bytes(SAVED_AS[name])
    assert texts(prepare(name)) == TEXTS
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
        ("a.json", json.dumps([{"text": "a"}], indent=1).encode(), r"one JSON document"),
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
    monkeypatch.setitem(survey._PIECE_BYTES, "text", 200)
    write_jsonl("a.jsonl", [*map(str, range(90)), {"wrong": 1}])
    with pytest.raises(feedbench.UsageError, match="line 91:"):
        prepare("a.jsonl")
    assert texts(prepare("a.jsonl", limit=90, shards=7)) == list(map(str, range(90)))


@given(st.lists(st.text(max_size=30), max_size=20), st.integers(1, 60), st.sampled_from(["\n", "\r\n"]))
def test_byte_ranges_hold_each_line_once(tmp_path_factory, documents, piece_bytes, ending):
    path = tmp_path_factory.getbasetemp() / "ranges.jsonl"
    path.write_bytes(ending.join(json.dumps({"text": text}, ensure_ascii=False) for text in documents).encode())
    parts = jsonl.split(File(str(path), path.stat().st_size, ""), piece_bytes)
    assert [row["text"] for part in parts for _, row in jsonl.read(part, Wanted("text"))] == documents


def test_a_line_past_the_limit_is_refused_without_reading_it_all(monkeypatch):
    monkeypatch.setattr(jsonl, "MAX_SAMPLE_BYTES", 50)
    write_jsonl("a.jsonl", ["x" * 500, "short"])
    rows = [row for _, row in jsonl.read(*jsonl.split(File("a.jsonl", 0, ""), 1000), Wanted("text"))]
    assert ("larger than the limit" in str(rows[0]), rows[1:]) == (True, [{"text": "short"}])


def test_folders_and_globs_take_each_file_once_and_no_litter(prepare):
    Path("data/sub").mkdir(parents=True)
    for name in ("b.jsonl", "a.jsonl", "sub/c.jsonl"):
        write_jsonl(f"data/{name}", [name])
    for name in ("._a.jsonl", ".DS_Store", "README.md", "dataset_info.json", "stats.json"):
        Path("data", name).write_text("litter")
    expected = ["a.jsonl", "b.jsonl", "sub/c.jsonl"]
    assert texts(prepare(None)) == texts(prepare(["data/{a,b}.jsonl", "data/**/*.jsonl"])) == expected


def test_a_folder_of_copies_in_several_formats_is_refused(prepare, data_dir):
    with pytest.raises(feedbench.UsageError, match="several kinds of data"):
        prepare(data_dir / "text")


@pytest.mark.parametrize("modality", ["text", "tokens", "images", "image+text"])
@pytest.mark.parametrize("format", ["parquet", "webdataset", "mds", "arrow"])
def test_existing_shards_give_their_samples(prepare, data_dir, modality, format):
    again = prepare(data_dir / modality / format, modality=modality, seq_len=16)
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

    from actors.prepare.sample import documents

    monkeypatch.setitem(survey._PIECE_BYTES, "tokens", 3000)
    written = [*documents(40, 60), "", " ".join(documents(1200))]  # the last is tokenised in stretches
    assert len(written[-1]) > 1 << 20
    prepared = prepare(write_jsonl("a.jsonl", written), modality="tokens", seq_len=50, shards=7)
    encode = Tokenizer.from_file(f"{tokenizer}/tokenizer.json").encode
    expected = [token for text in written for token in [*encode(text).ids, prepared.manifest.tokenizer.end_of_text]]
    assert [token for sample in stored(prepared) for token in sample["tokens"]] == expected[: len(expected) // 50 * 50]
