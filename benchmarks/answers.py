"""Is an answer from windows right, and as quick on any size of data?

python -m benchmarks.answers [local delayed decoding sizes demo]
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

import numpy as np

import feedbench
from benchmarks.common import ROOT, WORK, main, pictures, row, tokenizer
from feedbench.actors.contracts import storage
from feedbench.actors.contracts.names import FORMATS
from feedbench.actors.contracts.record import load_trial
from feedbench.actors.loaders import BUILT_IN
from feedbench.actors.prepare import sample

_LOADERS = [name for name in BUILT_IN if name not in ("memmap", "grain", "spdl")]
_SAMPLES = 50_000
_WAITS = f"{ROOT}/benchmarks/known.py:waits"


def _photos(name, *shape):
    return feedbench.prepare(modality="images", input=pictures(*shape), output_dir=name, formats=FORMATS, shards=160)


def _projection(data_dir, loaders, samples, **settings):
    """Windows of 1.5 s or more, before and after one whole epoch."""
    usual = {"data_dir": data_dir, "loader": loaders, "num_workers": 1, "step": "none", "repeats": 1} | settings
    runs = [feedbench.run(**usual, **how) for how in ({"time_budget": 1}, {"epochs": 1}, {"time_budget": 1})]
    for before, whole, after in zip(*(run.cells for run in runs), strict=True):
        errors = [window["epoch_seconds"] / whole["epoch_seconds"] - 1 for window in (before, after)]
        share = median(window["epochs"][0]["delivered"] / samples for window in (before, after))
        periods = np.diff(load_trial(runs[1].folder, f"{whole['name']}-r0").ranks[0].epochs[0].finished)
        tenths = [tenth.mean() / periods.mean() - 1 for tenth in np.array_split(periods, 10)[1:-1]]
        figures = *(f"{error:+.1%}" for error in errors), f"{share:.0%}", f"{min(tenths):+.0%} to {max(tenths):+.0%}"
        row(whole["loader"], f"{whole['epoch_seconds']:.1f} s", *figures)


def local():
    """1 ms a photo: a whole epoch; two windows' errors; the share that they read; the epoch's own tenths against it"""
    _photos("small-photos", _SAMPLES, 240, 320)
    _projection("small-photos", _LOADERS, _SAMPLES, transform=_WAITS)


def delayed():
    """the same from SeaweedFS, with 30 ms before each answer"""
    sys.path.insert(0, str(ROOT / "tests"))
    from s3_store import PRIVATE, far_away, pointed_at, s3_store, upload

    data = _photos("small-photos", _SAMPLES, 240, 320)
    remote = {name: spec.format for name, spec in BUILT_IN.items() if not spec.local_only}
    with tempfile.TemporaryDirectory(dir=WORK) as folder, s3_store(Path(folder), volumes=200) as store:
        for name in set(remote.values()):
            upload(data.path(name), f"{PRIVATE}/photos/images/{name}")
        storage.write(f"{PRIVATE}/photos/images/manifest.json", Path(data.folder, "manifest.json").read_bytes())
        with far_away(store) as port, pointed_at(port):
            _projection(f"{PRIVATE}/photos", list(remote), _SAMPLES, transform=_WAITS)


def decoding():
    """as local, on 20,000 larger photos with the shared transform"""
    _photos("photos", 20_000)
    _projection("photos", _LOADERS, 20_000)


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
    main([local, delayed, decoding, sizes, demo])
