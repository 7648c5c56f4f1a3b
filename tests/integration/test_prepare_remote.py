"""Data sets on a Hugging Face Hub on loopback."""

import cProfile
import io
import json
import multiprocessing
import os
import pstats
import threading
import zipfile
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from unittest import mock
from urllib.parse import unquote, urlsplit

import cloudpickle
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from support import colour_of, image_bytes, stored

import feedbench
from feedbench.actors.prepare.pieces import FieldSpec
from feedbench.actors.prepare.sources import hub
from feedbench.orchestrator.cluster import connection


def parquet(texts):
    pq.write_table(pa.table({"text": texts}), file := io.BytesIO())
    return file.getvalue()


def zipped(files):
    with zipfile.ZipFile(file := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in files.items():
            archive.writestr(name, content)
    return file.getvalue()


SHA = "1" * 40
SHARDS = {f"data/train-0000{n}-of-00006.parquet": parquet([f"{n}-{row}" for row in range(5)]) for n in range(6)}
NAMES = ["cat/a [1].png", "cat/b?#%.png", "dog/c.png"]
IMAGES = {name: image_bytes("PNG", colour=colour_of(n)) for n, name in enumerate(NAMES)}
CAPTIONS = {"metadata.jsonl": "\n".join(json.dumps({"file_name": name, "text": name}) for name in NAMES).encode()}
CARD = b"---\nconfigs:\n- config_name: 20231101.en\n  data_files: en.parquet\n---\n"
REPOS = {
    "corpus": SHARDS,
    "wikipedia": {"README.md": CARD, "en.parquet": parquet(["english"])},
    "zipped-text": {"train.zip": zipped({"a.jsonl": '{"text": "a"}', "b.jsonl": '{"text": "b"}'})},
    "folders": IMAGES,
    "zipped-folders": {"images.zip": zipped(IMAGES)},
    "captions": IMAGES | CAPTIONS,
    "zipped-captions": {"images.zip": zipped(IMAGES | CAPTIONS)},
    "gap": {name: IMAGES[name] for name in NAMES[:2]} | CAPTIONS,
    **{
        f"{kind}{n}": {f"data/train-{i:05d}.{kind}": content for i in range(n)}
        for kind, content in (("parquet", parquet(["x"])), ("jsonl", b'{"text": "x"}'))
        for n in (10, 100, 800)
    },
}


class Handler(BaseHTTPRequestHandler):
    """As much of the Hub's API as streaming a data set takes."""

    def answer(self):
        path = unquote(urlsplit(self.path).path)
        repo, _, rest = path.partition("/owner/")[2].partition("/")
        verb, _, name = (*rest.split("/", 2), "", "")[:3]
        if (files := REPOS.get(repo)) is None:
            return None
        if verb == "resolve":
            self.server.fetched.add(name)
            return files.get(name)
        entries = [
            {"type": "directory", "path": d, "oid": SHA} for d in sorted(set(map(os.path.dirname, files)) - {""})
        ]
        entries += [{"type": "file", "path": file, "size": len(data), "oid": SHA} for file, data in files.items()]
        if verb == "tree":
            everything = "recursive=true" in self.path.lower() and not name
            return json.dumps([e for e in entries if everything or os.path.dirname(e["path"]) == name]).encode()
        if verb == "paths-info":
            asked = unquote(self.rfile.read(int(self.headers["Content-Length"])).decode())
            return json.dumps([entry for entry in entries if entry["path"] in asked]).encode()
        return json.dumps({"id": f"owner/{repo}", "sha": SHA, "siblings": [{"rfilename": n} for n in files]}).encode()

    def do_GET(self):
        content = self.answer()
        ranged = content and "/resolve/" in self.path and self.headers.get("Range")
        if ranged:
            first, last = ranged.removeprefix("bytes=").split("-")
            content = content[int(first) : int(last) + 1]
        refusals = self.server.refusals if self.path.endswith("/c.png") else []
        content = b"{}" if refusals else content
        self.send_response(refusals.pop() if refusals else 404 if content is None else 206 if ranged else 200)
        self.send_header("Content-Length", str(len(content or b"")))
        self.send_header("ETag", SHA)
        self.send_header("X-Repo-Commit", SHA)
        if content is None:
            self.send_header("X-Error-Code", "EntryNotFound")
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(content or b"")

    do_HEAD = do_POST = do_GET

    def log_message(self, *_):
        pass


_ray = ExitStack()


def _connect():
    _ray.enter_context(connection.connect())


def _disconnect():
    _ray.close()


@pytest.fixture(scope="module")
def server():
    """The libraries read the Hub's address when they are imported, so whatever asks it runs in a fresh process."""
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as served, pytest.MonkeyPatch.context() as patched:
        served.fetched, served.refusals, url = set(), [], f"http://127.0.0.1:{served.server_port}"
        threading.Thread(target=served.serve_forever, daemon=True).start()
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            served.call = lambda *call, **settings: process.submit(*call, **settings).result()
            for name, value in {"HF_ENDPOINT": url, "HF_HUB_OFFLINE": "0", "HF_HUB_DISABLE_XET": "1"}.items():
                patched.setenv(name, value)
            served.call(_connect)
            patched.undo()
            yield served
            served.call(_disconnect)
        served.shutdown()


def _prepare(**settings):
    with mock.patch.object(hub, "_IMAGES_IN_A_PART", 2):
        return feedbench.prepare(formats="parquet", shards=1, **settings)


@pytest.fixture
def prepare(server, tokenizer, tmp_path):
    def call(name, **settings):
        return server.call(_prepare, input=f"owner/{name}", tokenizer=tokenizer, output_dir=tmp_path, **settings)

    return call


def test_a_data_set_is_streamed_only_as_far_as_the_limit(prepare, server):
    server.fetched.clear()
    texts = [f"{shard}-{row}" for shard in range(6) for row in range(5)]
    assert [row["text"] for row in stored(prepare("corpus", limit=7))] == texts[:7]
    assert not server.fetched & set(list(SHARDS)[3:])
    assert [row["text"] for row in stored(prepare("corpus"))] == texts


def test_a_config_may_end_as_a_file_does(prepare):
    assert stored(prepare("wikipedia:20231101.en"))[0]["text"] == "english"
    assert not hub.is_name("wikipedia/20231101.en")


def test_zipped_text(prepare):
    assert [row["text"] for row in stored(prepare("zipped-text"))] == ["a", "b"]


@pytest.mark.parametrize("packing", ["", "zipped-"])
def test_image_files_with_class_folders_or_captions(prepare, packing):
    rows = stored(prepare(f"{packing}folders", modality="images", shuffle=False))
    assert [(row["image"], row["label"]) for row in rows] == list(zip(IMAGES.values(), (0, 0, 1), strict=True))
    rows = stored(prepare(f"{packing}captions", modality="image+text"))
    assert {row["text"]: row["image"] for row in rows} == IMAGES


def test_only_an_image_that_is_absent_is_skipped(prepare, server):
    settings = {"modality": "image+text", "on_bad_sample": "skip"}
    server.refusals[:] = [403]
    with pytest.raises(feedbench.UsageError, match=r"c\.png: HTTP 403"):
        prepare("captions", **settings)
    server.refusals[:] = [503]
    assert prepare("captions", **settings).manifest.samples == 3
    prepared = prepare("gap", **settings)
    skipped = json.loads(Path(prepared.folder, "skipped.jsonl").read_text())
    assert (skipped["at"], skipped["cause"]) == ("row 3", "cannot read dog/c.png: no such file")


def _cost_of_a_shard(name):
    with cProfile.Profile() as profile:
        _, parts = hub.find(f"owner/{name}", FieldSpec("text"), 1)
    return pstats.Stats(profile).total_calls / len(parts), len(cloudpickle.dumps(parts[-1]))


@pytest.mark.parametrize("kind", ["parquet", "jsonl"])
def test_the_work_for_each_shard_does_not_grow_with_their_number(server, kind):
    server.call(_cost_of_a_shard, f"{kind}10")  # pays for the imports
    (few_calls, few_bytes), (calls, sent_bytes) = (server.call(_cost_of_a_shard, f"{kind}{n}") for n in (100, 800))
    assert calls < 1.2 * few_calls
    assert sent_bytes < 1.2 * few_bytes
