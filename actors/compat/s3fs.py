"""s3fs, made strict: only a missing key is "absent", and any other failure is a StoreError that says what to do."""

import os
from collections.abc import AsyncIterator, Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

from aiohttp import ClientError as TransferError
from botocore.exceptions import BotoCoreError, ClientError, ParamValidationError
from botocore.exceptions import ConnectionError as NoConnection
from botocore.parsers import ResponseParserError
from fsspec.asyn import sync
from s3fs import S3FileSystem

from feedbench.actors import compat
from feedbench.actors.contracts import s3
from feedbench.actors.contracts.store_errors import StoreError, answer_in, explain

_MOST_DELETES = 1000  # in one request
_FAILURES = (OSError, BotoCoreError, ClientError, TransferError, ResponseParserError)
_REMEDIES = {
    "NoSuchBucket": "Check the bucket's name.",
    "InvalidAccessKeyId": "Check the access key (AWS_ACCESS_KEY_ID, or the profile's).",
    "SignatureDoesNotMatch": "Check the secret key (AWS_SECRET_ACCESS_KEY, or the profile's).",
    "ExpiredToken": "Renew the credentials.",
}


def filesystem(location: str) -> "S3Files":
    if "?versionId=" in location:  # s3fs would cut the key there
        raise StoreError(f"cannot use {location}: a path on S3 must not hold '?versionId='.")
    return _filesystem(s3.access(location), s3.environment(), os.getpid())


@cache
def _filesystem(access: s3.S3Access, environment: s3.Environment, process: int) -> "S3Files":
    """A client keeps the credentials that it began with, and its connections do not survive a fork."""
    for name in ("_call_s3", "_iterdir", "_cat_file", "_open", "_info", "_exists", "_isfile", "_isdir"):
        compat.part_of("s3fs", S3FileSystem, name)
    return S3Files(**access.for_s3fs(), use_listings_cache=False, skip_instance_cache=True)


class S3Files(S3FileSystem):
    def remove_exactly(self, locations: list[str]) -> None:
        """Delete files of one bucket. `rm` would take their names for globs, and miss the keys that were refused."""
        for start in range(0, len(locations), _MOST_DELETES):
            buckets, keys, _ = zip(*map(self.split_path, locations[start : start + _MOST_DELETES]), strict=True)
            wanted = {"Objects": [{"Key": key} for key in keys], "Quiet": True}
            answer = sync(self.loop, self._call_s3, "delete_objects", Bucket=buckets[0], Delete=wanted)
            for refused in answer.get("Errors", ()):
                if refused.get("Code") != "NoSuchKey":
                    raise StoreError(
                        f"cannot delete s3://{buckets[0]}/{refused.get('Key')}: {refused.get('Code')} "
                        f"({refused.get('Message', '').rstrip('.')}). Check that the credentials may delete there."
                    )

    async def _call_s3(self, method: str, *more: Any, **request: Any) -> Any:
        bucket = request.get("Bucket", "")
        with self._explained(_verb(method), f"{bucket}/{request.get('Key') or request.get('Prefix', '')}"):
            try:
                return await super()._call_s3(method, *more, **request)
            except OSError as error:
                # The answer to a HEAD has no body, and so no code. A GET is refused for the same cause, and names it.
                status = answer_in(error.__cause__)[0]
                if method == "head_object" and status in (400, 403):
                    answer = await super()._call_s3("get_object", Bucket=bucket, Key=request["Key"], Range="bytes=0-0")
                    answer["Body"].close()
                elif method == "head_bucket" and status in (400, 403, 404):
                    await super()._call_s3("list_objects_v2", Bucket=bucket, MaxKeys=1)
                raise

    async def _iterdir(self, bucket: str, *more: Any, prefix: str = "", **options: Any) -> AsyncIterator[Any]:
        with self._explained("list", f"{bucket}/{prefix}"):
            async for entry in super()._iterdir(bucket, *more, prefix=prefix, **options):
                # Consoles and Hadoop stand for a folder with an empty object.
                if entry["size"] or not entry["name"].endswith(("/", "_$folder$")):
                    yield entry

    async def _cat_file(self, path: str, *more: Any, **options: Any) -> bytes:
        with self._explained("read", path):
            return await super()._cat_file(path, *more, **options)

    def _open(self, path: str, mode: str = "rb", *more: Any, **options: Any) -> Any:
        file = super()._open(path, mode, *more, **options)
        if mode == "rb":  # a download can break off after its request has succeeded
            file.cache.fetcher = self._explained("read", path)(file.cache.fetcher)
        return file

    async def _type(self, path: str) -> str | None:
        try:
            return (await self._info(path))["type"]
        except FileNotFoundError:
            return None

    async def _exists(self, path: str) -> bool:
        return await self._type(path) is not None

    async def _isfile(self, path: str) -> bool:
        return await self._type(path) == "file"

    async def _isdir(self, path: str) -> bool:
        return await super()._isdir(path) or await self._type(path) == "directory"

    @contextmanager
    def _explained(self, verb: str, path: str) -> Iterator[None]:
        try:
            yield
        except _FAILURES as error:
            status, code, _ = answer_in(error if isinstance(error, ClientError) else error.__cause__)
            if isinstance(error, FileNotFoundError) and code != "NoSuchBucket":
                raise
            place, cause = f"s3://{self._strip_protocol(path)}", explain(error).rstrip(".")
            raise StoreError(f"cannot {verb} {place}: {cause}. {self._remedy(error, status, code)}".strip()) from error

    def _remedy(self, error: Exception, status: int | None, code: str) -> str:
        if code in _REMEDIES:
            return _REMEDIES[code]
        if status == 403 and self.anon:
            return "No AWS credentials were found: set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or AWS_PROFILE."
        if code == "AccessDenied":
            return "Check what the credentials may do in this bucket."
        if isinstance(error, ParamValidationError):
            return _REMEDIES["NoSuchBucket"]
        if isinstance(error, NoConnection):
            return "Check the store's address (AWS_ENDPOINT_URL) and the network."
        return "Try again later." if status and status >= 500 else ""


def _verb(method: str) -> str:
    verbs = {"head": "read", "get": "read", "list": "list", "delete": "delete"}
    return verbs.get(method.partition("_")[0], "write")
