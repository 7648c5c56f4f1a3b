"""Are the clocks true, and what does measuring cost?

python -m benchmarks.harness [ids clocks overhead trials flat audit report cluster]
"""

import json
import resource
import shutil
import subprocess
import sys
import time
from pathlib import Path
from statistics import median

import numpy as np
import psutil

import feedbench
from benchmarks.common import ROOT, WORK, jsonl, main, row, shell, timed, tokenizer
from benchmarks.local_cluster import LocalCluster

KNOWN = ROOT / "benchmarks/known.py"
_BARE = """
import sys, time, torch
from benchmarks.known import working
torch.set_num_threads(1)
samples, *settings = map(int, sys.argv[1:])
loader, start = working(samples, *settings), time.perf_counter()
for epoch in range(2):
    for batch in loader:
        pass
print(2 * samples / (time.perf_counter() - start))
"""


def clocks():
    """a loader of known pace under sleep:10, against arithmetic"""
    settings = {"samples": 3200, "batch_size": 16, "num_workers": 0, "epochs": 1, "repeats": 1, "step": "sleep:10"}
    options = {"samples": 3200, "ms": [2, 10]}
    for cell in feedbench.run(
        loader=[f"{KNOWN}:paced", f"{KNOWN}:one_slow"], ranks=[1, 2], options=options, **settings
    ).cells:
        if cell["ranks"] == 2 or "paced" in cell["loader"]:
            ms = cell["options"]["ms"]
            rate, stall = 16_000 * cell["ranks"] / (ms + 10), 100 * ms / (ms + 10)
            row(
                cell["name"],
                f"{cell['samples_per_sec'] / rate - 1:+.1%}",
                f"{cell['data_stall_pct'] - stall:+.1f} points",
            )


def overhead():
    """`run`, with its samplers and ids, against a bare loop in a fresh process with no Ray running"""
    for size, workers, hashed in ((64, 0, 360_000), (256, 2, 2_400_000)):
        samples = 100_000

        def bare(samples=samples, settings=(size, hashed, workers)):
            command = [sys.executable, "-c", _BARE, *map(str, (samples, *settings))]
            return [float(subprocess.check_output(command, cwd=ROOT)) for _ in range(2)]

        before = bare()
        options = {"samples": samples, "hashed": hashed}
        settings = {
            "batch_size": size,
            "num_workers": workers,
            "epochs": 2,
            "repeats": 5,
            "step": "none",
            "shuffle": False,
        }
        measured = feedbench.run(loader=f"{KNOWN}:work", samples=samples, options=options, **settings).cells[0][
            "samples_per_sec"
        ]
        plain = median(before + bare())
        row(
            f"batch {size}, {workers} workers",
            f"{plain:,.0f}/s bare",
            f"{measured:,.0f}/s",
            f"{1 - measured / plain:.1%}",
        )


def _job(**settings):
    job = {"loader": f"{KNOWN}:rows", "samples": 64, "batch_size": 8, "num_workers": 0, "epochs": 1, "step": "none"}
    Path("job.yaml").write_text(json.dumps(job | {"options": {"samples": 64}} | settings))
    return "job.yaml"


def _progress(*command, **how):
    """The time, and the driver's memory, at each finished trial."""
    with subprocess.Popen(
        list(map(str, command)), stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True, **how
    ) as driver:
        memory = psutil.Process(driver.pid).memory_info
        return np.array([(time.time(), memory().rss) for line in driver.stderr if line.startswith("[")])


def trials():
    """one more trial against torchrun, a dead rank, the smoke test, and --help"""
    torchrun = median(shell("torchrun", "--nproc-per-node=2", "--master-addr=127.0.0.1", KNOWN) for _ in range(3))
    each = np.diff(_progress("feedbench", "run", _job(ranks=2, repeats=21))[:, 0]).mean()
    row("one more trial, 2 ranks", f"{each:.2f} s", f"torchrun {torchrun:.2f} s", f"{torchrun / each:.1f}x")
    reported = _progress("feedbench", "run", _job(loader=f"{KNOWN}:dies", ranks=2, repeats=1))[0, 0]
    row("a dead rank is reported after", f"{reported - json.loads(Path('died').read_text()):.2f} s")
    times = []
    for _ in range(3):
        shutil.rmtree(folder := WORK / "smoke", ignore_errors=True)
        folder.mkdir()
        times.append(shell("feedbench", "run", "--smoke-test", cwd=folder))
    row("the smoke test, from an empty folder", f"{median(times):.1f} s")
    row("--help", f"{median(shell('feedbench', '--help') for _ in range(5)):.2f} s")


