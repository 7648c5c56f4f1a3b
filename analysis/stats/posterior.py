"""How fast each cell may truly be, given repeats that ran in rounds.

The logarithm of a rate is the cell's own, plus the round's drift, plus noise. So cells are held against each other in
the rounds that they shared, and one that dropped out in a fast hour gains nothing by it.
"""

import math
from dataclasses import dataclass

import numpy as np

_DRAWS = 4000
_DRIFT = 0.3  # the standard deviation that is expected of the rounds
_UNKNOWN_NOISE = 0.15  # before any cell has been repeated
_LEAST_NOISE = 0.03  # counts as one more degree of freedom, so that two repeats that agree by luck prove little
_BORROWED = 4  # degrees of freedom that a cell's noise takes from the others'
_OUTLIER = math.log(1.3)  # how far a first repeat counts below all the others: it may have found the files uncached


@dataclass(frozen=True)
class Posterior:
    means: np.ndarray  # of the logarithms, by cell
    draws: np.ndarray  # draws x cells


def _fit(logs: np.ndarray, weights: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Weighted least squares, on cells x rounds. Returns the cells' means, the drifts, and the drifts' precision."""
    shares = weights / weights.sum(axis=1, keepdims=True)
    precision = np.diag(weights.sum(axis=0) + _DRIFT**-2) - weights.T @ shares
    drifts = np.linalg.solve(precision, (weights * (logs - (shares * logs).sum(axis=1, keepdims=True))).sum(axis=0))
    return (shares * (logs - drifts)).sum(axis=1), drifts, precision


def posterior(rates: list[dict[int, float]]) -> Posterior:
    """From each cell's rates by round. The draws are seeded, so a record always gives the same answer."""
    columns = {number: column for column, number in enumerate(sorted(set().union(*rates)))}
    logs, ran = np.zeros((2, len(rates), len(columns)))
    for row, own in enumerate(rates):
        values, where = np.log(list(own.values())), [columns[number] for number in own]
        if len(own) > 2 and 0 in own:
            values[0] = max(values[0], values[1:].min() - _OUTLIER)
        logs[row, where], ran[row, where] = values, 1

    means, drifts, _ = _fit(logs, ran * 1e6)
    squares = (ran * (logs - means[:, None] - drifts) ** 2).sum(axis=1)
    freedom = (1 - 1 / ran.sum(axis=1)) * (ran @ (1 - 1 / ran.sum(axis=0)))
    pooled = (squares.sum() + (_LEAST_NOISE if freedom.any() else _UNKNOWN_NOISE) ** 2) / (freedom.sum() + 1)
    borrowed = np.minimum(_BORROWED, freedom.sum() - freedom + 1)
    variances = (borrowed * pooled + squares) / (borrowed + freedom)

    weights = ran / variances[:, None]
    means, _, precision = _fit(logs, weights)
    rng, totals = np.random.default_rng(0), weights.sum(axis=1)
    of_drift = np.linalg.solve(np.linalg.cholesky(precision).T, rng.standard_normal((len(columns), _DRAWS))).T
    errors = rng.standard_t(borrowed + freedom + _BORROWED * (not freedom.any()), (_DRAWS, len(rates)))
    return Posterior(means, means - of_drift @ (weights.T / totals) + errors / np.sqrt(totals))
