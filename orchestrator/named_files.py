"""Writing to a file that the user named, which may be a link, a pipe, a device or an open descriptor."""

import os
import re
import stat

from feedbench.actors.contracts import storage

_DESCRIPTOR = re.compile(r"/(?:dev|proc/self)/fd/(\d+)")


def write_named(location: str, text: str) -> None:
    """The text arrives where a shell's `>` would send it. A plain file is replaced whole, or not at all."""
    if storage.is_remote(location):
        storage.write(location, text)
        return
    real = os.path.realpath(location)
    try:
        status = os.stat(location)
    except FileNotFoundError:
        storage.write(real, text)
        return
    descriptor = _descriptor_of(location, status)
    may_replace = os.access(real, os.W_OK) and os.access(os.path.dirname(real), os.W_OK) and not os.path.ismount(real)
    is_plain = stat.S_ISREG(status.st_mode) and status.st_nlink == 1 and status.st_uid == os.geteuid()
    if descriptor is None and is_plain and may_replace:
        storage.write(real, text)
        return
    with open(location if descriptor is None else os.dup(descriptor), "wb") as file:
        file.write(text.encode())


def _descriptor_of(location: str, status: os.stat_result) -> int | None:
    """Opening /dev/stdout anew would empty the log that it is appended to."""
    if named := _DESCRIPTOR.fullmatch(location):
        return int(named[1])
    for descriptor in (1, 2):
        try:
            if os.path.samestat(status, os.fstat(descriptor)):
                return descriptor
        except OSError:  # it is closed
            continue
    return None
