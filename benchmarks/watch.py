"""`feedbench watch` against the truth: python -m benchmarks.watch [stall] [stages] [cost] [gpu]"""

import json
import os
import statistics
import subprocess
import sys
import time
from pathlib import Path

from benchmarks.common import main, pictures, row

SCRIPTS = Path(__file__).with_name("scripts")
PYTHON = os.environ.get("BENCHMARK_PYTHON", sys.executable)  # of the script, which may have another torch
WATCH = sys.executable, "-m", "feedbench", "watch"


def watched(flags, ranks=1):
    """The training loader's cell, and the script's own account."""
    launcher = ["-m", "torch.distributed.run", "--standalone", f"--nproc-per-node={ranks}"] * (ranks > 1)
    command = *WATCH, "--json", "--", PYTHON, *launcher, SCRIPTS / "paced.py", *flags.split()
    answer = subprocess.run(command, capture_output=True, text=True)
    assert not answer.returncode, answer.stderr
    return json.loads(answer.stdout)["cells"][0], json.loads(Path("truth.json").read_text())


def _stalls(cases):
    row("script", "ranks", "true stall %", "watched", "bound by", "first change")
    for flags, ranks in cases:
        cell, truth = watched(flags, ranks)
        first = cell["changes"][0]["kind"] if cell["changes"] else "-"
        row(
            flags, ranks, f"{truth['stall']:.1f}", f"{cell['data_stall_pct']:.1f}", cell["diagnosis"]["bound_by"], first
        )


def stall():
    """Scripts of known pace."""
    _stalls(
        [
            ("--step-ms 40 --sample-ms 0.5", 1),
            ("--step-ms 20 --sample-ms 2", 1),
            ("--step-ms 20 --sample-ms 1 --workers 0", 1),
            ("--step-ms 5 --sample-ms 4 --workers 2 --start spawn", 1),
            ("--step-ms 20 --burst-ms 120 --samples 2000", 1),
            ("--step-ms 20 --start-ms 400 --epochs 3", 1),
            ("--step-ms 20 --sample-ms 3 --slow-rank 1 --samples 1280 --sync", 2),
            ("--step-ms 20 --burst-ms 120 --samples 4000 --sync", 2),
        ]
    )


def stages():
    """A planted function's share, with as many workers as cores and with more."""
    row("planted", "workers", "named first", "true share %", "watched")
    for planted in "sleeps", "loops", "multiplies", "sorts":
        for workers in 0, 2, 4:
            cell, truth = watched(f"--planted {planted} --workers {workers} --samples 3200")
            found = cell["diagnosis"]["stages"]
            of_samples = sum(each["share"] for each in found if each["name"] in (planted, "others"))
            row(
                planted,
                workers,
                found[0]["name"],
                f"{truth['share']:.1f}",
                f"{100 * found[0]['share'] / of_samples:.1f}",
            )


def cost():
    """The loop's own time and the whole command's, with and without, in alternating pairs."""
    row("script", "samples/s", "cost %, median", "quartiles", "added to the command, s")
    photos = pictures(320, 375, 500)
    for kind, step, samples, pairs in (
        ("rows", 0.00056, 200_000, 5),
        ("stream", 0.0006, 200_000, 5),
        (photos, 0.25, 640, 5),
    ):
        costs, added, plain = [], [], []
        for pair in range(pairs):
            loop, rest = {}, {}
            for prefix in ((), (*WATCH, "--"))[:: 1 if pair % 2 else -1]:
                began = time.perf_counter()
                output = subprocess.check_output([*prefix, sys.executable, SCRIPTS / "plain.py", kind, str(step)])
                loop[bool(prefix)] = float(output.split()[0])
                rest[bool(prefix)] = time.perf_counter() - began - loop[bool(prefix)]
            costs.append(100 * (loop[True] / loop[False] - 1))
            added.append(rest[True] - rest[False])
            plain.append(samples / loop[False])
        low, middle, high = (f"{each:.1f}" for each in statistics.quantiles(costs))
        row(
            Path(kind).name,
            f"{statistics.median(plain):,.0f}",
            middle,
            f"{low} to {high}",
            f"{statistics.median(added):.1f}",
        )


def gpu():
    """The same on a GPU, whose steps are queued. With --sync the script waits for each."""
    loaders = "--sample-ms 0.5", "--sample-ms 1.5 --workers 0", "--sample-ms 4", "--sample-ms 1.5 --workers 0 --sync"
    _stalls((f"--gpu --step-ms 40 --samples 1280 {each}", 1) for each in loaders)


if __name__ == "__main__":
    main([stall, stages, cost, gpu])
