"""Recordings, cut into splits and z-scored."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from factory.entries import digest
from factory.errors import InputError
from factory.scoring import standardize, varies
from factory.study.cleaning import cleaned
from factory.study.identity import same_content
from factory.study.model import TRAIN, VALIDATION, Segment, Split, Stimulus, Study
from factory.study.recordings import Recording
from factory.study.spec import StudySpec
from factory.study.splits import TRAINING_GAP_S, assign_rows


def assemble(
    spec: StudySpec,
    recordings: list[Recording],
    stimuli: list[Stimulus],
) -> tuple[Study, dict[str, np.ndarray]]:
    """The study, and the responses of each split that has any."""
    times = [(one.whole.stimulus, one.whole.times_s(spec.tr_s)) for one in recordings]
    masks = assign_rows(spec, times, same_content(stimuli))
    _refuse_reuse(spec, recordings, masks)
    recordings = cleaned(spec, recordings, masks)
    parcels = next(one.values.shape[1] for one in recordings if one.values is not None)

    splits, responses = {}, {}
    for name, split_masks in masks.items():
        parts = [
            _rows_in(spec, name, recording, mask)
            for recording, mask in zip(recordings, split_masks, strict=True)
            if mask.any()
        ]
        segments = tuple(segment for own, _ in parts for segment in own)
        splits[name] = Split(name, segments)
        _refuse_empty(spec, splits[name], recordings)
        if any(values is not None for _, values in parts):
            responses[name] = np.concatenate(
                [
                    np.full((sum(map(len, own)), parcels), np.nan, np.float32) if z is None else z
                    for own, z in parts
                ]
            )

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


def _rows_in(
    spec: StudySpec, split: str, recording: Recording, mask: np.ndarray
) -> tuple[list[Segment], np.ndarray | None]:
    """A recording's segments in one split, and their responses, z-scored on those rows alone."""
    values = None
    if recording.values is not None:
        if split == TRAIN:
            mask = mask & ~np.isnan(recording.values).all(axis=1)
        values = z_scored(recording.values[mask])
    elif split in (TRAIN, VALIDATION):
        raise InputError(
            f"{spec.path}: {recording.whole.key} has no bold file, but is in the {split} split. "
            "Only a test split can hold rows that were not recorded."
        )
    edges = np.flatnonzero(np.diff(mask, prepend=False, append=False)).reshape(-1, 2).tolist()
    return [replace(recording.whole, first=first, stop=stop) for first, stop in edges], values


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


def _refuse_reuse(
    spec: StudySpec, recordings: list[Recording], masks: Mapping[str, list[np.ndarray]]
) -> None:
    """The same scans must not enter twice, under one file name or two."""
    users: dict[str, list[tuple[Recording, str, np.ndarray]]] = defaultdict(list)
    for index, recording in enumerate(recordings):
        if recording.values is None:
            continue
        earlier = users[digest(recording.values.astype(np.float32))]
        for split, split_masks in masks.items():
            for other, other_split, other_mask in earlier:
                if (split_masks[index] & other_mask).any():
                    raise InputError(
                        f"{spec.path}: {other.spec.bold} ({other.whole.key}, {other_split}) and "
                        f"{recording.spec.bold} ({recording.whole.key}, {split}) hold the same "
                        "scans, so they overlap. Give each recording its own file."
                    )
            earlier.append((recording, split, split_masks[index]))
