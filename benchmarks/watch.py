"""`feedbench watch` against the truth: python -m benchmarks.watch [stall] [stages] [cost] [advice] [gpu]"""

import json
import os
import re
import shutil
import statistics
import subprocess
import sys
import time
from pathlib import Path

import feedbench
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
    row("script", "batch", "samples/s", "cost %, median", "quartiles", "added to the command, s")
    photos = pictures(320, 375, 500)
    for kind, batch, step, samples, pairs in (
        ("rows", 256, 0.00245, 800_000, 3),
        ("stream", 256, 0.0025, 800_000, 3),
        ("rows", 64, 0.00056, 800_000, 3),
        (photos, 32, 0.25, 640, 5),
    ):
        costs, added, plain = [], [], []
        for pair in range(pairs):
            loop, rest = {}, {}
            for prefix in ((), (*WATCH, "--"))[:: 1 if pair % 2 else -1]:
                began = time.perf_counter()
                output = subprocess.check_output(
                    [*prefix, sys.executable, SCRIPTS / "plain.py", kind, str(step), str(batch)]
                )
                loop[bool(prefix)] = float(output.split()[0])
                rest[bool(prefix)] = time.perf_counter() - began - loop[bool(prefix)]
            costs.append(100 * (loop[True] / loop[False] - 1))
            added.append(rest[True] - rest[False])
            plain.append(samples / loop[False])
        low, middle, high = (f"{each:.1f}" for each in statistics.quantiles(costs))
        row(
            Path(kind).name,
            batch,
            f"{statistics.median(plain):,.0f}",
            middle,
            f"{low} to {high}",
            f"{statistics.median(added):.1f}",
        )


def with_lines(source, lines):
    """A script with the lines that `tune` gave, put where a user would put them."""

    def in_the_call(call):
        indent, rest, dataset = call[1], call[0].lstrip(" "), call[2]
        made = re.search(r"(?s)is made:\n(.*)\n# In the loop", lines)[1].replace("dataset", dataset).splitlines()
        settings = "".join(f", {each}" for each in re.findall(r'(?m)^(\w+=[\w"]+),', lines))
        return (
            "".join(f"{indent}{line}\n" for line in ["global recipe"] * bool(indent) + made)
            + indent
            + rest[:-1]
            + settings
            + ")"
        )

    source = re.sub(r"(?m)^( *).*DataLoader\((\w+),.*\)$", in_the_call, source)
    return re.sub(r"(?m)^( *)for (\w+), \w+ in loader:$", r"\g<0>\n\1    \2 = recipe.finish(\2)", source)


def advice():
    """What `tune --script` promises at one worker, against the edited script. BENCHMARK_SCRIPT names another."""
    script = Path(os.environ.get("BENCHMARK_SCRIPT", SCRIPTS / "photos.py"))
    script = Path(shutil.copytree(script.parent, "script", dirs_exist_ok=True), script.name)
    flags = "--data", str(pictures(1500, 375, 500)), "--step-ms", "5"
    results = feedbench.tune(script=" ".join([str(script), *flags]), step="sleep:5", num_workers=1, time_budget=150)
    print(lines := results.advice[0].lines)
    (edited := script.with_name("edited.py")).write_text(with_lines(script.read_text(), lines))

    def rate(file):
        launcher = sys.executable, "-m", "torch.distributed.run", "--standalone"
        output = subprocess.check_output(
            [*launcher, file, *flags], text=True, env=os.environ | {"OMP_NUM_THREADS": "1"}
        )
        return statistics.harmonic_mean(map(float, re.findall(r"(\d+) img/s", output)))

    row("as it is, samples/s", "with the lines", "ratio")
    for before, after in ((rate(script), rate(edited)) for _ in range(3)):
        row(f"{before:.0f}", f"{after:.0f}", f"{after / before:.2f}")


def gpu():
    """The same on a GPU, whose steps are queued. With --sync the script waits for each."""
    loaders = "--sample-ms 0.5", "--sample-ms 1.5 --workers 0", "--sample-ms 4", "--sample-ms 1.5 --workers 0 --sync"
    _stalls((f"--gpu --step-ms 40 --samples 1280 {each}", 1) for each in loaders)


if __name__ == "__main__":
    main([stall, stages, cost, advice, gpu])
