"""Intervals and differences from independent repeats. Noise is taken to be relative, so all is done on logarithms."""

import math
from dataclasses import dataclass

import numpy as np
import scipy  # which imports scipy.special when it is first used

ALPHA = 0.05


def interval(rates: list[float]) -> tuple[float, float] | None:
    """The 95% Student's t interval of a cell's rate, from its own repeats alone."""
    if len(rates) < 2 or min(rates) <= 0:
        return None
    logs = np.log(rates)
    half = scipy.special.stdtrit(len(logs) - 1, 1 - ALPHA / 2) * logs.std(ddof=1) / math.sqrt(len(logs))
    return math.exp(logs.mean() - half), math.exp(logs.mean() + half)


@dataclass(frozen=True)
class Estimate:
    mean: float
    variance: float  # of the mean
    freedom: float


def estimates(cells: list[list[float]]) -> list[Estimate]:
    """For cells of two or more repeats each.

    A few repeats say little of a cell's noise, so each variance is drawn towards the others', as far as their spread
    shows the cells to be alike (Smyth's moderated t). One noisy loader then neither hides nor borrows from the rest.
    """
    logs = [np.log(rates) for rates in cells]
    freedom = np.array([len(values) - 1 for values in logs], float)
    variance = np.array([max(values.var(ddof=1), 1e-10) for values in logs])
    prior_freedom, prior = 0.0, 0.0
    if len(cells) > 2:
        unbiased = np.log(variance) - scipy.special.digamma(freedom / 2) + np.log(freedom / 2)
        spread = unbiased.var(ddof=1) - scipy.special.polygamma(1, freedom / 2).mean()
        # The degrees of freedom whose spread this is, but never more than the other cells have to lend.
        candidates = np.geomspace(0.1, freedom.sum() / 2, 200)
        prior_freedom = candidates[np.abs(scipy.special.polygamma(1, candidates / 2) - spread).argmin()]
        prior = math.exp(unbiased.mean() + scipy.special.digamma(prior_freedom / 2) - math.log(prior_freedom / 2))
    # Never below a cell's own, so that quiet loaders cannot make a noisy one look steady.
    moderated = np.maximum((prior_freedom * prior + freedom * variance) / (prior_freedom + freedom), variance)
    return [
        Estimate(float(values.mean()), float(v / len(values)), float(f + prior_freedom))
        for values, v, f in zip(logs, moderated, freedom, strict=True)
    ]


def margin(a: Estimate, b: Estimate, comparisons: int) -> float:
    """The least gap in logarithms that is real, when all the comparisons together may err once in twenty.

    Half of that allowance is kept back, since the variances that the test rests on are themselves estimates.
    """
    variance = a.variance + b.variance
    freedom = variance**2 / (a.variance**2 / a.freedom + b.variance**2 / b.freedom)
    return float(scipy.special.stdtrit(freedom, 1 - ALPHA / 4 / comparisons) * math.sqrt(variance))
