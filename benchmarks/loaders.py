"""The transforms and the loaders, side by side, measured by `feedbench run --step none`.

python -m benchmarks.loaders [transforms threads quickstarts recipe scripts grid]
"""

import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from statistics import median
from unittest import mock

import feedbench
from benchmarks.common import ROOT, jsonl, main, pictures, row, shell, source_code, timed, tokenizer
from feedbench.actors.contracts.record import finished_trials, load_trial

QUICK = ROOT / "benchmarks/quickstarts.py"
RIVALS = {
    "webdataset": "webdataset",
    "streaming": "mosaic",
    "ray": "ray_data",
    "hf": "hf",
    "hf-map": "hf_map",
    "litdata": "lit",
}
EVERY = [*RIVALS, "arrow"]


def _data(name):
    sources = {
        "text": lambda: {"input": jsonl(50)},
        "long": lambda: {"input": jsonl(120)},
        "large": lambda: {"input": pictures(3000), "modality": "images"},
    }
    feedbench.prepare(output_dir=name, tokenizer=tokenizer(), **sources[name]())
    return name


def _best(data, loaders, **settings):
    """Each loader's rate at its best number of workers: the median of its repeats."""
    usual = {"epochs": 2, "repeats": 3, "step": "none", "num_workers": 2}
    best = {}
    for cell in feedbench.run(loader=loaders, data_dir=_data(data), **usual | settings).cells:
        assert cell["verdict"] != "fail" and not cell["error"], cell
        best[cell["loader"]] = max(best.get(cell["loader"], 0), cell["samples_per_sec"])
    return best


def _show(name, best):
    other = max(rate for loader, rate in best.items() if loader in RIVALS)
    row(name, *(f"{best[loader]:,.0f}" if loader in best else "" for loader in EVERY), f"{best['arrow'] / other:.2f}x")


def _in_turns(samples, rounds, *actions):
    """Each action's samples a second, from its median round."""
    seconds = [[timed(action) for action in actions] for _ in range(rounds)]
    return [samples / median(times) for times in zip(*seconds, strict=True)]


def transforms():
    """one core, samples in memory"""
    import torch
    from tokenizers import Tokenizer

    from benchmarks.quickstarts import recipe as on_pillow
    from feedbench.actors.modalities.images import ImagePipeline
    from feedbench.actors.modalities.text import TextPipeline

    def rates(samples, *functions):
        passes = [lambda f=f: [f(sample) and 0 for sample in samples] for f in functions]
        ours, theirs = _in_turns(len(samples), 3, *passes)
        return f"{ours:,.0f}/s", f"{theirs:,.0f}/s", f"{ours / theirs:.2f}x"

    torch.set_num_threads(1)
    files = sorted(pictures(3000).glob("*/*.jpg"))[::10]
    samples = [{"id": 0, "label": 0, "image": file.read_bytes()} for file in files]
    row("images, against torchvision's PIL recipe", *rates(samples, ImagePipeline().transform, on_pillow))
    whole = Tokenizer.from_file(file := str(tokenizer() / "tokenizer.json"))
    whole.enable_truncation(128)
    for path in (jsonl(50), source_code(30_000)):
        samples = [json.loads(line) | {"id": 0} for line in path.read_text().splitlines()[::30]]
        row(
            f"{path.name}, against truncation=True",
            *rates(samples, TextPipeline(file, 0, 128).transform, lambda s: whole.encode(s["text"])),
        )


def threads():
    """the image transform on batches in memory: two threads against two worker processes"""
    import torch
    from torch.utils.data import DataLoader

    from feedbench.actors.modalities.images import ImagePipeline

    torch.set_num_threads(1)
    transform = ImagePipeline().arrays
    for name, folder in (("large", pictures(3000)), ("small", pictures(10_000, 64, 64))):
        images = [file.read_bytes() for file in sorted(folder.glob("*/*.jpg"))[:2560]]
        batches = [{"id": range(64), "label": range(64), "image": images[n : n + 64]} for n in range(0, 2560, 64)]
        workers = DataLoader(
            batches, None, num_workers=2, collate_fn=lambda b: len(transform(b)), persistent_workers=True
        )
        with ThreadPoolExecutor(2) as pool:
            forked, threaded = _in_turns(
                len(images),
                5,
                lambda workers=workers: sum(workers),
                lambda pool=pool, batches=batches: sum(map(len, pool.map(transform, batches))),
            )
        row(name, f"processes {forked:,.0f}/s", f"threads {threaded:,.0f}/s", f"{threaded / forked:.2f}x")


def quickstarts():
    """text and large JPEGs: each built-in against its library's quick-start"""
    for data in ("text", "large"):
        best = _best(data, [*RIVALS, *(f"{QUICK}:{name}" for name in RIVALS.values())], epochs=1)
        row(data, *(f"{best[loader] / best[f'{QUICK}:{name}']:.2f}x" for loader, name in RIVALS.items()))


def recipe():
    """100 KB JPEGs: every library on torchvision's recipe, against arrow on the shared transform"""
    theirs = _best("large", list(RIVALS), transform=f"{QUICK}:recipe", epochs=1)
    _show("large", theirs | _best("large", "arrow", epochs=1))


def scripts():
    """text and large JPEGs: each exported script in a bare loop, right after each trial of its cell, from epoch 2 on"""
    from feedbench.orchestrator.sweep.run import Run

    ended = Run.ended

    def then_its_script(run, trial):  # the next trial waits for this, and Ray's processes are beside both
        trial = ended(run, trial)
        command = sys.executable, "-m", "benchmarks.exported", f"{run.folder}/{trial.cell.name}.py", "3"
        seconds = json.loads(subprocess.check_output(command, cwd=ROOT, env=environment, stderr=subprocess.DEVNULL))
        ratios[trial.cell.loader].append(sum(epoch["elapsed_sec"] for epoch in trial.epochs[1:]) / sum(seconds[1:]))
        return trial

    for data in ("text", "large"):
        ratios, environment = {loader: [] for loader in EVERY}, dict(os.environ)
        with mock.patch.object(Run, "ended", then_its_script):
            feedbench.run(loader=EVERY, data_dir=_data(data), epochs=3, repeats=5, step="none", num_workers=2)
        row(data, *(f"{median(each):.2f}x ({min(each):.2f} to {max(each):.2f})" for each in ratios.values()))


def grid():
    """three loaders x three batch sizes at about 10 s a trial: the share of the wall time that is on the clock"""
    for repeats in (3, 1):
        command = "run", "--data-dir", _data("long"), "--batch-size", 32, 64, 128, "--repeats", repeats
        seconds, folder = shell("feedbench", *command), feedbench.report().folder
        trials = [load_trial(folder, name) for name in finished_trials(folder)]
        measured = sum(epoch.finished[-1] for trial in trials for epoch in trial.ranks[0].epochs)
        share = f"{measured:.0f} of {seconds:.0f} s", f"{measured / seconds:.0%}"
        row(f"{repeats} repeats", f"{measured / len(trials):.1f} s a trial", *share)


if __name__ == "__main__":
    main([transforms, threads, quickstarts, recipe, scripts, grid])
