"""Every command from start to exit, Ray's start and end included.

python -m benchmarks.commands [interfaces images features start]
"""

import json
import os
import shutil
import sys
import tempfile
from pathlib import Path
from statistics import median

import feedbench
from benchmarks.common import ROOT, WORK, main, pictures, row, shell, source_code, timed, tokenizer
from benchmarks.local_cluster import LocalCluster

COMMANDS = ("prepare", "run", "audit", "tune", "report", "compare", "doctor")


def _calls(source, modality="text"):
    """Each command's arguments and settings, in an order in which each finds what it needs."""
    shutil.rmtree(folder := WORK / "commands", ignore_errors=True)
    data, results = str(folder / "data"), str(folder / "run")
    grid = {"data_dir": data, "step": "none", "epochs": 1, "repeats": 1}
    prepare = {"input": str(source), "modality": modality, "tokenizer": str(tokenizer()), "output_dir": data}
    return {
        "prepare": ([], prepare),
        "run": ([], grid | {"output_dir": results}),
        "audit": ([], {"data_dir": data, "output_dir": str(folder / "audit")}),
        "tune": ([], grid | {"output_dir": str(folder / "tune"), "loader": ["webdataset", "hf-map"]}),
        "report": ([results], {"html": str(folder / "page.html")}),
        "compare": ([results, results], {}),
        "doctor": ([], {"data_dir": data}),
    }


def _words(command, arguments, settings):
    words = ["feedbench", command, *arguments]
    for name, value in settings.items():
        values = value if isinstance(value, list) else [] if value is True else [value]
        words += ["--" + name.replace("_", "-"), *values]
    return words


def _from_shell(*call):
    return shell(*_words(*call))


def _from_job_file(command, _, settings):
    if command in ("run", "audit", "tune"):
        Path("job.yaml").write_text(json.dumps(settings))
        return shell("feedbench", command, "job.yaml")


def _from_python(command, arguments, settings):
    return shell(sys.executable, "-c", f"import feedbench; feedbench.{command}(*{arguments}, **{settings})")


def _show(name, way, calls):
    times = [way(command, *calls[command]) for command in COMMANDS]
    row(name, *("" if seconds is None else f"{seconds:.1f}" for seconds in times))


def interfaces():
    """seconds on 2,500 documents and on 25,000, by interface. The submitted jobs find their cluster running"""
    row("", *COMMANDS)
    for count in (2500, 25_000):
        _show(f"Python, {count:,}", _from_python, _calls(source_code(count)))
        _show(f"shell, {count:,}", _from_shell, calls := _calls(source_code(count)))
        _show(f"job file, {count:,}", _from_job_file, calls)
    with LocalCluster() as cluster:

        def submit(*words):
            job = cluster.submit(*words, folder=ROOT / "jobs")
            log, _ = job.communicate()
            assert not job.returncode, log

        _show("ray job submit, 2,500", lambda *call: timed(submit, *_words(*call)), _calls(source_code(2500)))
        row("submitting `true`", f"{timed(submit, 'true'):.1f}")


def images():
    """seconds from the shell, on 700 pictures of 300 x 200 and on 7,000"""
    row("", *COMMANDS)
    for count in (700, 7000):
        _show(f"{count:,}", _from_shell, _calls(pictures(count, 200, 300), "images"))


def _features(texts, photos):
    """On what a user has already: a script and shards."""
    shutil.rmtree(folder := WORK / "features", ignore_errors=True)
    settings = {"tokenizer": tokenizer(), "formats": "parquet", "output_dir": folder}
    shards = {"input": feedbench.prepare(input=source_code(texts), **settings).path("parquet")}
    shards |= {"tokenizer": str(tokenizer()), "loader": ["hf", "hf-map"]}
    script = {"script": f"{ROOT}/benchmarks/scripts/photos.py --data {pictures(photos, 200, 300)}"}
    windows = {"step": "sleep:5", "time_budget": 60}
    return {
        "audit --input": ("audit", shards),
        "audit --check-resume": ("audit", shards | {"check_resume": True}),
        "run --input": ("run", shards | windows),
        "audit --script": ("audit", script),
        "run --script": ("run", script | windows),
        "tune --script": ("tune", script | windows),
    }


def features():
    """seconds from the shell, a job file and Python: on 2,500 texts or 700 pictures, and on ten times as many"""
    for size in (1, 10):
        for name, (command, settings) in _features(2500 * size, 700 * size).items():
            ways = _from_shell, _from_job_file, _from_python
            row(name, f"{size}x", *(f"{way(command, [], settings):.1f}" for way in ways))


def start():
    """the smoke test from an empty folder, in turns with the feedbench that BENCHMARK_OTHER names"""
    programs, pairs = ("feedbench", os.environ["BENCHMARK_OTHER"]), []
    for _ in range(6):
        with tempfile.TemporaryDirectory() as first, tempfile.TemporaryDirectory() as second:
            pairs.append(
                [shell(each, "run", "--smoke-test", cwd=at) for each, at in zip(programs, (first, second), strict=True)]
            )
    ours, theirs = map(median, zip(*pairs[1:], strict=True))
    row(f"{ours:.1f} s", f"{theirs:.1f} s", f"{ours / theirs:.0%}")


if __name__ == "__main__":
    main([interfaces, images, features, start])
