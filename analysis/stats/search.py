"""The tuner's search: a few short looks, guided by a model of the space, and the finalists that they leave."""

import math
from collections.abc import Callable, Generator
from dataclasses import dataclass
from statistics import fmean
from typing import Any

import numpy as np

from feedbench.actors.contracts.trial import Cell
from feedbench.analysis.stats.diagnosis import is_fed
from feedbench.analysis.stats.ranking import is_below, is_sound
from feedbench.analysis.stats.tokens import tokens_in_a_sample
from feedbench.analysis.stats.trials import TrialSummary

_SHARE_SCREENED, _LEAST_SCREENED = 0.35, 10
_FINALISTS = 3
_PATIENCE = 1.5  # a look is stopped when it has taken this many times as long as the best
_NOISE = 0.06  # of one short look
_WORKER_PENALTY = 0.01  # for each doubling: where the step is the limit, it leads the search to fewer workers


@dataclass(frozen=True)
class Look:
    cell: Cell
    max_seconds: float | None  # for one that is timed by epochs


def _kernel(cells: list[Cell]) -> np.ndarray:
    """How alike the logarithms of two settings' speeds are expected to be. The loader and the workers matter most."""

    def same(values: list[Any]) -> np.ndarray:
        codes = np.unique([repr(value) for value in values], return_inverse=True)[1]
        return codes[:, None] == codes

    def near(values: list[float]) -> np.ndarray:
        places = np.log2(values)
        return np.exp(-((places[:, None] - places) ** 2) / 4)

    loader = same([cell.loader for cell in cells])
    workers, batch = near([cell.num_workers or 0.35 for cell in cells]), near([cell.batch_size for cell in cells])
    kernel = 0.15 * loader + (0.25 + 0.08 * loader) * workers + (0.05 + 0.01 * loader) * batch
    everything = loader * workers * batch
    for key in {key for cell in cells for key in cell.options}:
        option = same([cell.options.get(key) for cell in cells])
        kernel += (0.003 + 0.012 * loader) * option
        everything *= 0.5 + 0.5 * option
    return kernel + 0.01 * everything


def _posterior(kernel: np.ndarray, seen: list[int], values: list[float]) -> tuple[np.ndarray, np.ndarray]:
    """A Gaussian process's mean and standard deviation for every setting."""
    weights = np.linalg.solve(kernel[np.ix_(seen, seen)] + _NOISE**2 * np.eye(len(seen)), kernel[seen])
    variance = np.diag(kernel) - (weights * kernel[seen]).sum(axis=0)
    return fmean(values) + (np.array(values) - fmean(values)) @ weights, np.sqrt(np.maximum(variance, 0))


def most_looks(cells: int) -> int:
    return min(cells, max(_LEAST_SCREENED, math.ceil(_SHARE_SCREENED * cells)))


def search(
    cells: list[Cell], floor: float, at_once: int, has_time: Callable[[], bool]
) -> Generator[list[Look], list[TrialSummary], list[Cell]]:
    """Yields rounds of looks, is sent their results, and returns the finalists. All share their data and ranks."""
    kernel, index = _kernel(cells), {cell.name: number for number, cell in enumerate(cells)}
    looks: dict[int, TrialSummary] = {}

    def passes(trial: TrialSummary) -> bool:
        return bool(trial.rate) and is_sound(trial.audit.findings) and not is_below(trial.audit.shuffle_score, floor)

    def outlook() -> tuple[np.ndarray, np.ndarray]:
        """Each setting's expected merit, less a penalty where those like it were not acceptable, and the doubt."""
        timed = [number for number, trial in looks.items() if trial.rate]
        mean, doubt = np.zeros(len(cells)), np.ones(len(cells))
        if timed:
            mean, doubt = _posterior(kernel, timed, [math.log(_speed(looks[number])) for number in timed])
        acceptable, _ = _posterior(kernel, list(looks), [float(passes(trial)) for trial in looks.values()])
        cost = _WORKER_PENALTY * np.log2([1 + cell.num_workers for cell in cells])
        return mean - cost - 2 * np.clip(0.7 - acceptable, 0, 1), doubt

    # Each loader first, with its first options and the most workers.
    by_workers = sorted(range(len(cells)), key=lambda number: (-cells[number].num_workers, -cells[number].batch_size))
    chosen = list({cells[number].loader: number for number in reversed(by_workers)}.values())
    while chosen:
        best = min(
            (trial.figures["elapsed_sec"] or 0 for trial in looks.values() if passes(trial) and not trial.cut),
            default=None,
        )
        for trial in (yield [Look(cells[number], best and max(_PATIENCE * best, 1)) for number in chosen]):
            looks[index[trial.cell.name]] = trial
        mean, doubt = outlook()
        promising = [int(number) for number in np.argsort(-(mean + doubt), kind="stable") if number not in looks]
        chosen = promising[: max(min(at_once, most_looks(len(cells)) - len(looks)), 0)] if has_time() else []

    ranked = [int(number) for number in np.argsort(-mean, kind="stable") if number in looks and passes(looks[number])]
    finalists = ranked[:_FINALISTS]
    if fed := [n for n in ranked if is_fed(looks[n].figures) and mean[n] > mean[ranked[0]] - 2 * _NOISE]:
        finalists = list(dict.fromkeys([*finalists, min(fed, key=lambda number: cells[number].num_workers)]))
    return [cells[number] for number in finalists]


def _speed(trial: TrialSummary) -> float:
    return (trial.rate or 1) * (tokens_in_a_sample(trial.figures) or 1)
