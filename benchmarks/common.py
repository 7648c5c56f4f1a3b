"""What the benchmarks share: generated input, and a table row."""

import json
import multiprocessing
import os
import subprocess
import sys
import sysconfig
import tempfile
import time
from itertools import islice
from pathlib import Path

import numpy as np
from PIL import Image

from feedbench.actors.prepare import sample

ROOT = Path(__file__).parents[1]
WORK = Path(os.environ.get("BENCHMARK_DIR", f"{tempfile.gettempdir()}/feedbench-benchmarks"))
os.environ["PATH"] = f"{Path(sys.executable).parent}:{os.environ['PATH']}"


def row(*cells):
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)


def timed(action, *arguments, **settings):
    start = time.perf_counter()
    action(*arguments, **settings)
    return time.perf_counter() - start


def shell(*command, **how):
    return timed(subprocess.run, list(map(str, command)), check=True, capture_output=True, **how)


def tokenizer():
    """The built-in one, or a folder named by BENCHMARK_TOKENIZER."""
    if folder := os.environ.get("BENCHMARK_TOKENIZER"):
        return Path(folder)
    if not (folder := WORK / "tokenizer").exists():
        folder.mkdir(parents=True)
        sample.write_tokenizer(folder)
    return folder


def jsonl(megabytes):
    """Documents of about 3 KB, with a nested field beside the text."""
    if not (path := WORK / f"text-{megabytes}.jsonl").exists():
        WORK.mkdir(parents=True, exist_ok=True)
        lines = [
            json.dumps({"text": text, "meta": {"n": n}}) + "\n" for n, text in enumerate(sample.documents(3000, 600, 7))
        ]
        block = "".join(lines).encode()
        with path.open("wb") as file:
            while (room := megabytes * 10**6 - file.tell()) > 0:
                file.write(block[: block.find(b"\n", room) + 1 or None])
    return path


def source_code(count):
    """Text that was not made for the benchmark: the installed packages' Python files, in pieces of 3,000 letters."""
    if not (path := WORK / f"code-{count}.jsonl").exists():
        files = sorted(Path(sysconfig.get_path("purelib")).rglob("*.py"))
        texts = (file.read_text(errors="replace") for file in files)
        pieces = (text[start : start + 3000] for text in texts for start in range(0, len(text), 3000))
        path.write_text("".join(json.dumps({"text": piece}) + "\n" for piece in islice(pieces, count)))
    return path


def pictures(count, height=480, width=640):
    """By default JPEGs of about 100 KB, in 10 class folders, with captions."""
    if not (folder := WORK / f"pictures-{count}-{width}").exists():
        distinct = [sample.picture(seed, height, width) for seed in range(200)]
        for number in range(count):
            (path := folder / f"class{number % 10}/{number:07d}.jpg").parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(distinct[number % 200])
            path.with_suffix(".txt").write_text(f"picture number {number}")
    return folder


def photos(count, height=375, width=500, kilobytes=100):
    """Like `pictures`, at the JPEG quality that gives this size. ImageNet's are about 500 x 375 and 100 KB."""
    import simplejpeg

    if not (folder := WORK / f"photos-{count}-{width}").exists():
        pixels = [simplejpeg.decode_jpeg(sample.picture(seed, height, width)) for seed in range(40)]
        if width > 1000:  # a camera's grain is coarser than its pixels
            small = (simplejpeg.decode_jpeg(sample.picture(seed, height // 3, width // 3)) for seed in range(40))
            pixels = [np.asarray(Image.fromarray(each).resize((width, height))) for each in small]

        def encoded(each, quality):
            return simplejpeg.encode_jpeg(each, quality, colorsubsampling="420")

        quality = min(range(30, 101), key=lambda each: abs(len(encoded(pixels[0], each)) - 1000 * kilobytes))
        distinct = [encoded(each, quality) for each in pixels]
        for number in range(count):
            (path := folder / f"class{number % 10}/{number:07d}.jpg").parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(distinct[number // 10 % 40])
    return folder


def main(parts):
    """Runs the parts named on the command line, or all."""
    multiprocessing.set_start_method("fork")
    WORK.mkdir(parents=True, exist_ok=True)
    os.chdir(WORK)
    for part in parts:
        if part.__name__ in sys.argv[1:] or not sys.argv[1:]:
            print(f"\n{part.__name__}: {part.__doc__}", flush=True)
            part()
