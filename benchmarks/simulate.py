"""Seeded simulations of the ranking and the tuner, on the product's own code.

python -m benchmarks.simulate
"""

import math
from contextlib import suppress
from itertools import product

import numpy as np

from feedbench.actors.contracts.trial import Cell
from feedbench.analysis.audit.audit import Audit
from feedbench.analysis.stats.cells import FIGURES, CellResult
from feedbench.analysis.stats.ranking import rank
from feedbench.analysis.stats.search import Request, choose, search
from feedbench.analysis.stats.trials import TrialSummary


def cell(loader, batch_size=64, workers=2, **options):
    shape = {"batch_size": batch_size, "num_workers": workers, "ranks": 1}
    return Cell(name=repr((loader, shape, options)), loader=str(loader), dataset="text", options=options, **shape)


def trial(cell, **figures):
    figures = dict.fromkeys(FIGURES) | figures
    return TrialSummary(cell, 0, False, "", 0, "none", None, None, False, audit=Audit("pass"), figures=figures)


def result(cell, rates, cpu=1):
    typical = trial(cell, cpu_seconds_per_sample=cpu)
    return CellResult(cell, [typical], typical, figures=typical.figures, rates=list(rates), verdict="pass")


def _grid(rng, groups, loaders, repeats, noise, speed):
    return [
        result(cell(loader, batch_size=1 + group), speed(loader) * np.exp(rng.normal(0, noise(loader), repeats)))
        for group, loader in product(range(groups), range(loaders))
    ]


def false_alarms(groups, loaders, repeats, rounds, noise=lambda loader: 0.05):
    """The share of grids of identical cells in which any cell is called different from another."""
    rng, alarms = np.random.default_rng(0), 0
    for _ in range(rounds):
        rank(results := _grid(rng, groups, loaders, repeats, noise, lambda loader: 1))
        alarms += any(each.place > 1 for each in results)
    return alarms / rounds


def gaps_found(groups, loaders, rounds):
    """The share of cells that are called slower than one that is 20% faster, at 5 repeats and 5% noise."""
    rng, found = np.random.default_rng(0), []
    for _ in range(rounds):
        rank(results := _grid(rng, groups, loaders, 5, lambda loader: 0.05, lambda loader: 1 if loader else 1.2))
        found += [each.place > 1 for each in results if each.cell.loader != "0"]
    return np.mean(found)


def random_search(cells, repeats, floor, at_once, seed):
    """The baseline: as many looks as `search` takes, at random settings, stopped and followed up as it does."""
    looks = []
    for number in np.random.default_rng(seed).permutation(len(cells))[: math.ceil(0.35 * len(cells))]:
        best = min((look.figures["elapsed_sec"] for look in looks if not look.cut), default=None)
        looks += yield [Request(cells[number], None, best and 1.5 * best)]
    for repeat in range(repeats):
        yield [Request(look.cell, repeat) for look in sorted(looks, key=lambda look: -look.rate)[:3]]


def tune(seed, search=search, noise=0.04, start_seconds=0.5, epoch_seconds=3):
    """One search of 6 loaders x 4 worker counts x 3 values of an option, on a random landscape.

    Returns how far the choice is below the true best, and the search's time as a share of the full grid's.
    """
    rng, true = np.random.default_rng(seed), {}
    cells = [
        cell(loader, workers=workers, buffer=n) for loader, workers, n in product(range(6), (0, 2, 4, 8), range(3))
    ]
    base, best_workers, option = rng.normal(0, 0.35, 6), rng.choice([2, 4, 8, 8], 6), rng.normal(0, 0.06, (6, 3))
    for each in cells:
        loader, workers = int(each.loader), each.num_workers
        scale = (
            0.8 if not workers else min(workers, best_workers[loader]) ** 0.8 * 0.9 ** (workers > best_workers[loader])
        )
        true[each.name] = scale * np.exp(base[loader] + option[loader, each.options["buffer"]] + rng.normal(0, 0.02))
    work = epoch_seconds * max(true.values())

    spent, repeats = 0, {}
    rounds = search(cells, repeats=3, floor=0, at_once=1, seed=seed)
    with suppress(StopIteration):
        requests = next(rounds)
        while True:
            trials = []
            for request in requests:
                rate = true[request.cell.name] * np.exp(rng.normal(0, noise))
                seconds = min(work / rate, request.max_seconds or np.inf) * (1 if request.repeat is None else 3)
                spent += start_seconds + seconds
                trials.append(trial(request.cell, samples_per_sec=rate, elapsed_sec=seconds))
                trials[-1].cut = seconds < work / rate
                if request.repeat is not None:
                    repeats.setdefault(request.cell.name, (request.cell, []))[1].append(rate)
            requests = rounds.send(trials)
    chosen = choose([result(*finalist) for finalist in repeats.values()], floor=0)
    full = sum(3 * (start_seconds + 3 * work / rate) for rate in true.values())
    return 1 - true[chosen.cell.name] / max(true.values()), spent / full


if __name__ == "__main__":
    for groups, loaders in ((1, 2), (3, 3), (3, 7), (12, 7)):
        even = [f"{false_alarms(groups, loaders, repeats, 500):.1%}" for repeats in (3, 5)]
        mixed = false_alarms(groups, loaders, 3, 500, lambda loader: 0.01 * 3 ** (loader % 3))
        print(
            f"{groups} x {loaders} cells: false alarms at 3 and 5 repeats {even}, with noise of 1 to 9% {mixed:.1%}",
            end="",
        )
        print(f"; 20% gaps found {gaps_found(groups, loaders, 200):.1%}")
    for method in (search, random_search):
        gaps, shares = np.array([tune(seed, method) for seed in range(100)]).T
        print(
            f"{method.__name__}: within 5% of the best in {np.mean(gaps <= 0.05):.0%} of 100 searches, "
            f"mean gap {gaps.mean():.1%}, in {shares.mean():.0%} of the grid's time (at most {shares.max():.0%})"
        )
