"""Images that a row on the Hub only names: files of the repository, loose or in a zip."""

import os
import re
import zipfile
from functools import lru_cache
from typing import Any

from feedbench.actors.contracts.errors import UsageError
from feedbench.actors.contracts.store_errors import explain
from feedbench.actors.prepare.pieces import MAX_SAMPLE_BYTES, TOO_LARGE, BadSample

_PLACE = re.compile(
    r"(zip://(?P<member>.+)::)?(?P<file>hf://datasets/(?P<repo>[^@]+)@(?P<revision>\w+)/(?P<name>.+))", re.DOTALL
)
_PASSING_STATUSES = (429, 500, 502, 503, 504)


def with_images(row: dict[str, Any]) -> dict[str, Any]:
    fetched = {}
    for name, value in row.items():
        if isinstance(value, dict) and not value.get("bytes") and (place := _PLACE.fullmatch(str(value.get("path")))):
            try:
                fetched[name] = _unzip(place["file"], place["member"]) if place["member"] else _download(place)
            except (OSError, zipfile.BadZipFile) as error:
                raise UsageError(f"cannot read {place['file']}: {explain(error).rstrip('.')}.") from error
    return row | fetched


def _download(place: re.Match[str]) -> bytes:
    from huggingface_hub import constants, hf_hub_url
    from huggingface_hub.errors import EntryNotFoundError
    from huggingface_hub.utils import build_hf_headers, hf_raise_for_status, http_backoff

    url = hf_hub_url(place["repo"], place["name"], repo_type="dataset", revision=place["revision"])
    response = http_backoff(
        "GET",
        url,
        retry_on_status_codes=_PASSING_STATUSES,
        headers=build_hf_headers(),
        timeout=constants.HF_HUB_DOWNLOAD_TIMEOUT,
    )
    try:
        hf_raise_for_status(response)
    except EntryNotFoundError:  # any other 404 is about the repository
        raise BadSample(f"cannot read {place['name']}: no such file") from None
    return response.content


def _unzip(file: str, member: str) -> bytes:
    archive = _open_zip(file)
    try:
        entry = archive.getinfo(os.path.normpath(member).lstrip("/"))
    except KeyError:
        raise BadSample(f"cannot read {member}: no such file in {os.path.basename(file)}") from None
    if entry.file_size > MAX_SAMPLE_BYTES:
        raise BadSample(f"{member} is {TOO_LARGE}")
    return archive.read(entry)


@lru_cache(4)  # a worker reads many parts of one zip, whose directory is large
def _open_zip(file: str) -> zipfile.ZipFile:
    from huggingface_hub import HfFileSystem

    # Rows come in the order of their names, not in the zip's, so a long read-ahead would mostly be thrown away.
    return zipfile.ZipFile(HfFileSystem().open(file, "rb", block_size=256 << 10))
