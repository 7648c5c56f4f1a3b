"""Sources on a web server on loopback, which fails as real ones do."""

import base64
import gzip
import io
import json
import random
import tarfile
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from unittest.mock import Mock
from urllib.parse import unquote, urlsplit

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from support import image_bytes, stored

import feedbench
from benchmarks.local_cluster import free_port
from feedbench import UsageError
from feedbench.actors.prepare.pieces import FieldSpec
from feedbench.actors.prepare.sources import patterns, survey, web
from feedbench.actors.prepare.spool import ReadConfig, spool_piece

CONTENT = random.Random(0).randbytes(1000)
JPEG = image_bytes()


class Handler(BaseHTTPRequestHandler):
    """Each request for a file takes the next of its faults. Like a URL that is signed for GET, it refuses HEAD."""

    protocol_version = "HTTP/1.1"

    def do_GET(self):
        server, name = self.server, unquote(urlsplit(self.path).path)[1:]
        server.requests.append((self.path, self.headers))
        fault = server.faults[name].pop(0) if server.faults.get(name) else {}
        content = fault.get("content", server.files.get(name))
        headers, status = dict(fault.get("headers", {})), fault.get("status", 404 if content is None else 200)
        body = content if status == 200 else b""
        if status == 200 and server.ranges:
            headers["ETag"] = f'"{hash(content)}"'
            if (asked := self.headers["Range"]) and server.ranges in (
                "careless",
                self.headers["If-Range"] == headers["ETag"],
            ):
                start = int(asked[6:-1]) + fault.get("shift", 0)
                status, body = 206, content[start:]
                headers["Content-Range"] = f"bytes {start}-{len(content) - 1}/{len(content)}"
        if server.chunked:
            headers["Transfer-Encoding"] = "chunked"
            body = b"".join(b"%x\r\n%b\r\n" % (len(chunk), chunk) for chunk in (body[:300], body[300:]) if chunk)
            body += b"0\r\n\r\n"
        else:
            headers["Content-Length"] = len(body)
        self.send_response(status)
        for header in (headers | {"Connection": "close"}).items():
            self.send_header(*header)
        self.end_headers()
        body = body[: fault.get("cut")]
        for at in range(0, len(body), 100):
            self.wfile.write(body[at : at + 100])
            time.sleep(fault.get("pause", 0))

    def do_CONNECT(self):
        self.server.requests.append((self.path, self.headers))
        self.send_error(403)

    def log_message(self, *_):
        pass


@pytest.fixture
def server(monkeypatch):
    monkeypatch.setattr(web, "_PAUSES_SECONDS", (0,) * 5)
    for name in ("http_proxy", "https_proxy", "no_proxy"):
        monkeypatch.delenv(name, raising=False)
        monkeypatch.delenv(name.upper(), raising=False)
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as served:
        served.files, served.faults, served.requests = {"a": CONTENT}, {}, []
        served.ranges, served.chunked, served.url = True, False, f"http://127.0.0.1:{served.server_port}"
        served.handle_error = lambda *_: None  # the client hangs up on purpose
        threading.Thread(target=served.serve_forever, args=[0.01], daemon=True).start()
        yield served
        served.shutdown()


def download(url):
    with web.Download(url) as file:
        return file.read()


@pytest.mark.usefixtures("ray_here")
def test_urls_are_read_and_their_signatures_are_not_kept(server, tokenizer):
    pq.write_table(pa.table({"text": ["from parquet"]}), table := io.BytesIO())
    server.files = {f"part-{n}.jsonl.gz": gzip.compress(b'{"text": "%d"}' % n) for n in (1, 2)}
    server.files |= {"table.parquet": table.getvalue(), "bad.jsonl": b"{x", "unknown": b"?"}
    server.faults = {"part-2.jsonl.gz": [{}, {"cut": 20}], "table.parquet": [{"status": 503}]}
    signed = server.url.replace("://", "://me:hush@") + "/%s?signature=hush"
    urls = [signed % "part-{1..2}.jsonl.gz", f"{server.url}/table.parquet"]
    prepared = feedbench.prepare(input=urls, formats="parquet", shards=1, tokenizer=tokenizer)
    assert [row["text"] for row in stored(prepared)] == ["1", "2", "from parquet"]
    assert "hush" not in prepared.manifest.model_dump_json()
    server.faults = {"refused.jsonl": [{"status": 403}]}
    causes = {"absent.jsonl": r"no such file \(HTTP 404", "refused.jsonl": "HTTP 403", "bad.jsonl": "not valid JSON"}
    for name, cause in (causes | {"unknown": "is no JSON, CSV"}).items():
        with pytest.raises(UsageError, match=cause) as raised:
            feedbench.prepare(input=signed % name, tokenizer=tokenizer)
        assert name in str(raised.value)
        assert "hush" not in str(raised.value)


