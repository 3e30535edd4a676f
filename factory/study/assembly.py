"""Recordings, cut into splits and z-scored."""

import math
from dataclasses import replace

import numpy as np

from factory.errors import InputError
from factory.scoring import standardize, varies
from factory.study.cleaning import cleaned
from factory.study.copies import refuse_copies
from factory.study.identity import same_content
from factory.study.model import TRAIN, VALIDATION, Segment, Split, Stimulus, Study
from factory.study.recordings import Recording
from factory.study.spec import StudySpec
from factory.study.splits import TRAINING_GAP_S, assign_rows

_BLOCK_PARCELS = 64


def assemble(
    spec: StudySpec,
    recordings: list[Recording],
    stimuli: list[Stimulus],
) -> tuple[Study, dict[str, np.ndarray]]:
    """The study, and the responses of each split that has any."""
    times = [(one.whole.stimulus, one.whole.times_s(spec.tr_s)) for one in recordings]
    masks = assign_rows(spec, times, same_content(stimuli))
    refuse_copies(spec, recordings, masks)
    recordings = cleaned(spec, recordings, masks)
    parcels = next(one.values.shape[1] for one in recordings if one.values is not None)

    splits, responses = {}, {}
    for name, split_masks in masks.items():
        parts = [
            (recording, _rows_in(spec, name, recording, mask))
            for recording, mask in zip(recordings, split_masks, strict=True)
            if mask.any()
        ]
        splits[name] = Split(name, tuple(one for part in parts for one in _segments(*part)))
        _refuse_empty(spec, splits[name], recordings)
        if any(recording.values is not None for recording, _ in parts):
            responses[name] = _responses(parts, parcels)

    used = {segment.stimulus for split in splits.values() for segment in split.segments}
    in_use = {stimulus.name: stimulus for stimulus in stimuli if stimulus.name in used}
    subjects = {segment.subject for split in splits.values() for segment in split.segments}
    study = Study(
        spec.tr_s, tuple(sorted(subjects)), parcels, in_use, splits, spec.simulated, spec.challenge
    )
    return study, responses


def z_scored(values: np.ndarray) -> np.ndarray:
    """(rows, parcels), with constant parcels masked."""
    return np.where(varies(values), standardize(values).z, np.nan).astype(np.float32)


def _rows_in(spec: StudySpec, split: str, recording: Recording, mask: np.ndarray) -> np.ndarray:
    """The mask of a recording's rows in one split. Training has no use for a missing scan."""
    if recording.values is None and split in (TRAIN, VALIDATION):
        raise InputError(
            f"{spec.path}: {recording.whole.key} has no bold file, but is in the {split} split. "
            "Only a test split can hold rows that were not recorded."
        )
    if recording.values is not None and split == TRAIN:
        return mask & ~np.isnan(recording.values).all(axis=1)
    return mask


def _segments(recording: Recording, mask: np.ndarray) -> list[Segment]:
    edges = np.flatnonzero(np.diff(mask, prepend=False, append=False)).reshape(-1, 2).tolist()
    return [replace(recording.whole, first=first, stop=stop) for first, stop in edges]


def _responses(parts: list[tuple[Recording, np.ndarray]], parcels: int) -> np.ndarray:
    """Each recording's masked rows, z-scored on those alone. Only a block is ever in float64."""
    counts = [int(mask.sum()) for _, mask in parts]
    responses = np.full((sum(counts), parcels), np.nan, np.float32)
    edges = np.linspace(0, parcels, math.ceil(parcels / _BLOCK_PARCELS) + 1, dtype=int)
    for (recording, mask), own in zip(parts, np.split(responses, np.cumsum(counts)), strict=False):
        if recording.values is not None:
            for block in map(slice, edges[:-1], edges[1:]):
                own[:, block] = z_scored(recording.values[mask, block].astype(np.float64))
    return responses


def _refuse_empty(spec: StudySpec, split: Split, recordings: list[Recording]) -> None:
    covered = {segment.stimulus for segment in split.segments}
    recorded = {recording.whole.stimulus: recording for recording in recordings}
    for span in spec.splits[split.name]:
        if span.stimulus not in recorded and split.name not in (TRAIN, VALIDATION):
            raise InputError(
                f"{spec.path}: {span.stimulus} is in the split {split.name}, but has no recording. "
                "Give the stimulus `rows`, the number of rows to predict."
            )
    if not covered:
        example = recorded.get(spec.splits[split.name][0].stimulus)
        hint = "Add recordings of its stimuli."
        if example:
            times_s = example.whole.times_s(spec.tr_s)
            hint = (
                f"{example.whole.key} has {len(times_s)} rows, from {times_s[0]:g} to "
                f"{times_s[-1]:g} s. Check tr, start, the split's times, and that BOLD is saved as "
                f"rows by parcels. Training leaves out {TRAINING_GAP_S:g} s around other splits."
            )
        raise InputError(f"{spec.path}: the split {split.name} has no rows. {hint}")
