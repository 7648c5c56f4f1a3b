"""The reading half of the S3 protocol, for a fixed list of files."""

import asyncio
import hmac
import os
import re
import socket
from bisect import bisect_left
from collections.abc import Awaitable, Callable
from datetime import UTC, datetime
from email.utils import formatdate
from typing import Any
from urllib.parse import quote, unquote
from xml.sax.saxutils import escape

from aiohttp import web
from botocore.auth import S3SigV4Auth
from botocore.awsrequest import AWSRequest
from botocore.credentials import Credentials

from feedbench.actors.contracts.imitation import BUCKET, Imitation

REGION = "us-east-1"
REQUESTS, SENT_BYTES = 0, 1  # in the counts
_SIGNED = re.compile(
    r"AWS4-HMAC-SHA256 Credential=(\w+)/\d+/([\w-]+)/s3/aws4_request, ?SignedHeaders=([^,]+), ?Signature=(\w+)"
)
_CHUNK_SECONDS = 0.012  # of a body at a time
_LATE_SECONDS = 0.025  # that an answer may make up for. A client that pauses for longer gains nothing by it
_TIMER_SECONDS = 0.0007  # by which a sleep overruns
_MOST_KEYS = 1000
_XMLNS = 'xmlns="http://s3.amazonaws.com/doc/2006-03-01/"'


def _xml(root: str, content: str, status: int = 200) -> web.Response:
    text = f'<?xml version="1.0" encoding="UTF-8"?>\n<{root}>{content}</{root.partition(" ")[0]}>'
    return web.Response(status=status, text=text, content_type="application/xml")


def _tags(**values: object) -> str:
    return "".join(f"<{name}>{escape(str(value))}</{name}>" for name, value in values.items())


def _error(status: int, code: str, message: str) -> web.Response:
    return _xml("Error", _tags(Code=code, Message=message), status)


def _etag(status: os.stat_result) -> str:
    return f'"{status.st_mtime_ns:016x}{status.st_size:016x}"'


