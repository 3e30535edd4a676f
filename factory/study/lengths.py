"""Recordings, words and media must end at about the same time. If not, a clock is wrong."""

import math
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from factory.errors import InputError, listing
from factory.study.layout import seems_transposed
from factory.study.recordings import Recording
from factory.study.spec import StudySpec
from factory.study.transcript import Transcript

SLACK_S = 60
MEDIA_SLACK_SHARE, WORDS_SLACK_SHARE = 0.1, 0.25  # Words show less surely where a stimulus ends.
_FEWEST_WORDS = 50  # for the last one to show where a stimulus ends


@dataclass(frozen=True)
class _Ending:
    """Where a subject's last recording of a stimulus ends, and where the stimulus does."""

    recording: Recording
    recorded_s: float
    shown_s: float
    stop_s: float  # No split uses what comes later.
    has_media: bool

    @property
    def is_long(self) -> bool:
        return _is_well_after(min(self.recorded_s, self.stop_s), self.shown_s, self.has_media)

    @property
    def is_short(self) -> bool:
        return _is_well_after(min(self.shown_s, self.stop_s), self.recorded_s, self.has_media)


def _is_well_after(time_s: float, other_s: float, has_media: bool = True) -> bool:
    share = MEDIA_SLACK_SHARE if has_media else WORDS_SLACK_SHARE
    return time_s > other_s + max(SLACK_S, share * other_s)


def refuse_words_past(path: Path, words: Transcript, media_s: float) -> None:
    if len(words) and _is_well_after(words.end_s[-1], media_s):
        raise InputError(
            f"{path}: the last word ends at {words.end_s[-1]:g} s, and the media at {media_s:g} s. "
            "Check that they belong together, that the media is whole, and that times are seconds."
        )


def check_lengths(
    spec: StudySpec,
    recordings: list[Recording],
    transcripts: Mapping[str, Transcript],
    media_s: Mapping[str, float],
) -> list[str]:
    """Refuse what a wrong tr, unit or file would explain. Returns notes on scans that were cut."""
    if spec.challenge:  # Its reader knows the lengths of its clips.
        return []
    for shown in spec.stimuli:
        if shown.words and shown.name in media_s and not shown.any_length:
            path = spec.folder / shown.words
            refuse_words_past(path, transcripts[shown.name], media_s[shown.name])
    endings = _endings(spec, recordings, transcripts, media_s)
    by_stimulus, by_subject = defaultdict(list), defaultdict(list)
    for one in endings:
        _refuse_transposed(spec, one)
        by_stimulus[one.recording.whole.stimulus].append(one)
        by_subject[one.recording.whole.subject].append(one)

    # One scan may have been stopped early, and a story may end in silence. Not all of them do.
    for group in [*by_stimulus.values(), *(own for own in by_subject.values() if len(own) > 1)]:
        if all(one.is_short for one in group):
            raise _misfit(spec, group[0])
    spoken = [
        one
        for one in endings
        if not one.has_media and len(transcripts[one.recording.whole.stimulus]) >= _FEWEST_WORDS
    ]
    long = [one for one in spoken if one.is_long]
    if 2 * len(long) > len(spoken):
        raise _misfit(spec, long[0])
    for one in endings:
        if one.has_media and one.is_long:
            raise _misfit(spec, one)
    cut = [one.recording.whole.key for one in endings if one.is_short]
    return [f"Taken as stopped early, as others run to the end: {listing(cut)}."] if cut else []


def _endings(
    spec: StudySpec,
    recordings: list[Recording],
    transcripts: Mapping[str, Transcript],
    media_s: Mapping[str, float],
) -> list[_Ending]:
    shown_s = {name: words.end_s[-1] for name, words in transcripts.items() if len(words)}
    shown_s |= media_s
    stop_s: dict[str, float] = defaultdict(lambda: -math.inf)
    for span in (span for ranges in spec.splits.values() for span in ranges):
        stop_s[span.stimulus] = max(stop_s[span.stimulus], span.stop)
    checked = {one.name for one in spec.stimuli if not one.any_length} & {*shown_s} & {*stop_s}

    def end_s(one: Recording) -> float:
        return one.whole.start_s + spec.tr_s * len(one.whole)

    last = {
        (one.whole.subject, one.whole.stimulus): one
        for one in sorted(recordings, key=end_s)
        if one.values is not None and one.whole.stimulus in checked
    }
    return [
        _Ending(one, end_s(one), shown_s[name], stop_s[name], name in media_s)
        for (_, name), one in last.items()
    ]


def _refuse_transposed(spec: StudySpec, ending: _Ending) -> None:
    one = ending.recording
    assert one.values is not None
    columns = one.values.shape[1]
    by_rows_s = abs(ending.recorded_s - ending.shown_s)
    by_columns_s = abs(one.whole.start_s + spec.tr_s * columns - ending.shown_s)
    if (
        spec.transposed is None
        and ending.shown_s > SLACK_S
        and by_rows_s > max(SLACK_S, 10 * by_columns_s)
    ):
        sign = f"its {columns:,} columns, not its rows, fit the length of {one.whole.stimulus}"
        raise seems_transposed(spec, f"{one.spec.bold}", sign)


def _misfit(spec: StudySpec, ending: _Ending) -> InputError:
    whole = ending.recording.whole
    what = "media" if ending.has_media else "last word"
    return InputError(
        f"{spec.path}: the {len(whole):,} rows of {ending.recording.spec.bold} end at "
        f"{ending.recorded_s:g} s, but the {what} of {whole.stimulus} at {ending.shown_s:g} s. "
        f"Check tr ({spec.tr_s:g} s), start, that times are in seconds, and that the files belong "
        "together, are whole and are not transposed. If all is right, give the split's range a "
        "`stop`, or the stimulus `any_length: true`."
    )
