"""Times that words cannot have. Each would otherwise put words at the wrong rows, unnoticed."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from factory.errors import InputError
from factory.study.model import LONGEST_STIMULUS_S

LONGEST_WORD_S = 10
LONGEST_TYPICAL_STEP_S = 60
_SHORTEST_RUN_WORDS = 20


def refuse_wrong_times(
    path: Path, words: Sequence[str], onset_s: np.ndarray, end_s: np.ndarray
) -> None:
    """Words are in the file's order, and an unknown time is NaN."""

    def refuse(wrong: np.ndarray, fix: str) -> None:
        if len(wrong):
            at = wrong[0]
            raise InputError(
                f"{path}: {words[at][:40]!r} starts at {onset_s[at]:g} s and ends at "
                f"{end_s[at]:g} s. {fix}"
            )

    refuse(np.flatnonzero((end_s < onset_s) | np.isinf(onset_s) | np.isinf(end_s)), "Fix it.")
    onset_s, end_s = np.fmin(onset_s, end_s), np.fmax(onset_s, end_s)
    timed = np.flatnonzero(~np.isnan(onset_s))
    if not len(timed):
        raise InputError(f"{path}: no word has a time. Give onsets and durations in seconds.")
    typical_s = np.median((end_s - onset_s)[timed])
    if typical_s > LONGEST_WORD_S:
        raise InputError(
            f"{path}: a typical word lasts {typical_s:g} s. If the times are in milliseconds, "
            "convert them to seconds, or end the names of their columns with _ms. "
            "If the durations are end times, name that column end."
        )
    refuse(
        np.flatnonzero(np.fmax(-onset_s, end_s) > LONGEST_STIMULUS_S),
        "Count times in seconds, not milliseconds, from the start of the stimulus.",
    )

    order = timed[np.argsort(onset_s[timed], kind="stable")]
    this, following = order[:-1], order[1:]
    refuse(
        this[end_s[this] - end_s[following] > LONGEST_WORD_S],
        "That is long after the next word, and would delay all those between. Fix it.",
    )

    # Speakers who are listed one after another take turns, while runs collide all the way.
    run = np.zeros(len(words), int)
    run[timed[1:]] = np.cumsum(np.diff(onset_s[timed]) < -LONGEST_WORD_S)
    collide = (run[this] != run[following]) & (end_s[this] > onset_s[following])
    if (run.max() + 1) * _SHORTEST_RUN_WORDS <= len(timed) < 3 * collide.sum():
        refuse(
            np.flatnonzero(run),
            "There the times start again, over earlier words. Give each run its own file.",
        )


def refuse_sparse_onsets(path: Path, onset_s: np.ndarray) -> None:
    """Where durations are zero or in seconds, only the pace shows onsets in milliseconds."""
    steps_s = np.diff(np.unique(onset_s[np.isfinite(onset_s)]))
    if len(steps_s) > 1 and np.median(steps_s) > LONGEST_TYPICAL_STEP_S:
        raise InputError(
            f"{path}: words come about {np.median(steps_s):g} s apart. If the times are in "
            "milliseconds, end the names of their columns with _ms, and otherwise with _s."
        )
