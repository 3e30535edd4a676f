"""The paper's interval: a bootstrap over k-means blocks of parcels with like time series.

Parcels share their rows, so it is too confident. It is here for comparison with the paper.
"""

import warnings

import numpy as np

from factory.analysis.bootstrap import DRAWS, TAIL, Interval
from factory.analysis.sums import known_mean
from factory.scoring import mean_score

BLOCKS = 100


def cluster_parcels(responses: np.ndarray, count: int = BLOCKS) -> np.ndarray:
    """(rows, parcels) to each parcel's block, numbered from 0."""
    if responses.shape[1] <= count:
        return np.arange(responses.shape[1])
    from scipy.cluster.vq import kmeans2

    series = np.nan_to_num(responses)
    # These points are as far apart as the time series, in far fewer dimensions.
    eigenvalues, basis = np.linalg.eigh(series.T @ series)
    points = basis * np.sqrt(eigenvalues.clip(min=0))
    with warnings.catch_warnings(action="ignore"):  # An empty block is simply not numbered.
        _, block = kmeans2(points, count, minit="++", seed=0)
    return np.unique(block, return_inverse=True)[1]


def over_parcel_blocks(r: np.ndarray, block: np.ndarray) -> Interval:
    """The percentile interval of the mean of `r` (subjects, parcels), with `block` (parcels,)."""
    count = block.max() + 1
    weights = np.random.default_rng(0).multinomial(count, [1 / count] * count, DRAWS)[:, block]
    with np.errstate(invalid="ignore"):  # A draw may miss all of a subject's parcels.
        by_subject = (weights @ np.nan_to_num(r).T) / (weights @ ~np.isnan(r).T)
    means = known_mean(by_subject, axis=1)
    return Interval(float(mean_score(r)), *np.nanquantile(means, [TAIL, 1 - TAIL]).tolist())
