"""An imitated object store's settings."""

import re
from typing import Annotated, Any, NamedTuple

from pydantic import BeforeValidator

BUCKET = "feedbench-imitated"
NOT_IMITATED = "none"
_LIKE_S3 = "30:90"
_LONGEST_MS, _LEAST_MBPS = 10_000, 0.1


class Imitation(NamedTuple):
    delay_ms: float  # until the first byte of an answer
    mb_per_second: float  # of each answer

    @classmethod
    def of(cls, text: str) -> "Imitation":
        return cls(*map(float, text.split(":")))

    def __str__(self) -> str:
        return f"an imitated store at {self.delay_ms:g} ms and {self.mb_per_second:g} MB/s"


def _storage(value: Any) -> str:
    text = str(value).strip().lower()
    if text in (NOT_IMITATED, "s3"):
        return _LIKE_S3 if text == "s3" else text
    number = r"\s*([0-9]{1,5}(?:\.[0-9]{1,3})?)\s*"
    match = re.fullmatch(f"{number}(?:ms)?:{number}(?:mb/s)?", text)
    if not match or float(match[1]) > _LONGEST_MS or float(match[2]) < _LEAST_MBPS:
        raise ValueError(
            f"should be s3, none, or MS:MBPS such as {_LIKE_S3}: up to {_LONGEST_MS:,} ms before each answer, and "
            f"{_LEAST_MBPS} megabytes a second or more"
        )
    return f"{float(match[1]):g}:{float(match[2]):g}"


Storage = Annotated[str, BeforeValidator(_storage)]
