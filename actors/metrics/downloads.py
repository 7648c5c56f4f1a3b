"""Counts the bytes that a trial fetches from S3 through botocore, as boto3 and s3fs do. Other clients are not seen."""

import os
from pathlib import Path
from typing import Any


class Downloads:
    """The count is a file in the trial's scratch folder, so all of a node's ranks and workers add to it."""

    def __init__(self, scratch: str) -> None:
        from botocore import parsers

        self._file = Path(scratch, "bytes-fetched")
        descriptor = os.open(self._file, os.O_WRONLY | os.O_CREAT | os.O_APPEND)
        parse = parsers.BaseRestParser._parse_non_payload_attrs  # which aiobotocore's parsers share

        def counting(parser: Any, response: dict[str, Any], shape: Any, *rest: Any) -> Any:
            if shape.name == "GetObjectOutput":
                os.write(descriptor, f"{response['headers'].get('content-length', 0)}\n".encode())
            return parse(parser, response, shape, *rest)

        parsers.BaseRestParser._parse_non_payload_attrs = counting
        self._counted = 0

    def since_last_asked(self) -> int:
        before, self._counted = self._counted, sum(map(int, self._file.read_bytes().split()))
        return self._counted - before
