"""Decoding an image file's bytes. Prepare checks images with the decoders that the loaders use."""

import io
import re
import warnings

import numpy as np
import simplejpeg
from PIL import Image

MAX_PIXELS = 150_000_000
MOST_JPEG_SIDE = 65_500
_RAW_HEADER = re.compile(rb"P6\n(\d{1,9}) (\d{1,9})\n255\n")
_FAST_COLOURS = {"YCbCr", "Gray", "RGB"}  # CMYK is left to Pillow, which knows Adobe's inverted inks
_START_OF_SCAN, _BASELINE, _END_OF_IMAGE = 0xDA, 0xC0, b"\xd9"
_WITHIN_SCAN = bytes([0, *range(0xD0, 0xD8)])  # what may follow 0xFF there: stuffing, or a restart

warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)  # MAX_PIXELS is our limit


def as_raw(pixels: np.ndarray) -> bytes:
    """A PPM file: the pixels behind a header of a few bytes, so that a user's Pillow opens it too."""
    return b"P6\n%d %d\n255\n" % (pixels.shape[1], pixels.shape[0]) + pixels.tobytes()


def raw_pixels(data: bytes) -> np.ndarray | None:
    """Not copied, and so read-only."""
    header = _RAW_HEADER.match(data)
    if not header or len(data) - header.end() != 3 * int(header[1]) * int(header[2]):
        return None
    return np.ndarray((int(header[2]), int(header[1]), 3), np.uint8, data, header.end())


def is_jpeg(data: bytes) -> bool:
    return data[:2] == b"\xff\xd8"


def _fast_size(data: bytes) -> tuple[int, int] | None:
    """Height and width, if this is a JPEG that libjpeg-turbo can turn into RGB."""
    if not is_jpeg(data):
        return None
    try:
        height, width, colours, _ = simplejpeg.decode_jpeg_header(data)
    except (ValueError, KeyError):  # KeyError: a chroma subsampling that simplejpeg has no name for
        return None
    return (height, width) if colours in _FAST_COLOURS else None


def size_of(data: bytes) -> tuple[int, int]:
    """Height and width."""
    if (pixels := raw_pixels(data)) is not None:
        return pixels.shape[0], pixels.shape[1]
    return _fast_size(data) or Image.open(io.BytesIO(data)).size[::-1]


def decode(data: bytes, rows: int | None = None) -> np.ndarray:
    """Height x width x RGB, uint8, whatever the format and colour mode. Rows past `rows` may be left out."""
    if (pixels := raw_pixels(data)) is not None:
        return pixels
    if size := _fast_size(data):
        height = (rows or size[0]) + 16  # a row's colour is blended with that of the block below it
        if height < size[0] and (frame := _segments(data)[0].get(_BASELINE)):
            # Told that the picture is shorter, the decoder stops early, and what it gives is exact.
            data = b"".join((data[: frame + 5], height.to_bytes(2), memoryview(data)[frame + 7 :]))
        return simplejpeg.decode_jpeg(data, strict=False)
    with Image.open(io.BytesIO(data)) as image:
        if image.mode.startswith("I;16"):  # convert() would clip 16-bit grey to white
            return np.repeat((np.asarray(image) >> 8).astype(np.uint8)[..., None], 3, axis=2)
        return np.array(image.convert("RGB"))


def check(data: bytes) -> None:
    """Raise, with the cause, unless `decode` will turn these bytes into the whole picture."""
    size = _fast_size(data)
    if size:
        _check_pixels(*size)
        if headers := _headers_of_plain_jpeg(data):
            # Within one unbroken scan the decoder cannot fail, so only the tables before it need trying.
            decode(headers + b"\xff\xd9", rows=1)
            return
        simplejpeg.decode_jpeg(data, min_factor=8, min_height=1, min_width=1, strict=False)
    try:
        image = Image.open(io.BytesIO(data))
    except Image.UnidentifiedImageError:
        raise ValueError(f"not an image that Pillow knows: it begins with {data[:16]!r}") from None
    with image:
        _check_pixels(image.height, image.width)
        if size:  # Pillow, unlike the fast decoder, notices a file that ends early
            image.draft("RGB", (1, 1))
        image.load()
        image.crop((0, 0, 1, 1)).convert("RGB")


def _check_pixels(height: int, width: int) -> None:
    if height * width > MAX_PIXELS:
        raise ValueError(f"{width} x {height} pixels is past the limit of {MAX_PIXELS:,}")


def _segments(data: bytes) -> tuple[dict[int, int], int]:
    """Where each kind of header begins, and where the pixel data does. Nothing, if the headers are not in a row."""
    found: dict[int, int] = {}
    at = 2
    while _START_OF_SCAN not in found:
        if data[at : at + 1] != b"\xff" or at + 4 > len(data):
            return {}, 0
        found[data[at + 1]] = at
        at += 2 + int.from_bytes(data[at + 2 : at + 4])
    return found, at


def _headers_of_plain_jpeg(data: bytes) -> bytes | None:
    """All that precedes the pixel data, if that is one baseline scan with no stray marker and a proper end."""
    segments, at = _segments(data)
    if _BASELINE not in segments:
        return None
    scan = np.frombuffer(data, np.uint8)[at:]
    codes = scan[1:].take((scan[:-1] == 0xFF).nonzero()[0]).tobytes()
    return data[:at] if codes.lstrip(_WITHIN_SCAN).startswith(_END_OF_IMAGE) else None