def flat():
    """500 trials: the first hundred against the last"""
    seen = _progress("feedbench", "run", _job(repeats=500))
    for name, part in (("1 to 100", seen[:100]), ("401 to 500", seen[400:])):
        row(name, f"{np.diff(part[:, 0]).mean():.2f} s a trial", f"driver {part[-1, 1] / 1e6:.0f} MB")


def audit():
    """one cell of 10,000 samples with 2 ranks and 4 workers, from the shell"""
    feedbench.prepare(input=jsonl(100), limit=10_000, tokenizer=tokenizer(), output_dir="audited")
    for loader in ("webdataset", "streaming", "hf", "hf-map", "litdata", "arrow", "ray"):
        row(loader, f"{shell('feedbench', 'audit', '--loader', loader, '--ranks', 2, '--data-dir', 'audited'):.1f} s")


def _support():
    sys.path.insert(0, str(ROOT / "tests"))
    import support

    return support


def ids():
    """the audit of one epoch on 8 ranks with a thousand planted duplicates; memory is this process's peak"""
    from feedbench.analysis.audit.audit import audit

    support = _support()
    for count in (10**7, 10**8):
        np.random.default_rng(0).shuffle(order := np.arange(count, dtype=np.int32))
        order[:1000] = order[-1000:]
        batches = count // 8 // 50
        facts = {"sizes": np.full(batches, 50, np.int32), "workers": np.zeros(batches, np.int16)}
        ranks = [
            support.rank_of([support.epoch_of([[0]]).model_copy(update=facts | {"ids": mine})], n)
            for n, mine in enumerate(np.split(order, 8))
        ]
        seconds = timed(audit, ranks, count, own_data=False)
        row(f"{count:,} ids", f"{seconds:.1f} s", f"{resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6:.2f} GB")


def report():
    """`report --html` on 1,000 trials of 3 epochs of 200 batches"""
    from feedbench.actors.contracts.record import NodeRecord
    from feedbench.actors.metrics.host import read_host

    support, readings = _support(), [read_host([]) for _ in range(60)]
    nodes = [NodeRecord(hardware=support.hardware(), readings=readings)]
    cells = [support.cell_of(f"loader{n % 10}", (32, 64)[n // 10 % 2], n // 20) for n in range(200)]
    records = [
        support.record_of(c, 1000 + n + r, r, batches=200, epochs=3, nodes=nodes)
        for n, c in enumerate(cells)
        for r in range(5)
    ]
    folder = support.save_run("thousand", records)
    row(
        f"{shell('feedbench', 'report', folder, '--html', 'page.html'):.1f} s",
        f"{Path('page.html').stat().st_size / 1e6:.1f} MB",
    )


def cluster():
    """trials of 3 s under sleep:50 on 1 node and on 3, once the nodes have started"""
    from feedbench.actors.contracts.record import finished_trials, load_trial

    with LocalCluster("--num-cpus=0", "--include-dashboard=false") as started:
        for number in (2, 4, 5):
            started.add(f"127.0.0.{number}", "--num-cpus=1")
        rates = []
        for nodes, repeats in ((1, 4), (3, 15)):
            job = _job(samples=480, options={"samples": 480}, step="sleep:50", repeats=repeats, nodes=nodes)
            shell("feedbench", "run", job, env=started.env | {"RAY_ADDRESS": started.address})
            folder, starts = feedbench.report().folder, {}
            for record in (load_trial(folder, name) for name in finished_trials(folder)):
                starts.setdefault(record.nodes[0].hardware.address, []).append(record.ranks[0].epochs[0].started)
            # From the first trial that began once all nodes were at work.
            every = sorted(time for times in starts.values() for time in times)
            steady = every[every.index(max(map(min, starts.values()))) :]
            whole_rounds = (len(steady) - 1) // nodes * nodes
            rates.append(60 * whole_rounds / (steady[whole_rounds] - steady[0]))
        row(f"1 node {rates[0]:.1f} trials a minute", f"3 nodes {rates[1]:.1f}", f"{rates[1] / rates[0]:.2f}x")


if __name__ == "__main__":
    main([ids, clocks, overhead, trials, flat, audit, report, cluster])