def test_a_url_is_sent_as_it_was_given_and_so_is_a_redirect(server):
    query = "?key=a%2Fb%2fc%7E%41+[1]|&signature=x/"
    server.faults = {"a": [{"status": 302, "headers": {"Location": f"/%61{query}"}}]}
    server.files["a"] = b'{"text": "a"}'
    assert survey.survey([f"{server.url}/a{query}"], FieldSpec("text"), "out").files[0].size == 13
    assert [path for path, _ in server.requests][:2] == [f"/a{query}", f"/%61{query}"]


def test_a_login_goes_to_its_own_server_only(server):
    elsewhere = f"http://localhost:{server.server_port}/a"
    server.faults = {"a": [{"status": 302, "headers": {"Location": to}} for to in ("/a", elsewhere)]}
    assert download(server.url.replace("://", "://me:p%40ss@") + "/a") == CONTENT
    login = f"Basic {base64.b64encode(b'me:p@ss').decode()}"
    assert [headers["Authorization"] for _, headers in server.requests] == [login, login, None]


def test_proxies_come_from_the_environment(server, monkeypatch):
    monkeypatch.setenv("HTTP_PROXY", server.url)
    monkeypatch.setenv("HTTPS_PROXY", server.url)
    assert download(f"{server.url}/a") == CONTENT
    with pytest.raises(UsageError, match="403"):
        download(f"https://127.0.0.1:{server.server_port}/a")
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    assert download(f"{server.url}/a") == CONTENT
    assert list(dict(server.requests)) == [f"{server.url}/a", f"127.0.0.1:{server.server_port}", "/a"]


FAULTS = st.one_of(
    st.fixed_dictionaries({"status": st.sampled_from([429, 500, 503])}),
    st.fixed_dictionaries({"cut": st.integers(0, 999)}, optional={"shift": st.just(-1)}),
)


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.lists(FAULTS, max_size=5), st.sampled_from([True, False, "careless"]), st.booleans())
def test_passing_faults_cost_no_byte(server, faults, ranges, chunked):
    server.faults, server.ranges, server.chunked = {"a": faults}, ranges, chunked
    assert download(f"{server.url}/a") == CONTENT


def test_a_download_goes_on_where_it_broke_off_for_as_long_as_it_gains(server):
    server.faults = {"a": [{"cut": 100}] * 10}
    assert download(f"{server.url}/a") == CONTENT
    assert [headers["Range"] for _, headers in server.requests] == [None, *(f"bytes={n}00-" for n in range(1, 10))]


@pytest.mark.parametrize("ranges", [True, False, "careless"])
@pytest.mark.parametrize("new", [CONTENT[::-1], CONTENT + b"more"], ids=["same size", "longer"])
def test_two_versions_are_never_spliced(server, ranges, new):
    server.files["a"], server.faults, server.ranges = new, {"a": [{"content": CONTENT, "cut": 500}]}, ranges
    with pytest.raises(UsageError, match="changed on the server"):
        download(f"{server.url}/a")


def test_only_silence_is_timed(server, monkeypatch):
    monkeypatch.setattr(web, "_SILENT_SECONDS", 0.5)
    monkeypatch.setattr(web, "_PAUSES_SECONDS", ())
    server.faults = {"a": [{"pause": 0.1}, {"pause": 2}]}
    assert download(f"{server.url}/a") == CONTENT
    with pytest.raises(UsageError, match="silent for"):
        download(f"{server.url}/a")


