"""What tells a file from a damaged copy of it."""

import hashlib
from typing import NamedTuple

import xxhash

from feedbench.actors.contracts import storage


class FileSum(NamedTuple):
    size: int
    checksum: str  # XXH3 of 64 bits, as `xxhsum -H3` prints it


def sum_file(location: str) -> FileSum:
    with storage.open_stream(location) as file:
        checksum = hashlib.file_digest(file, xxhash.xxh3_64).hexdigest()  # type: ignore[call-overload]
        return FileSum(file.tell(), checksum)


def write_summed(location: str, content: bytes) -> FileSum:
    storage.write(location, content)
    return FileSum(len(content), xxhash.xxh3_64_hexdigest(content))


def is_intact(location: str, expected: FileSum) -> bool:
    try:
        return sum_file(location) == expected
    except FileNotFoundError:
        return False
