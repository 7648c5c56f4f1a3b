"""A file on a web server, as one stream that outlasts dropped connections.

It stands on urllib, since aiohttp and requests both re-encode a URL, which can void its signature.
"""

import base64
import errno
import io
import os
import re
import socket
import ssl
import string
import time
import urllib.request
from http.client import HTTPException, HTTPResponse, InvalidURL
from typing import Any
from urllib.error import HTTPError, URLError
from urllib.parse import quote, unquote, urljoin, urlsplit

from isal.isal_zlib import crc32

from feedbench.actors.contracts.errors import UsageError
from feedbench.actors.contracts.secrets import redact
from feedbench.actors.contracts.store_errors import describe_answer, explain

_SILENT_SECONDS = 60.0
_PAUSES_SECONDS = (0.5, 1.0, 2.0, 4.0, 8.0)  # before each further try; they begin again once bytes arrive
_LONGEST_PAUSE_SECONDS = 60  # that a server's Retry-After may ask for
_LOGIN = re.compile(r"^(https?://)([^/?#]*)@")
_CHANGED = "it changed on the server during the download"


def is_web(path: str) -> bool:
    return path.startswith(("http://", "https://"))


def beside(url: str, name: str) -> str:
    """The URL of a file that is named relative to this one. A signature holds for one file, so it is left behind."""
    return urljoin(url, quote(name, errors="surrogateescape"))


def file_name(url: str) -> str:
    return unquote(urlsplit(url).path.rpartition("/")[2])


class NotOnServer(FileNotFoundError):
    """Its message names the status."""


class _Login(urllib.request.BaseHandler):
    """Sends a URL's login to its own server, and to no other that a redirect names."""

    def __init__(self, url: str, login: str) -> None:
        user, _, password = map(unquote, login.partition(":"))
        self._url, self._header = url, f"Basic {base64.b64encode(f'{user}:{password}'.encode()).decode()}"

    def http_request(self, request: urllib.request.Request) -> urllib.request.Request:
        if urlsplit(request.full_url)[:2] == urlsplit(self._url)[:2]:
            request.add_unredirected_header("Authorization", self._header)
        return request

    https_request = http_request


