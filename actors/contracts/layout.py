"""How a data set stores its samples, where that is not as the source had them."""

import math
import re
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator

from feedbench.actors.contracts.base import Frozen
from feedbench.actors.contracts.names import OWN_DATA

_LEAST_SHARDS, _SHARD_BYTES = 64, 64 << 20
RESIZED_JPEG_QUALITY = 90
Compression = Literal["none", "zstd"]


def _encoding(value: Any) -> str:
    text = str(value).strip().lower()
    if text in ("source", "raw"):
        return text
    match = re.fullmatch(r"jpe?g(?::\s*([0-9]{1,3}))?", text)
    if not match or not 1 <= (quality := int(match[1] or RESIZED_JPEG_QUALITY)) <= 100:
        raise ValueError("should be source, raw, or jpeg:QUALITY with a quality from 1 to 100")
    return f"jpeg:{quality}"


def is_name(text: str) -> bool:
    return bool(re.fullmatch(r"[A-Za-z0-9]([\w.+-]{0,58}[A-Za-z0-9])?", text, re.ASCII)) and text != OWN_DATA


def _name(value: Any) -> str:
    if isinstance(value, bool) or not isinstance(value, str | int) or not is_name(str(value)):
        raise ValueError(
            f"should be a name such as raw-256, and not a path or {OWN_DATA!r}: up to 60 letters, digits and . _ + -"
        )
    return str(value)


Encoding = Annotated[str, BeforeValidator(str), AfterValidator(_encoding)]
DatasetName = Annotated[str, BeforeValidator(_name)]


class Layout(Frozen):
    resize: int | None = None  # the most pixels on a picture's short side
    encoding: str = "source"
    compression: Compression = "none"

    @property
    def recodes(self) -> bool:
        return bool(self.resize) or self.encoding != "source"

    @property
    def flags(self) -> list[str]:
        """Of prepare."""
        changed = self.model_dump(exclude_defaults=True)
        return [word for name, value in changed.items() for word in (f"--{name}", str(value))]


class Loss(Frozen):
    """What recoding cost the pictures that it changed, in the crops that the shared transform takes."""

    pictures: int
    psnr_db: float


def default_shards(total_bytes: int) -> int:
    return _LEAST_SHARDS * max(1, math.ceil(total_bytes / (_LEAST_SHARDS * _SHARD_BYTES)))
