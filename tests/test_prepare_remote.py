"""Sources on a web server and on a Hugging Face Hub, both on loopback."""

import gzip
import io
import json
import os
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from support import cli, stored

import feedbench
from actors.contracts.manifest import open_prepared


def parquet(texts):
    pq.write_table(pa.table({"text": texts}), file := io.BytesIO())
    return file.getvalue()


SHARDS = {f"data/train-0000{n}-of-00006.parquet": parquet([f"{n}-{row}" for row in range(5)]) for n in range(6)}
SHA = "1" * 40


class Handler(BaseHTTPRequestHandler):
    """Plain files, with no ranges, and as much of the Hub's API as streaming one data set takes."""

    def answer(self):
        path = unquote(urlsplit(self.path).path)
        entries = [{"type": "file", "path": name, "size": len(data), "oid": SHA} for name, data in SHARDS.items()]
        if path == "/part-1.jsonl.gz" or path == "/part-2.jsonl.gz":
            return gzip.compress(json.dumps({"text": path}).encode())
        if path == "/table.parquet":
            return parquet(["from parquet"])
        if "/resolve/" in path:
            self.server.fetched.add(name := path.partition(f"{SHA}/")[2])
            return SHARDS.get(name)
        if "/tree/" in path:
            top = [{"type": "directory", "path": "data", "oid": SHA}] + entries * ("recursive=True" in self.path)
            return json.dumps(entries if path.endswith("/data") else top if path.endswith(SHA) else []).encode()
        if path.endswith("/paths-info/" + SHA):
            asked = unquote(self.rfile.read(int(self.headers["Content-Length"])).decode())
            return json.dumps([entry for entry in entries if entry["path"] in asked]).encode()
        if path.startswith("/api/datasets/owner/corpus"):
            return json.dumps(
                {"id": "owner/corpus", "sha": SHA, "siblings": [{"rfilename": n} for n in SHARDS]}
            ).encode()
        return None

    def do_GET(self):
        content = self.answer()
        ranged = content and "/resolve/" in self.path and self.headers.get("Range")
        if ranged:
            first, last = ranged.removeprefix("bytes=").split("-")
            content = content[int(first) : int(last) + 1]
        self.send_response(404 if content is None else 206 if ranged else 200)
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


@pytest.fixture
def server():
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as served:
        served.fetched, served.url = set(), f"http://127.0.0.1:{served.server_port}"
        threading.Thread(target=served.serve_forever, daemon=True).start()
        yield served
        served.shutdown()


def test_urls_are_read_and_their_signatures_are_not_kept(server, tokenizer):
    urls = [f"{server.url}/part-{{1..2}}.jsonl.gz?signature=hush-hush", f"{server.url}/table.parquet"]
    prepared = feedbench.prepare(input=urls, formats="parquet", tokenizer=tokenizer)
    assert [row["text"] for row in stored(prepared)] == ["/part-1.jsonl.gz", "/part-2.jsonl.gz", "from parquet"]
    assert "hush" not in prepared.manifest.model_dump_json()
    with pytest.raises(feedbench.UsageError, match="no such file"):
        feedbench.prepare(input=f"{server.url}/absent.jsonl", tokenizer=tokenizer)


def test_a_hub_data_set_is_streamed_only_as_far_as_the_limit(server, tokenizer):
    env = os.environ | {"HF_ENDPOINT": server.url, "HF_HUB_OFFLINE": "0", "HF_HUB_DISABLE_XET": "1"}
    result = cli(
        "prepare", "--input", "owner/corpus", "--limit", 7, "--formats", "parquet", "--tokenizer", tokenizer, env=env
    )
    assert result.returncode == 0, result.stderr
    assert [row["text"] for row in stored(open_prepared("data-output/text"))] == [
        *(f"0-{n}" for n in range(5)),
        "1-0",
        "1-1",
    ]
    assert not server.fetched & set(list(SHARDS)[3:])
