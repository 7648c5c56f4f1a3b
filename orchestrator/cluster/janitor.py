"""Cleans up after an embedded Ray, even when its driver is killed: Ray's agents would stay for a minute, and its
folder for good. The driver writes process ids to this script's input, and the script acts when that input ends."""

import shutil
import sys
from contextlib import suppress

import psutil


def main(folder: str) -> None:
    processes = []
    for line in sys.stdin:
        with suppress(psutil.Error):
            processes.append(psutil.Process(int(line)))  # which notes its start, so a reused id is not mistaken for it
    for process in processes:
        with suppress(psutil.Error):
            process.kill()
    shutil.rmtree(folder, ignore_errors=True)


if __name__ == "__main__":
    main(sys.argv[1])