def test_pauses_grow_and_heed_the_server(server, monkeypatch):
    monkeypatch.setattr(web, "_PAUSES_SECONDS", (1, 2, 4))
    monkeypatch.setattr(web, "time", Mock())
    server.faults = {"a": [{"status": 429, "headers": {"Retry-After": after}} for after in (0, 9, 9999, 0)]}
    with pytest.raises(UsageError, match="HTTP 429 Too Many Requests, in each of 4 tries"):
        download(f"{server.url}/a")
    assert [call.args[0] for call in web.time.sleep.call_args_list] == [1, 9, 60]


def read_all(urls, modality="image+text"):
    parts = survey.survey(urls, wanted := FieldSpec(modality), "out").parts
    return spool_piece(parts, ReadConfig(wanted, True, None, None), str(Path("spool").absolute()), None)


@pytest.mark.parametrize(
    ("fault", "cause"), [({"status": 503}, "HTTP 503"), ({"status": 403}, "HTTP 403"), ({"cut": 0}, "ended after 0")]
)
@pytest.mark.parametrize(
    ("inputs", "failing", "sound_requests"),
    [(["rows.jsonl?signature=a/b"], "b #1.jpg", 0), (["a.jpg"], "a.jpg", 1), (["a.jpg"], "a.txt", 1)],
)
def test_a_network_failure_is_never_a_bad_sample(server, inputs, failing, sound_requests, fault, cause):
    rows = "\n".join(json.dumps({"file_name": name, "text": ""}) for name in ("./a.jpg", "b #1.jpg"))
    server.files = {"rows.jsonl": rows.encode(), "a.jpg": JPEG, "b #1.jpg": JPEG, "a.txt": b"a"}
    urls = [f"{server.url}/{name}" for name in inputs]
    assert read_all(urls).bad == []
    server.faults = {failing: [{}] * sound_requests + [fault] * 6}
    [bad] = read_all(urls).bad
    assert bad.whole_file
    assert cause in bad.cause
    server.faults = {failing: [{}] * sound_requests + [{"status": 404}]}
    assert [bad.whole_file for bad in read_all(urls).bad] == [False]


@pytest.mark.parametrize("cut", [600, 1536, 1600])
def test_a_tar_that_is_cut_off_loses_no_member_silently(server, cut):
    with tarfile.open(fileobj=(file := io.BytesIO()), mode="w") as archive:
        for number in range(3):
            (member := tarfile.TarInfo(f"{number}.txt")).size = 1000
            archive.addfile(member, io.BytesIO(b"x" * 1000))
    server.files, server.ranges = {"a.tar": file.getvalue()}, False
    server.faults = {"a.tar": [{"cut": cut}] * 9}
    assert [bad.whole_file for bad in read_all([f"{server.url}/a.tar"], "text").bad] == [True]
    assert read_all([f"{server.url}/a.tar"], "text").units == 3


def test_a_dead_proxy_and_a_redirect_loop_are_named(server, monkeypatch):
    server.faults = {"a": [{"status": 302, "headers": {"Location": "/a"}}] * 20}
    with pytest.raises(UsageError, match="goes round in a loop"):
        download(f"{server.url}/a")
    dead = f"127.0.0.1:{free_port()}"
    with pytest.raises(UsageError, match="Connection refused, in each"):
        download(f"http://{dead}/a")
    monkeypatch.setenv("HTTP_PROXY", f"http://me:hush@{dead}")
    with pytest.raises(UsageError, match=f"Connection refused, through the proxy {dead},"):
        download(f"{server.url}/a")


@pytest.mark.parametrize("pattern", ["c{0..99999999999}.jsonl", "http://127.0.0.1:9/{0..9999}/{0..9999}.jsonl"])
def test_a_range_past_the_limit_is_refused(pattern, monkeypatch):
    monkeypatch.setattr(patterns, "_MOST_NAMES", 20_000)
    with pytest.raises(UsageError, match="stands for more than"):
        survey.survey([pattern], FieldSpec("text"), "out")
