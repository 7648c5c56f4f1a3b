"""The transforms and the loaders, side by side, measured by `feedbench run --step none`.

python -m benchmarks.loaders [transforms quickstarts tokens small large grid]
"""

import json
from statistics import median

import feedbench
from actors.contracts.record import finished_trials, load_trial
from benchmarks.common import ROOT, jsonl, main, pictures, row, shell, timed, tokenizer

QUICK = ROOT / "benchmarks/quickstarts.py"
RIVALS = {
    "webdataset": "webdataset",
    "streaming": "mosaic",
    "ray": "ray_data",
    "hf": "hf",
    "hf-map": "hf_map",
    "litdata": "lit",
}
FAST_AT_TOKENS = ["hf-map", "litdata", "arrow"]  # the others are several times slower than these
EVERY = [*RIVALS, "arrow"]


def _data(name):
    sources = {
        "text": lambda: {"input": jsonl(50)},
        "tokens": lambda: {"input": jsonl(200), "modality": "tokens"},
        "long": lambda: {"input": jsonl(200)},
        "small": lambda: {"input": pictures(10_000, 64, 64), "modality": "images"},
        "large": lambda: {"input": pictures(3000), "modality": "images"},
    }
    feedbench.prepare(output_dir=name, tokenizer=tokenizer(), **sources[name]())
    return name


def _best(data, loaders, **settings):
    """Each loader's rate at its best number of workers."""
    usual = {"epochs": 2, "repeats": 1, "step": "none", "num_workers": 2}
    best = {}
    for cell in feedbench.run(loader=loaders, data_dir=_data(data), **usual | settings).cells:
        assert cell["verdict"] != "fail" and not cell["error"], cell
        best[cell["loader"]] = max(best.get(cell["loader"], 0), cell["samples_per_sec"])
    return best


def _show(name, best):
    other = max(rate for loader, rate in best.items() if loader in RIVALS)
    row(name, *(f"{best[loader]:,.0f}" if loader in best else "" for loader in EVERY), f"{best['arrow'] / other:.2f}x")


def transforms():
    """one core, samples in memory"""
    import torch
    from tokenizers import Tokenizer

    from actors.workloads.images import ImagePipeline
    from actors.workloads.text import TextPipeline
    from benchmarks.quickstarts import recipe

    def rates(samples, *functions):
        rounds = [[timed(lambda f=f: [f(sample) and 0 for sample in samples]) for f in functions] for _ in range(3)]
        ours, theirs = (len(samples) / median(times) for times in zip(*rounds, strict=True))
        return f"{ours:,.0f}/s", f"{theirs:,.0f}/s", f"{ours / theirs:.2f}x"

    torch.set_num_threads(1)
    files = sorted(pictures(3000).glob("*/*.jpg"))[::10]
    samples = [{"id": 0, "label": 0, "image": file.read_bytes()} for file in files]
    row("images, against torchvision's PIL recipe", *rates(samples, ImagePipeline().transform, recipe))
    whole = Tokenizer.from_file(file := str(tokenizer() / "tokenizer.json"))
    whole.enable_truncation(128)
    samples = [json.loads(line) | {"id": 0} for line in jsonl(50).read_text().splitlines()[:500]]
    row(
        "text, against truncation=True",
        *rates(samples, TextPipeline(file, 0, 128).transform, lambda s: whole.encode(s["text"])),
    )


def quickstarts():
    """text and large JPEGs: each built-in against its library's quick-start, then arrow against the fastest other"""
    for data in ("text", "large"):
        best = _best(data, EVERY + [f"{QUICK}:{name}" for name in RIVALS.values()], epochs=1)
        row(data, *(f"{best[loader] / best[f'{QUICK}:{name}']:.2f}x" for loader, name in RIVALS.items()))
        _show(data, best)


def tokens():
    """packed tokens, each loader at the better of 0 and 2 workers"""
    _show("warm", _best("tokens", FAST_AT_TOKENS, num_workers=[0, 2], epochs=1))
    _show("cold", _best("tokens", FAST_AT_TOKENS, num_workers=[0, 2], epochs=1, cache="cold"))


def small():
    """64 x 64 JPEGs"""
    _show("small", _best("small", EVERY, epochs=1))


def large():
    """100 KB JPEGs: the two fastest libraries on torchvision's recipe, against arrow on the shared transform"""
    theirs = max(_best("large", ["hf-map", "litdata"], transform=f"{QUICK}:recipe").values())
    ours = _best("large", "arrow")["arrow"]
    row(f"recipe {theirs:,.0f}/s", f"arrow {ours:,.0f}/s", f"{ours / theirs:.2f}x")


def grid():
    """three loaders x three batch sizes at about 10 s a trial: the share of the wall time that is on the clock"""
    seconds = shell("feedbench", "run", "--data-dir", _data("long"), "--batch-size", 32, 64, 128, "--repeats", 1)
    folder = feedbench.report().folder
    measured = sum(
        epoch.finished[-1] for name in finished_trials(folder) for epoch in load_trial(folder, name).ranks[0].epochs
    )
    row(f"{measured / 9:.1f} s a trial", f"{measured:.0f} of {seconds:.0f} s", f"{measured / seconds:.0%}")


if __name__ == "__main__":
    main([transforms, quickstarts, tokens, small, large, grid])