class Server:
    def __init__(self, files: dict[str, str], imitation: Imitation, key: tuple[str, str], counts: Any) -> None:
        """`files` are paths by their keys. No other is ever opened."""
        self._files, self._keys, self._credentials, self._counts = files, sorted(files), Credentials(*key), counts
        self._delay, self._rate = imitation.delay_ms / 1000, imitation.mb_per_second * 1e6

    async def serve(self, listener: socket.socket, until: Callable[[], Awaitable[Any]]) -> None:
        await (runner := web.ServerRunner(web.Server(self._answer, access_log=None))).setup()
        await web.SockSite(runner, listener, backlog=4096).start()
        await until()

    async def _answer(self, request: web.BaseRequest) -> web.StreamResponse:
        due = asyncio.get_running_loop().time() + self._delay
        if not self._is_signed(request):
            return _error(403, "AccessDenied", "This store takes only its own trial's key.")
        self._counts[REQUESTS] += 1
        await _until(due)
        bucket, _, key = unquote(request.rel_url.raw_path).removeprefix("/").partition("/")
        if request.method not in ("GET", "HEAD"):
            return _error(403, "AccessDenied", "The imitated store is read-only.")
        if bucket != BUCKET:
            return _error(404, "NoSuchBucket", f"With --imitate-storage, the only bucket is {BUCKET}.")
        if not key:
            return self._of_the_bucket(request)
        if key not in self._files or not os.path.isfile(self._files[key]):
            return _error(404, "NoSuchKey", "The specified key does not exist.")
        with open(self._files[key], "rb", buffering=0) as file:
            return await self._send(request, file, due)

    def _is_signed(self, request: web.BaseRequest) -> bool:
        if not (match := _SIGNED.fullmatch(request.headers.get("Authorization", ""))):
            return False
        headers = {name: request.headers.get(name, "") for name in match[3].split(";")}
        signed = AWSRequest(request.method, f"http://{request.host}{request.raw_path}", headers)
        signed.params = dict(request.query)
        signed.context["timestamp"] = request.headers.get("x-amz-date", "")
        signer = S3SigV4Auth(self._credentials, "s3", match[2])
        expected = signer.signature(signer.string_to_sign(signed, signer.canonical_request(signed)), signed)
        return match[1] == self._credentials.access_key and hmac.compare_digest(expected.encode(), match[4].encode())

    def _of_the_bucket(self, request: web.BaseRequest) -> web.Response:
        query = request.query
        if request.method == "HEAD":
            return web.Response(headers={"x-amz-bucket-region": REGION})
        if "location" in query:
            return _xml(f"LocationConstraint {_XMLNS}", "")
        prefix, delimiter = query.get("prefix", ""), query.get("delimiter", "")
        after = query.get("continuation-token") or query.get("start-after") or query.get("marker", "")
        most = min(int(asked), _MOST_KEYS) if (asked := query.get("max-keys", "")).isdecimal() else _MOST_KEYS
        names = self._listed(prefix, delimiter, after, most + 1)
        encode: Callable[[str], str] = quote if query.get("encoding-type") == "url" else str
        content = _tags(Name=BUCKET, Prefix=encode(prefix), KeyCount=len(names[:most]), MaxKeys=most)
        content += _tags(IsTruncated=str(len(names) > most).lower())
        content += _tags(EncodingType="url") if encode is quote else ""
        if len(names) > most > 0:
            content += _tags(NextContinuationToken=names[most - 1], NextMarker=encode(names[most - 1]))
        for name in names[:most]:
            if name not in self._files:
                content += f"<CommonPrefixes>{_tags(Prefix=encode(name))}</CommonPrefixes>"
                continue
            status = os.stat(self._files[name])
            time = f"{datetime.fromtimestamp(status.st_mtime, UTC):%Y-%m-%dT%H:%M:%S}.000Z"
            facts = _tags(Key=encode(name), LastModified=time, ETag=_etag(status), Size=status.st_size)
            content += f"<Contents>{facts}{_tags(StorageClass='STANDARD')}</Contents>"
        return _xml(f"ListBucketResult {_XMLNS}", content)

    def _listed(self, prefix: str, delimiter: str, after: str, most: int) -> list[str]:
        """Keys, and for those that go on past the delimiter their common beginnings."""
        names: list[str] = []
        for at in range(bisect_left(self._keys, max(prefix, after)), len(self._keys)):
            if len(names) == most or not (key := self._keys[at]).startswith(prefix):
                break
            end = key.find(delimiter, len(prefix)) if delimiter else -1
            if (name := key if end < 0 else key[: end + len(delimiter)]) > max([after, *names[-1:]]):
                names.append(name)
        return names

    async def _send(self, request: web.BaseRequest, file: Any, due: float) -> web.StreamResponse:
        status, loop = os.fstat(file.fileno()), asyncio.get_running_loop()
        try:
            start, stop, _ = request.http_range.indices(status.st_size)
        except ValueError:
            start = stop = 0
        headers = {"ETag": _etag(status), "Last-Modified": formatdate(status.st_mtime, usegmt=True)}
        headers |= {"Accept-Ranges": "bytes", "Content-Length": str(stop - start)}
        if is_part := "Range" in request.headers:
            if start >= stop:
                return _error(416, "InvalidRange", "The requested range is not satisfiable.")
            headers["Content-Range"] = f"bytes {start}-{stop - 1}/{status.st_size}"
        response = web.StreamResponse(status=206 if is_part else 200, headers=headers)
        try:
            await response.prepare(request)
            while start < stop and request.method == "GET" and request.transport:
                size = min(stop - start, int(self._rate * _CHUNK_SECONDS))
                await _until(due := max(due, loop.time() - _LATE_SECONDS) + size / self._rate)
                if request.transport and not request.transport.is_closing():
                    self._counts[SENT_BYTES] += size
                    await loop.sendfile(request.transport, file, start, size)
                start += size
        except ConnectionError:  # a loader that has read enough hangs up
            pass
        return response


async def _until(due: float) -> None:
    await asyncio.sleep(due - _TIMER_SECONDS - asyncio.get_running_loop().time())
