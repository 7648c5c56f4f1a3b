"""Is an answer from windows right, and as quick on any size of data?

python -m benchmarks.answers [local delayed sizes demo]
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

import feedbench
from benchmarks.common import ROOT, WORK, main, pictures, row, tokenizer
from feedbench.actors.contracts import storage
from feedbench.actors.contracts.names import FORMATS
from feedbench.actors.loaders import BUILT_IN
from feedbench.actors.prepare import sample


def _photos():
    return feedbench.prepare(
        modality="images", input=pictures(20_000), output_dir="photos", formats=FORMATS, shards=160
    )


def _projection(data_dir, loaders):
    """Windows of 1.5 s or more, before and after one whole epoch."""
    usual = {"data_dir": data_dir, "loader": loaders, "num_workers": 1, "step": "none", "repeats": 1}
    runs = [feedbench.run(**usual, **how).cells for how in ({"time_budget": 1}, {"epochs": 1}, {"time_budget": 1})]
    for before, whole, after in zip(*runs, strict=True):
        errors = [window["epoch_seconds"] / whole["epoch_seconds"] - 1 for window in (before, after)]
        share = median(window["epochs"][0]["delivered"] / 20_000 for window in (before, after))
        row(whole["loader"], f"{whole['epoch_seconds']:.1f} s", *(f"{error:+.1%}" for error in errors), f"{share:.0%}")


def local():
    """20,000 photos, 1 worker: a whole epoch; the error of two windows' projections; the share that a window read"""
    _photos()
    _projection("photos", list(BUILT_IN))


def delayed():
    """the same from SeaweedFS, with 30 ms before each answer"""
    sys.path.insert(0, str(ROOT / "tests"))
    from s3_store import PRIVATE, far_away, pointed_at, s3_store, upload

    data, remote = _photos(), {name: spec.format for name, spec in BUILT_IN.items() if not spec.local_only}
    with tempfile.TemporaryDirectory(dir=WORK) as folder, s3_store(Path(folder)) as store:
        for name in set(remote.values()):
            upload(data.path(name), f"{PRIVATE}/photos/images/{name}")
        storage.write(f"{PRIVATE}/photos/images/manifest.json", Path(data.folder, "manifest.json").read_bytes())
        with far_away(store) as port, pointed_at(port):
            _projection(f"{PRIVATE}/photos", list(remote))


def _answer(*flags):
    """The first recommendations, the seconds until a leader was named, and those until the command ended."""
    began, led = time.perf_counter(), None
    command = ["feedbench", "run", *flags, "--json"]
    with open("answer.json", "w+") as out:
        with subprocess.Popen(command, stdout=out, stderr=subprocess.PIPE, text=True) as process:
            for line in process.stderr:
                led = led or (" leads, at " in line and time.perf_counter() - began)
        out.seek(0)
        seconds = time.perf_counter() - began
        return [each for each in json.load(out)["recommendations"] if each["overall"]], led or seconds, seconds


def sizes():
    """the default run on short texts, under sleep:10: seconds to the answer, and to the end of the winner's audit"""
    block = "".join(json.dumps({"text": text}) + "\n" for text in sample.documents(5000, 12))
    for copies in (1, 1000):
        if not os.path.exists(source := f"short-{copies}.jsonl"):
            Path(source).write_text(block * copies)
        formats = "parquet", "webdataset", "mds"
        feedbench.prepare(input=source, output_dir=f"short-{copies}", tokenizer=tokenizer(), formats=formats)
        (advice,), led, seconds = _answer("--data-dir", f"short-{copies}", "--step", "sleep:10", "--stored-shuffled")
        row(f"{5000 * copies:,}", f"{led:.0f} s", f"{seconds:.0f} s", advice["loader"], advice["sure"])


def demo():
    """five runs of `make demo`: each data set's loader, and whether it is sure"""
    (WORK / "demo").mkdir(exist_ok=True)
    os.chdir(WORK / "demo")
    for _ in range(5):
        advice, _, seconds = _answer("--dataset", "text", "images", "--time-budget", "2m")
        row(*(f"{each['loader']}, {'sure' if each['sure'] else 'cannot tell'}" for each in advice), f"{seconds:.0f} s")


if __name__ == "__main__":
    main([local, delayed, sizes, demo])
