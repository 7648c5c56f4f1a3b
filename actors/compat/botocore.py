"""botocore, and aiobotocore, which shares its parsers."""

from collections.abc import Callable
from typing import Any

from feedbench.actors import compat


def on_download(note: Callable[[int], object]) -> None:
    """`note(size)` is called for each object, or part of one, that this process or its forks fetch from S3."""

    def counting(parser: Any, response: dict[str, Any], shape: Any, *rest: Any) -> Any:
        if shape.name == "GetObjectOutput":
            note(int(response["headers"].get("content-length", 0)))
        return parse(parser, response, shape, *rest)

    parser = compat.private("botocore", "botocore.parsers:BaseRestParser")
    parse = compat.replace("botocore", parser, "_parse_non_payload_attrs", counting)