class Download(io.RawIOBase):
    """Raises NotOnServer where the server says that there is no such file, and UsageError for all else."""

    def __init__(self, url: str) -> None:
        self._response: HTTPResponse | None = None
        self._name = redact(url)
        # Only what a request cannot carry is escaped: spaces, and letters beyond ASCII.
        self._url = quote(_LOGIN.sub(r"\1", url), string.punctuation, errors="surrogateescape")
        login = [_Login(self._url, match[2])] if (match := _LOGIN.match(url)) else []
        self._opener = urllib.request.build_opener(urllib.request.HTTPCookieProcessor(), *login)
        self._opener.addheaders = [("User-Agent", "feedbench")]
        self._at = self._checksum = self._failures = 0
        self.size: int | None = None
        self.version: str | None = None  # changes when the content does
        self._resumable = False
        self._request: urllib.request.Request | None = None
        self._connect()

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        while len(buffer) and self._at != self.size:
            response = self._connect()
            try:
                count = response.readinto(buffer)
                if not count and self.size is not None:
                    raise ConnectionError(f"the connection ended after {self._at:,} of {self.size:,} bytes")
            except (OSError, HTTPException) as error:
                self._pause_or_raise(error)
            else:
                self._checksum = crc32(memoryview(buffer)[:count], self._checksum)
                self._at, self._failures = self._at + count, 0
                return count
        return 0

    def close(self) -> None:
        self._hang_up()
        super().close()

    def _hang_up(self) -> None:
        if self._response:
            self._response.close()
        self._response = None

    def _connect(self) -> HTTPResponse:
        while not self._response:
            resume = {"Range": f"bytes={self._at}-", "If-Range": str(self.version)}
            try:
                request = urllib.request.Request(self._url, headers=resume if self._at and self._resumable else {})
                self._request = request
                self._response = response = self._opener.open(request, timeout=_SILENT_SECONDS)
                if self._at:
                    self._catch_up(response)
                else:
                    self._note_file(response)
            except (OSError, HTTPException, ValueError) as error:
                self._pause_or_raise(error)
        return self._response

    def _note_file(self, response: HTTPResponse) -> None:
        if response.status != 200:
            raise self._failed(f"{describe_answer(response.status, '', '')}, where the whole file was asked for")
        self.size, self.version = response.length, _version(response)
        # A weak tag may stand for other bytes too, and so may the time of a file that was written this second.
        self._resumable = bool(
            self.version and not self.version.startswith("W/") and self.version != response.headers["Date"]
        )

    def _catch_up(self, response: HTTPResponse) -> None:
        """Leaves the response at the next byte that is due, and only if it is of the same file."""
        if response.status == 206:
            span = re.fullmatch(r"bytes (\d+)-\d+/(\d+)", response.headers.get("Content-Range", ""))
            fits = span and int(span[1]) == self._at and self.size in (None, int(span[2]))
            if span and fits and _version(response) == self.version:
                self.size = int(span[2])
                return
            self._resumable = False  # the whole file will show whether it is the same
            raise ConnectionError("the server sent another range than was asked for")
        size = self.size
        self._note_file(response)
        if None not in (size, self.size) and size != self.size:
            raise self._failed(_CHANGED)
        self.size = size if self.size is None else self.size
        left, checksum = self._at, 0
        while left:
            if not (chunk := response.read(min(left, 1 << 20))):
                raise ConnectionError(f"the connection ended before byte {self._at:,}")
            left, checksum = left - len(chunk), crc32(chunk, checksum)
        if checksum != self._checksum:
            raise self._failed(_CHANGED)

    def _pause_or_raise(self, error: Exception) -> None:
        self._hang_up()
        asked_seconds = 0
        if isinstance(error, HTTPError):
            error.close()
            cause = describe_answer(error.code, "", "")
            if error.code in (404, 410) and not self._at:
                raise NotOnServer(errno.ENOENT, f"no such file ({cause})") from None
            if error.code in (301, 302, 303, 307, 308):
                cause += ", a redirect that goes round in a loop or cannot be followed"
            may_pass = error.code in (408, 429) or error.code >= 500
            if (after := error.headers.get("Retry-After", "")).isdecimal():
                asked_seconds = min(int(after), _LONGEST_PAUSE_SECONDS)
        else:
            reason = error.reason if isinstance(error, URLError) and isinstance(error.reason, Exception) else error
            cause, may_pass = _describe(reason)
            if may_pass and self._request and self._request.host != unquote(urlsplit(self._url).netloc):
                cause += f", through the proxy {self._request.host}"
        if not may_pass:
            raise self._failed(cause) from None
        if self._failures == len(_PAUSES_SECONDS):
            raise self._failed(f"{cause}, in each of {self._failures + 1} tries") from None
        time.sleep(max(_PAUSES_SECONDS[self._failures], asked_seconds))
        self._failures += 1

    def _failed(self, cause: str) -> UsageError:
        self._hang_up()
        return UsageError(f"cannot read {self._name}: {cause}.")


def _version(response: HTTPResponse) -> str | None:
    return response.headers["ETag"] or response.headers["Last-Modified"]


def _describe(error: Exception) -> tuple[str, bool]:
    """The cause of a failure that has no status, and whether another try may help."""
    if isinstance(error, ssl.SSLCertVerificationError):
        named = os.environ.get("SSL_CERT_FILE")
        is_absent = named and not os.path.exists(named)
        hint = f"SSL_CERT_FILE names {named}, which is not there" if is_absent else "SSL_CERT_FILE says whom to trust"
        return f"{explain(error)}; {hint}", False
    if isinstance(error, InvalidURL | ValueError | URLError):  # their own words may quote a login
        return "its address, or the proxy's, is not a valid URL", False
    if isinstance(error, TimeoutError):
        return f"the server was silent for {_SILENT_SECONDS:g} s", True
    return explain(error), not (isinstance(error, socket.gaierror) and error.errno == socket.EAI_NONAME)
