"""S3 on loopback: a real store (SeaweedFS), and a stand-in for the answers that a healthy store never gives."""

import json
import subprocess
import threading
import time
from contextlib import closing, contextmanager
from http.client import HTTPConnection
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import NamedTuple

import botocore.session
import pytest
from botocore.exceptions import BotoCoreError, ClientError
from support import listens, running, until

from benchmarks.local_cluster import free_port
from feedbench.actors.contracts import storage

KEY, SECRET = "test-access-key", "a-secret-that-no-record-may-hold"
PRIVATE, PUBLIC = "s3://bucket", "s3://public"  # anyone may read and list the second


class Store(NamedTuple):
    process: subprocess.Popen
    port: int

    @property
    def endpoint(self):
        return f"http://127.0.0.1:{self.port}"


@contextmanager
def pointed_at(port):
    """The AWS variables of a store on this port. A Ray sees them only if it is started inside."""
    keys = {"ACCESS_KEY_ID": KEY, "SECRET_ACCESS_KEY": SECRET, "DEFAULT_REGION": "us-east-1"}
    with pytest.MonkeyPatch.context() as patched:
        for name, value in (keys | {"ENDPOINT_URL": f"http://127.0.0.1:{port}", "MAX_ATTEMPTS": "1"}).items():
            patched.setenv(f"AWS_{name}", value)
        yield


def without_credentials(monkeypatch):
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")


@contextmanager
def s3_store(folder, volumes=40):
    """SeaweedFS with its files in `folder`, the two buckets, and the AWS variables set. Needs `weed`."""
    keys = {"accessKey": KEY, "secretKey": SECRET}
    owner = {"name": "test", "credentials": [keys], "actions": ["Admin", "Read", "Write", "List"]}
    anyone = {"name": "anonymous", "actions": ["Read:public", "List:public"]}
    (folder / "s3.json").write_text(json.dumps({"identities": [owner, anyone]}))
    port = free_port()
    ports = [f"-{part}.port{kind}={free_port()}" for part in ("master", "volume", "filer") for kind in ("", ".grpc")]
    server = "weed", "server", f"-dir={folder}", "-ip=127.0.0.1", "-ip.bind=127.0.0.1", "-master.telemetry=false"
    gateway = "-s3", f"-s3.port={port}", f"-s3.port.grpc={free_port()}", f"-s3.config={folder}/s3.json"
    small = "-master.volumeSizeLimitMB=64", f"-volume.max={volumes}", "-volume.minFreeSpace=0", "-s3.port.iceberg=0"
    with (
        (folder / "log").open("w") as log,
        running(*server, *ports, *gateway, *small, cwd=folder, stderr=log) as process,
        pointed_at(port),
    ):
        until(lambda: listens(port) or process.poll() is not None)
        assert process.poll() is None, (folder / "log").read_text()[-3000:]
        client = botocore.session.Session().create_client("s3")
        until(lambda: _makes_bucket(client, PRIVATE))
        until(lambda: _makes_bucket(client, PUBLIC))
        yield Store(process, port)


def _makes_bucket(client, location):
    try:
        return client.create_bucket(Bucket=location.removeprefix("s3://"))
    except (BotoCoreError, ClientError):  # it listens before it is ready
        return None


@contextmanager
def answering(answer):
    """A store that gives `answer(request)`, a status, headers and a body, to every request. Yields the requests."""
    requests = []

    class Handler(BaseHTTPRequestHandler):
        def respond(self):
            self.rfile.read(int(self.headers.get("Content-Length", 0)))
            requests.append(self)
            status, headers, body = answer(self)
            self.send_response(status)
            for name, value in ({"Content-Length": len(body)} | headers).items():
                self.send_header(name, value)
            self.end_headers()
            if self.command != "HEAD":
                self.wfile.write(body.encode())

        do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = respond

        def log_message(self, *arguments):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server, pointed_at(server.server_port):
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield requests
        finally:
            server.shutdown()


@contextmanager
def far_away(store, seconds=0.03, region=None):
    """The port of the same store behind a delay, over connections that are kept open as S3's are.

    With a region, requests that were signed for another are redirected, as Amazon does.
    """

    class Handler(BaseHTTPRequestHandler):
        protocol_version = "HTTP/1.1"

        def relay(self):
            body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            time.sleep(seconds)
            signed = self.headers.get("Authorization")
            if region and signed and f"/{region}/" not in signed:
                status, content = 301, b"<Error><Code>PermanentRedirect</Code></Error>"
                headers = {"Content-Length": len(content)}
            else:
                with closing(HTTPConnection("127.0.0.1", store.port)) as upstream:
                    upstream.request(self.command, self.path, body or None, dict(self.headers))
                    answer = upstream.getresponse()
                    status, headers, content = answer.status, dict(answer.getheaders()), answer.read()
                if headers.pop("Transfer-Encoding", None):
                    headers["Content-Length"] = len(content)
            self.send_response_only(status)
            for name, value in (headers | ({"x-amz-bucket-region": region} if region else {})).items():
                self.send_header(name, value)
            self.end_headers()
            if self.command != "HEAD":
                self.wfile.write(content)

        do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = relay

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.handle_error = lambda *_: None  # a loader that has ended hangs up
        server.socket.listen(128)
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server.server_port
        finally:
            server.shutdown()


def upload(folder, location):
    for path in sorted(Path(folder).rglob("*"), key=lambda path: path.name == "manifest.json"):
        if path.is_file():
            storage.write(f"{location}/{path.relative_to(folder)}", path.read_bytes())
