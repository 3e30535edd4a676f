"""How the score grows with the pool: m(n) = m_inf - A * n ** -b."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

LEAST_FOR_CURVE = 4  # members
_EXPONENTS = np.linspace(0.05, 3, 2951)
_DRAWS = 1000
_FLAT = 1e-5


@dataclass(frozen=True)
class Scaling:
    m_inf: float
    A: float
    b: float
    doubling_gain: float  # from as many members again, like those that there are
    intervals: dict[str, list[float]]  # 95%, for each of the above
    levels_off: bool  # if not, m_inf is far beyond the data and means nothing
    sizes: list[int]
    r: list[float]  # the mean at each size

    @property
    def is_flat(self) -> bool:
        return max(self.r) - min(self.r) < _FLAT


def fit_scaling(sizes: Sequence[int], scores: Sequence[np.ndarray]) -> Scaling:
    """For each size, the scores are (subsets, folds + 1): on each fold, and then on all rows.

    The intervals allow both for the subsets that were drawn and for how the folds differ.
    """
    rng = np.random.default_rng(0)
    means = np.array([own.mean(axis=0) for own in scores])
    by_fold, curve, folds = means[:, :-1], means[:, -1], means.shape[1] - 1
    redrawn = np.transpose([rng.choice(own[:, -1], (_DRAWS, len(own))).mean(1) for own in scores])
    # Folds are few, so the error of their mean has a multivariate t distribution.
    t = rng.normal(size=(_DRAWS, folds)) / np.sqrt(folds * rng.chisquare(folds - 1, (_DRAWS, 1)))
    redrawn += t @ (by_fold - by_fold.mean(axis=1, keepdims=True)).T

    fits = _fit_power_laws(np.array(sizes, float), np.vstack([curve, redrawn]))
    return Scaling(
        **{name: float(values[0]) for name, values in fits.items()},
        intervals={name: np.quantile(own, [0.025, 0.975]).tolist() for name, own in fits.items()},
        # It has levelled off if the curve has already covered half of the way to its limit.
        levels_off=bool(max(sizes) ** -fits["b"][0] <= 0.5),
        sizes=list(sizes),
        r=curve.tolist(),
    )


def _fit_power_laws(sizes: np.ndarray, curves: np.ndarray) -> dict[str, np.ndarray]:
    """Least squares, to each row. For a given b the rest is linear, so b is searched on a grid."""
    x = -(sizes ** -_EXPONENTS[:, None])
    centred = x - x.mean(axis=1, keepdims=True)
    covariance = curves @ centred.T
    slopes = covariance / (centred**2).sum(axis=1)
    best = (slopes * covariance).argmax(axis=1)
    slope, b = slopes[np.arange(len(curves)), best], _EXPONENTS[best]
    return {
        "m_inf": curves.mean(axis=1) - slope * x[best].mean(axis=1),
        "A": slope,
        "b": b,
        "doubling_gain": slope * sizes.max() ** -b * (1 - 2**-b),
    }
