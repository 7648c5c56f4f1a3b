"""Seeded simulations of the race, the places and the tuner, on the product's own code.

python -m benchmarks.simulate [races places tuner]
"""

import math
from contextlib import suppress
from itertools import count, product

import numpy as np

from benchmarks.common import main, row
from feedbench.actors.contracts.trial import Cell
from feedbench.analysis.audit.audit import Audit
from feedbench.analysis.stats.cells import FIGURES, CellResult
from feedbench.analysis.stats.choice import contests
from feedbench.analysis.stats.race import next_round
from feedbench.analysis.stats.ranking import rank
from feedbench.analysis.stats.search import Look, most_looks, search
from feedbench.analysis.stats.trials import TrialSummary

MOST_TRIALS_FOR_A_CELL, LEAST_BUDGET = 20, 150  # trials; the latter is what the default ten minutes hold


def cell(loader, batch_size=64, workers=2, **options):
    shape = {"batch_size": batch_size, "num_workers": workers, "ranks": 1}
    return Cell(name=repr((loader, shape, options)), loader=str(loader), dataset="text", options=options, **shape)


def trial(cell, repeat=0, **figures):
    figures = dict.fromkeys(FIGURES) | figures
    return TrialSummary(cell, repeat, False, "", 0, "none", None, None, False, audit=Audit("pass"), figures=figures)


def result(cell, rates, cpu=1):
    trials = [trial(cell, n, samples_per_sec=rate, cpu_seconds_per_sample=cpu) for n, rate in enumerate(rates)]
    return CellResult(cell, trials, trials[0], figures=trials[0].figures, rates=list(rates), verdict="pass")


class Machine:
    """Each loader's noise is 0.5 to 1.5 times `noise`, on top of a drift as large that lasts 20 trials."""

    def __init__(self, seed, cells, noise, lead=None):
        self.rng, self.noise, self.drift, self.trials = np.random.default_rng(seed), noise, 0, 0
        self.true = self.rng.normal(0, 0.25, cells)
        if lead:
            best, second = np.argsort(-self.true)[:2]
            self.true[best] = self.true[second] + math.log(1 + lead)
        self.own_noise = noise * self.rng.uniform(0.5, 1.5, cells)
        self.results = []

    def round(self, numbers, repeat):
        for number in self.rng.permutation(numbers):
            self.drift = 0.95 * self.drift + self.rng.normal(0, self.noise * math.sqrt(1 - 0.95**2))
            rate = math.exp(self.true[number] + self.drift + self.rng.normal(0, self.own_noise[number]))
            self.trials += 1
            if not repeat:
                self.results.append(result(cell(number), [rate]))
                continue
            found = next(each for each in self.results if each.cell.loader == str(number))
            found.trials.append(trial(found.cell, repeat, samples_per_sec=rate, cpu_seconds_per_sample=1))
            found.rates.append(rate)

    def outcome(self):
        """The recommendation's loss against the true best, whether it is sure, and the trials that it took."""
        (contest,) = contests(self.results, {}, False)
        return -math.expm1(self.true[int(contest.winner.cell.loader)] - self.true.max()), contest.sure, self.trials


def race(seed, cells, noise, lead=None):
    machine, budget = Machine(seed, cells, noise, lead), max(LEAST_BUDGET, MOST_TRIALS_FOR_A_CELL * cells)
    numbers = range(cells)
    for repeat in count():
        machine.round(numbers, repeat)
        numbers = [int(each.cell.loader) for each in next_round(contests(machine.results, {}, False), 1, False)]
        if not numbers or machine.trials + len(numbers) > budget:
            return machine.outcome()


def equal_repeats(seed, cells, noise, repeats, lead=None):
    machine = Machine(seed, cells, noise, lead)
    for repeat in range(repeats):
        machine.round(range(cells), repeat)
    return machine.outcome()


def races():
    """cells, noise: loss; wrong when sure; sure of a 15% lead; trials, also with that lead; with equal repeats"""
    for cells, noise in product((3, 9, 21, 84), (0.1, 0.2)):
        runs = 50 if cells > 50 else 100
        loss, sure, trials = np.array([race(seed, cells, noise) for seed in range(runs)]).T
        _, led, led_trials = np.array([race(seed, cells, noise, 0.15) for seed in range(runs)]).T
        for repeats in (3, 4, 6, 8, 11, 15, 20, 27, 36, 48, 64, 85):
            if np.mean([equal_repeats(seed, cells, noise, repeats, 0.15)[1] for seed in range(runs // 2)]) >= 0.9:
                break
        wrong = np.mean(loss[sure > 0] > 0.05)
        shares = (f"{each.mean():.0f} ({each.mean() / (cells * repeats):.0%})" for each in (trials, led_trials))
        row(cells, f"{noise:.0%}", f"{loss.mean():.1%}", f"{wrong:.0%}", f"{led.mean():.0%}", *shares, cells * repeats)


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


def random_search(cells, floor, at_once, has_time):
    """The baseline: as many looks as `search` takes, at random settings."""
    looks = []
    for number in np.random.default_rng(0).permutation(len(cells))[: most_looks(len(cells))]:
        looks += yield [Look(cells[number], None)]
    return [look.cell for look in sorted(looks, key=lambda look: -look.rate)[:3]]


def tune(seed, search=search, noise=0.04):
    """One search of 6 loaders x 4 worker counts x 3 values of an option, on a random landscape, and its race.

    Returns how far the choice is below the true best, and its trials as a share of three repeats of the full grid.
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

    def measured(each, repeat=0):
        return trial(each, repeat, samples_per_sec=true[each.name] * np.exp(rng.normal(0, noise)), elapsed_sec=1)

    looking, results, trials = search(cells, 0, 1, lambda: True), [], None
    with suppress(StopIteration):
        while True:
            trials = [measured(look.cell) for look in looking.send(trials)]
            results += [result(each.cell, [each.rate]) for each in trials]
    for repeat in count(1):
        (contest,) = contests(results, {}, False)
        spent = sum(len(each.rates) for each in results)
        if not (again := next_round([contest], 1, True)) or spent >= LEAST_BUDGET:
            return 1 - true[contest.winner.cell.name] / max(true.values()), spent / (3 * len(cells))
        for each in again:
            each.trials.append(measured(each.cell, repeat))
            each.rates.append(each.trials[-1].rate)


def places():
    """batch sizes x loaders: false alarms at 3 and 5 repeats; with noise of 1 to 9%; 20% gaps found"""
    for groups, loaders in ((1, 2), (3, 3), (3, 7), (12, 7)):
        even = [f"{false_alarms(groups, loaders, repeats, 500):.1%}" for repeats in (3, 5)]
        mixed = false_alarms(groups, loaders, 3, 500, lambda loader: 0.01 * 3 ** (loader % 3))
        row(f"{groups} x {loaders}", *even, f"{mixed:.1%}", f"{gaps_found(groups, loaders, 200):.1%}")


def tuner():
    """of 100 searches: within 5% of the best; mean gap; trials against the full grid's"""
    for method in (search, random_search):
        gaps, shares = np.array([tune(seed, method) for seed in range(100)]).T
        row(method.__name__, f"{np.mean(gaps <= 0.05):.0%}", f"{gaps.mean():.1%}", f"{shares.mean():.0%}")


if __name__ == "__main__":
    main([races, places, tuner])
