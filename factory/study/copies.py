"""The same scans must not enter twice: under two names, rounded, rescaled or trimmed."""

from collections import defaultdict
from collections.abc import Iterator, Mapping

import numpy as np

from factory.errors import InputError
from factory.scoring import pearson, reciprocal, standardize
from factory.study.recordings import Recording
from factory.study.spec import StudySpec

SAME_R = 0.999  # Rounding seldom costs more.
_UNROUNDED_R = 0.99999  # Bright dummy scans, or a simulation, can bring two scans close to this.
_LEAST_SHARE = 0.75  # of a recording's rows, for a shorter one to be its copy
_SKETCH_ROWS = 32
_FEWEST_VALUES = 50  # for r to tell


def refuse_copies(
    spec: StudySpec, recordings: list[Recording], masks: Mapping[str, list[np.ndarray]]
) -> None:
    """One file may still serve two recordings, if the splits take different rows of each."""
    splits = list(masks)
    for step in (1, -1):  # Line them up at their starts, then at their ends.
        values = {
            at: one.values[::step] for at, one in enumerate(recordings) if one.values is not None
        }
        for pair in _alike(values):
            rows, most_rows = sorted(len(values[at]) for at in pair)
            if rows < _LEAST_SHARE * most_rows:
                continue
            used = [np.stack([masks[split][at][::step][:rows] for split in splits]) for at in pair]
            shared = np.flatnonzero(used[0].any(axis=0) & used[1].any(axis=0))
            if len(shared) and _same(*(values[at][:rows] for at in pair)):
                first, second = (
                    f"{recordings[at].spec.bold} ({recordings[at].whole.key}, "
                    f"{splits[own[:, shared[0]].argmax()]})"
                    for at, own in zip(pair, used, strict=True)
                )
                raise InputError(
                    f"{spec.path}: {first} and {second} hold the same scans, so they overlap. "
                    "Give each recording its own file."
                )


def _alike(recordings: Mapping[int, np.ndarray]) -> Iterator[tuple[int, int]]:
    """Pairs whose first rows have the same course, in one random mix of their parcels."""
    by_length: dict[int, dict[int, np.ndarray]] = defaultdict(dict)
    for at, values in recordings.items():
        head = values[np.flatnonzero(~np.isnan(values).all(axis=1))[:_SKETCH_ROWS]]
        mix = np.random.default_rng(0).normal(size=values.shape[1])
        by_length[len(head)][at] = np.nan_to_num(standardize(head).z) @ mix
    for own in by_length.values():
        indices, sketches = list(own), np.stack(list(own.values()))
        sketches *= reciprocal(np.linalg.norm(sketches, axis=1, keepdims=True))
        for place, at in enumerate(indices):
            for earlier in np.flatnonzero(sketches[:place] @ sketches[place] > 0.99):
                yield indices[earlier], at


def _same(one: np.ndarray, other: np.ndarray) -> bool:
    if one[2:].size < _FEWEST_VALUES:
        return np.array_equal(one.astype(np.float32), other.astype(np.float32), equal_nan=True)
    r = pearson(one, np.where(np.isnan(one), np.nan, other))
    known = ~np.isnan(r)
    least_r = _UNROUNDED_R - _rounding(one[:, known]) - _rounding(other[:, known])
    return bool(known.any() and np.median(r[known] - np.maximum(least_r, SAME_R)) > 0)


def _rounding(values: np.ndarray) -> np.ndarray:
    """(parcels,): twice the r that was lost, if values were rounded to their smallest gap."""
    gaps = np.diff(np.sort(standardize(values).z, axis=0), axis=0)
    return np.where(gaps > 0, gaps, np.inf).min(axis=0) ** 2 / 12
