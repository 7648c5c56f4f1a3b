"""Counts the bytes that a trial fetches from S3 through botocore, as boto3 and s3fs do. Other clients are not seen."""

import os
from pathlib import Path

from feedbench.actors.compat import botocore


class Downloads:
    """The count is a file in the trial's scratch folder, so all of a node's ranks and workers add to it."""

    def __init__(self, scratch: str) -> None:
        self._file = Path(scratch, "bytes-fetched")
        descriptor = os.open(self._file, os.O_WRONLY | os.O_CREAT | os.O_APPEND)
        botocore.on_download(lambda size: os.write(descriptor, f"{size}\n".encode()))
        self._counted = 0

    def since_last_asked(self) -> tuple[int, int]:
        """The bytes, and the requests that fetched them."""
        sizes = self._file.read_bytes().split()[self._counted :]
        self._counted += len(sizes)
        return sum(map(int, sizes)), len(sizes)
