"""A few members that stand in for the whole ensemble.

Their target is the ensemble's own prediction, which is the responses with the noise shrunk out.
So neither the choice of members nor their weights need shrinking again.
"""

import numpy as np

from factory.ensemble.moments import Covariance, times
from factory.ensemble.ridge_path import solve_ridge
from factory.scoring import mean_score

_RIDGE = 1e-4  # keeps duplicate and constant members solvable


def select(covariance: Covariance, weights: np.ndarray, count: int) -> list[int]:
    """Add, one at a time, the member that most raises the score that the ensemble implies."""
    gram = covariance.gram
    unexplained = times(gram, weights).astype(np.float64)  # of each member with the target
    variance = covariance.variance + np.float64(_RIDGE)
    explained = np.where(covariance.rows > 0, 0.0, np.nan)[..., None]
    basis: list[np.ndarray] = []  # of each member with the chosen ones, made orthonormal
    chosen: list[int] = []
    for _ in range(count):
        candidates = explained + unexplained**2 / variance
        scores = mean_score(np.sqrt(candidates))
        scores[chosen] = -np.inf
        best = int(scores.argmax())
        chosen.append(best)

        own = np.s_[..., best, None]
        column = gram[..., best] - sum(earlier * earlier[own] for earlier in basis)
        basis.append(column / np.sqrt(variance[own]))
        explained = candidates[own]
        unexplained = unexplained - basis[-1] * unexplained[own] / np.sqrt(variance[own])
        variance = np.maximum(variance - basis[-1] ** 2, _RIDGE)
    return chosen


def restrict(covariance: Covariance, weights: np.ndarray, allowed: np.ndarray) -> np.ndarray:
    """The weights within the mask `allowed` whose prediction is closest to that of `weights`.

    Both are (subjects, parcels, members).
    """
    some = np.flatnonzero(allowed.any(axis=(0, 1)))
    mask, dropped = allowed[..., some], weights * ~allowed
    rows = covariance.gram[..., some, :] * mask[..., None]
    added = solve_ridge(rows[..., some] * mask[..., None, :], _RIDGE, times(rows, dropped))
    # Where nothing was recorded there is nothing to match, and they share the rest evenly.
    even = np.abs(dropped).sum(axis=-1, keepdims=True) / mask.sum(axis=-1, keepdims=True).clip(1)
    even = np.copysign(even, weights[..., some])
    restricted = weights - dropped
    restricted[..., some] += mask * np.where(covariance.rows[..., None] > 0, added, even)
    return restricted
