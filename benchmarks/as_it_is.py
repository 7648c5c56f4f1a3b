"""Users' data as it is, from the shell: python -m benchmarks.as_it_is [audit many containers shuffle]"""

import shutil
import subprocess
import sys
import time
import zipfile
from pathlib import Path
from statistics import median

import psutil

import feedbench
from benchmarks.common import jsonl, main, pictures, row, shell, source_code, tokenizer


def audit():
    """10,000 samples in place, on 2 ranks with 4 workers, for each loader"""
    folder = feedbench.prepare(input=source_code(10_000), tokenizer=tokenizer(), output_dir="in-place").folder
    formats = {"webdataset": "webdataset", "streaming": "mds", "litdata": "litdata"}
    for loader, format in (formats | dict.fromkeys(("hf", "hf-map", "ray"), "parquet")).items():
        row(
            loader,
            f"{shell('feedbench', 'audit', '--input', f'{folder}/{format}', '--loader', loader, '--ranks', 2):.1f} s",
        )


def many():
    """until the first speed is printed, on 10,000 shards of 20 samples"""
    settings = {"tokenizer": tokenizer(), "output_dir": "many", "shards": 10_000, "limit": 200_000}
    folder = feedbench.prepare(input=jsonl(1000), formats=["webdataset", "parquet", "mds"], **settings).folder
    for format in "webdataset", "mds", "parquet":
        words = "feedbench", "run", "--input", f"{folder}/{format}", "--step", "sleep:10", "--repeats", "1"
        began, seen = time.perf_counter(), []
        command = [*words, "--time-budget", "30s", "--tokenizer", tokenizer()]
        with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True) as process:
            for line in process.stdout:
                if line.startswith("[") and ("samples/s" in line or "failed" in line):
                    seen.append(f"{time.perf_counter() - began:.0f} s: {line.strip()}")
        row(format, *seen)


def _prepare(source, *flags):
    """Seconds, and the most memory that any one process of it held."""
    shutil.rmtree("prepared", ignore_errors=True)
    words = "prepare", "--input", source, "--output-dir", "prepared", "--tokenizer", tokenizer(), *flags
    began, most = time.perf_counter(), 0
    process = psutil.Popen([sys.executable, "-m", "feedbench", *map(str, words)], stderr=subprocess.DEVNULL)
    while process.poll() is None:
        try:
            most = max(most, *(each.memory_info().rss for each in (process, *process.children(recursive=True))))
        except psutil.Error:
            continue
        time.sleep(0.2)
    assert not process.returncode
    return time.perf_counter() - began, most


def _in_turns(name, usual, other, rounds=2):
    pairs = [(_prepare(*usual), _prepare(*other)) for _ in range(rounds)]
    seconds = (f"{median(pair[side][0] for pair in pairs):.1f} s" for side in (0, 1))
    row(name, *seconds, f"{median(b[0] / a[0] for a, b in pairs):.2f}x", f"{max(b[1] for _, b in pairs) / 1e6:.0f} MB")


def containers():
    """1 GB as JSONL or files, against a JSON array or a zip, in all five formats"""
    if not Path("photos.zip").exists():
        with jsonl(1000).open("rb") as lines, open("array.json", "wb") as array:
            array.writelines((b"," if number else b"[") + line.strip() for number, line in enumerate(lines))
            array.write(b"]")
        with zipfile.ZipFile("photos.zip", "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
            for path in pictures(10_000).rglob("*.jpg"):
                archive.write(path, path.relative_to(pictures(10_000)))
    _in_turns("JSON array", [jsonl(1000)], ["array.json"])
    _in_turns("zip", [pictures(10_000), "--modality", "images"], ["photos.zip", "--modality", "images"])


def shuffle():
    """the same gigabyte in stored order, and shuffled"""
    _in_turns("text", [jsonl(1000)], [jsonl(1000), "--shuffle"])
    images = pictures(10_000), "--modality", "images"
    _in_turns("image files", [*images, "--no-shuffle"], images)
    tars = feedbench.prepare(input=images[0], modality="images", formats="webdataset", output_dir="tars").path(
        "webdataset"
    )
    _in_turns("images in tars", [tars, *images[1:], "--no-shuffle"], [tars, *images[1:]])


if __name__ == "__main__":
    main([audit, many, containers, shuffle])
