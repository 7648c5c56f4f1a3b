"""Cleans up after an embedded Ray, even when its driver is killed: Ray's agents would stay for a minute, and its
folder for good. It acts when its input ends."""

import os
import shutil
import sys
import time
from contextlib import suppress

import psutil

_PATIENCE_SECONDS = 5


def _is_rays(process: psutil.Process, folder: str) -> bool:
    """Each is given the folder in a flag. Once it has put a title in place of its flags, it writes its log there."""
    with suppress(psutil.Error):
        words = process.cmdline()
        if words and words[0].startswith("ray::"):
            return any(file.path.startswith(f"{os.path.realpath(folder)}/") for file in process.open_files())
        return any(word.startswith(("--temp-dir=", "--log_dir=")) and folder in word for word in words)
    return False


def main(folder: str) -> None:
    sys.stdin.read()
    deadline = time.monotonic() + _PATIENCE_SECONDS
    while time.monotonic() < deadline and (left := [each for each in psutil.process_iter() if _is_rays(each, folder)]):
        for process in left:
            with suppress(psutil.Error):
                process.kill()
        time.sleep(0.02)
    shutil.rmtree(folder, ignore_errors=True)


if __name__ == "__main__":
    main(sys.argv[1])
