"""Regress confounds and drift out of recordings, apart in each stretch of each split.

One fit to a whole run would carry its validation rows into its training rows.
"""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from factory.bars import with_progress
from factory.errors import InputError, listing
from factory.scoring import varies
from factory.study.bold import read_bold
from factory.study.recordings import Recording
from factory.study.spec import StudySpec

ROWS_PER_REGRESSOR = 2


def cleaned(
    spec: StudySpec, recordings: list[Recording], masks: Mapping[str, list[np.ndarray]]
) -> list[Recording]:
    """`masks` gives, for each split, the rows that it takes of each recording."""
    result, too_short = [], []
    for index, recording in enumerate(with_progress("Cleaning", recordings)):
        if recording.values is None or not (recording.spec.confounds or spec.drift_s):
            result.append(recording)
            continue
        confounds = _confounds(spec, recording)
        values = np.full_like(recording.values, np.nan)
        for split, split_masks in masks.items():
            edges = np.flatnonzero(np.diff(split_masks[index], prepend=False, append=False))
            for rows in map(slice, edges[::2], edges[1::2]):
                design = regressors(confounds[rows], spec.tr_s, spec.drift_s)
                if _is_too_short(recording.values[rows], design):
                    too_short.append(f"{recording.whole.key} in {split}")
                else:
                    values[rows] = residuals(recording.values[rows], design)
        result.append(replace(recording, values=values))
    if too_short:
        raise InputError(
            f"{spec.path}: too few usable rows to regress out confounds and drift, which takes "
            f"{ROWS_PER_REGRESSOR} for each regressor: {listing(too_short)}. Lengthen the split's "
            "ranges, use fewer confounds, or delete those recordings."
        )
    return result


def regressors(confounds: np.ndarray, tr_s: float, drift_s: float | None) -> np.ndarray:
    """(rows, confounds), then a line and the cosines whose periods are at least `drift_s`."""
    if not drift_s or len(confounds) < 2:
        return confounds
    from nilearn.signal import create_cosine_drift

    times_s = tr_s * np.arange(len(confounds))
    return np.column_stack([confounds, times_s, create_cosine_drift(1 / drift_s, times_s)[:, :-1]])


def _is_too_short(values: np.ndarray, design: np.ndarray) -> bool:
    """Whether little but rounding error would be left. A wholly masked stretch needs no fit."""
    usable = ~np.isnan(values).all(axis=1) & ~np.isnan(design).any(axis=1)
    return bool(0 < usable.sum() < rows_needed(design))


def residuals(values: np.ndarray, design: np.ndarray) -> np.ndarray:
    """(rows, parcels). A masked value has no part in the fit, and stays masked."""
    from nilearn.signal import clean

    known = ~np.isnan(values) & ~np.isnan(design).any(axis=1, keepdims=True)
    # Rounding error would make a constant parcel vary.
    known &= varies(np.where(known, values, np.nan)) & (known.sum(axis=0) >= rows_needed(design))
    result = np.full_like(values, np.nan)
    alike: dict[bytes, list[int]] = {}
    for parcel in np.flatnonzero(known.any(axis=0)).tolist():
        alike.setdefault(known[:, parcel].tobytes(), []).append(parcel)
    for parcels in alike.values():
        rows = known[:, parcels[0]]
        cells = np.ix_(rows, parcels)
        result[cells] = clean(
            values[cells] - values[cells].mean(axis=0),
            confounds=design[rows] if design.size else None,
            detrend=False,
            standardize=None,
            filter=False,
        )
    return result


def rows_needed(design: np.ndarray) -> int:
    return ROWS_PER_REGRESSOR * (design.shape[1] + 1)  # and the mean


def _confounds(spec: StudySpec, recording: Recording) -> np.ndarray:
    assert recording.values is not None
    if not recording.spec.confounds:
        return np.empty((len(recording.values), 0))
    confounds = read_bold(spec.folder, recording.spec.confounds).values
    if len(confounds) != len(recording.values):
        raise InputError(
            f"{spec.path}: {recording.spec.confounds} has {len(confounds):,} rows, and "
            f"{recording.spec.bold} has {len(recording.values):,}. Give each scan one row."
        )
    return confounds
