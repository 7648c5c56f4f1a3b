"""JSON arrays, text files, nested fields, zips and conversations."""

import gzip
import json
import re
import shlex
import shutil
import zipfile
from dataclasses import replace
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from support import image_bytes, stored, write_jsonl

import feedbench
from feedbench.actors.contracts.modality import MODALITIES
from feedbench.actors.prepare.sources import json_array


@pytest.fixture
def prepare(tokenizer):
    def call(source, **more):
        return feedbench.prepare(input=source, **{"formats": "parquet", "shards": 1, "tokenizer": tokenizer} | more)

    return call


def texts(prepared):
    return [sample["text"] for sample in stored(prepared)]


TEXT = st.text(st.sampled_from('a é🙂"\\{}[],:\n'), max_size=12) | st.just('}, {"text": "')


@settings(max_examples=25, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.lists(TEXT, min_size=1, max_size=12), st.sampled_from([None, 2]), st.integers(20, 300), st.integers(1, 50))
def test_a_json_array_in_any_pieces(prepare, monkeypatch, expected, indent, piece_bytes, chunk_bytes):
    monkeypatch.setitem(MODALITIES, "text", replace(MODALITIES["text"], piece_bytes=piece_bytes))
    monkeypatch.setattr(json_array, "_CHUNK_BYTES", chunk_bytes)
    rows = [{"text": text, "quoted": [{"text": "no"}, {"text": "no", "n": 1e5}], "is": False} for text in expected]
    Path("a.json").write_text(json.dumps(rows, indent=indent, ensure_ascii=False))
    assert texts(prepare("a.json", force=True)) == expected


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ('[{"text": "a"}, {"text": "b"}', "cut short"),
        ('[{"text": "a"}, {"text": "b', "byte 17 is not valid JSON: the file ends within it"),
        ('[{"text": "a"} {"text": "b"}]', "byte 16 is not valid JSON: no comma"),
        ('[{"text": "a"}]\n[{"text": "b"}]', "more after the end"),
        ('[{"text": "a"}, 7]', "item 2: the item is neither"),
    ],
)
def test_a_broken_array_is_named(prepare, content, cause):
    Path("a.json").write_text(content)
    with pytest.raises(feedbench.UsageError, match=f"a.json.*{cause}"):
        prepare("a.json")


@pytest.mark.parametrize("ending", ["\n", "\r\n", "\r"])
def test_text_by_line_and_by_file(prepare, ending):
    lines = ["a\tb", "{c} \u2028 \x0c d", " e "]
    Path("books").mkdir()
    Path("books/1.txt").write_text(content := ending.join([*lines, "", ""]), "utf-8-sig", newline="")
    Path("books/2.txt.gz").write_bytes(gzip.compress(b"last"))
    assert texts(prepare("books/*.txt*")) == [*lines, "last"]
    assert texts(prepare("books")) == [content.replace(ending, "\n"), "last"]


def test_a_zip_is_a_folder(prepare):
    with zipfile.ZipFile("a.zip", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("x/b.jsonl", '{"text": "b"}')
        archive.writestr("x/a.jsonl", '{"text": "a"}')
        archive.writestr("__MACOSX/x/._a.jsonl", "\0")
    assert texts(prepare("a.zip")) == texts(prepare(shutil.copy("a.zip", "download"))) == ["a", "b"]
    with zipfile.ZipFile("a.zip", "w") as archive:
        archive.writestr("é.jpg", image_bytes())
        archive.writestr("é.txt", "a caption")
    assert texts(prepare("a.zip", modality="image+text")) == ["a caption"]
    Path("a.zip").write_bytes(Path("a.zip").read_bytes()[:-30])
    with pytest.raises(feedbench.UsageError, match="ends early or is damaged"):
        prepare("a.zip")


@pytest.mark.parametrize(
    "row",
    [
        {"doc": {"body": "words", "n": 1}},
        {"text": {"en": "words"}},
        {"input_ids": [1, 2, 3]},
        {"n": 1},
        {"photo": image_bytes()},
    ],
)
def test_what_an_error_advises_works(prepare, row):
    pq.write_table(pa.Table.from_pylist([row] * 3), "a.parquet")
    settings = {"seq_len": 2}
    for _ in range(3):
        try:
            assert prepare("a.parquet", **settings).manifest.samples >= 3
            return
        except feedbench.UsageError as error:
            advice = {
                flag.replace("-", "_"): shlex.split(value)[0]
                for flag, value in re.findall(r"--(\S+) (\S+?)\.?(?:\s|$)", str(error))
            }
            if not advice:
                break
            settings |= advice
    assert row == {"n": 1}


TURNS = [{"role": "user", "content": "Why <b>?"}, {"role": "assistant", "content": "So."}]
TEMPLATE = """{% for message in messages %}
  {% if message.role == 'robot' %}{{ raise_exception('no robots') }}{% endif %}
[{{ message.role }}]{% generation %}{{ message.content | tojson }}{% endgeneration %}{{ eos_token }}
{% endfor %}"""


def test_conversations(prepare, tokenizer, capsys):
    from transformers import AutoTokenizer

    share_gpt = [{"from": "human", "value": "Why <b>?"}, {"from": "gpt", "value": "So."}]
    source = write_jsonl("a.jsonl", [{"messages": TURNS}, {"conversations": share_gpt}])
    assert texts(prepare(source)) == ["user: Why <b>?\nassistant: So.\n"] * 2
    assert texts(prepare(write_jsonl("c.jsonl", [{"system": "Be.", "messages": TURNS}])))[0].startswith("system: Be.\n")
    assert "rendered plainly" in capsys.readouterr().err
    Path(shutil.copytree(tokenizer, "chatty"), "chat_template.jinja").write_text(TEMPLATE)
    expected = AutoTokenizer.from_pretrained("chatty").apply_chat_template(TURNS, tokenize=False)
    assert texts(prepared := prepare(source, tokenizer="chatty")) == [expected] * 2
    assert (prepared.manifest.chat_rendering, "chat template" in capsys.readouterr().err) == ("template", True)
    with pytest.raises(feedbench.UsageError, match=r"line 2: .*no robots"):
        prepare(
            write_jsonl("b.jsonl", [{"messages": TURNS}, {"messages": [{"role": "robot", "content": ""}]}]),
            tokenizer="chatty",
        )
