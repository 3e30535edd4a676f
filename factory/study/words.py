"""Word files: tables, Algonauts transcripts, Praat TextGrids, Whisper JSON and subtitles."""

import ast
import json
import math
import re
from collections.abc import Iterable
from functools import reduce
from html import unescape
from pathlib import Path
from typing import NamedTuple

import numpy as np

from factory.errors import InputError, listing
from factory.files import read_text, require_file
from factory.study.model import on_clock
from factory.study.tables import Row, plain, read_named_table, to_numbers
from factory.study.transcript import SILENCE, Transcript
from factory.study.word_times import refuse_sparse_onsets, refuse_wrong_times

# What aligners write for pauses and noises, and BIDS for an event that has no word.
_NOT_A_WORD = re.compile(
    r"sp|sil|<(sil|eps|p:)>|\{(sp|sl|br|cg|lg|ls|ns)\}|sentence_(start|end)|#|\[\*\]|n/a",
    re.IGNORECASE,
)
_COLUMNS = {  # Earlier names win.
    "word": ("word", "words", "text", "token"),
    "onset": ("onset", "start", "wordonset", "onsettime", "starttime", "begin"),
    "duration": ("duration", "dur", "wordduration"),
    "end": ("end", "offset", "stop", "wordoffset", "offsettime", "endtime"),
}
_PER_SECOND = {  # by the unit at the end of a column's name
    **dict.fromkeys(("", "s", "sec", "secs", "seconds"), 1),
    **dict.fromkeys(("ms", "msec", "msecs", "milliseconds"), 1000),
}
_ALGONAUTS_COLUMNS = ("wordspertr", "onsetspertr", "durationspertr")
_CUE_TIMES = re.compile(r"([\d:.,]{5,20}) *--> *([\d:.,]{5,20}).*\n")


class Word(NamedTuple):
    text: str
    onset_s: float  # NaN if unknown
    end_s: float


class _Column(NamedTuple):
    at: int
    unit: str


def read_words(path: Path) -> Transcript:
    reader = {
        ".textgrid": _from_textgrid,
        ".json": _from_json,
        ".srt": _from_subtitles,
        ".vtt": _from_subtitles,
    }.get(path.suffix.lower(), _from_table)
    words = [word._replace(text=" ".join(plain(word.text).split())) for word in reader(path)]
    if words and not any(word.text for word in words):
        raise InputError(f"{path}: every word is empty. Fill them in or, for silence, list none.")
    words = [word for word in words if word.text and not _NOT_A_WORD.fullmatch(word.text)]
    phrases = [word.text for word in words if " " in word.text]
    if 2 * len(phrases) > len(words):
        raise InputError(
            f"{path} times phrases, such as {phrases[0][:40]!r}, and not words. "
            "Align each word, or transcribe with word timestamps turned on."
        )
    # A table with a row for each phone repeats its word.
    once = {word if word.end_s > word.onset_s else at: word for at, word in enumerate(words)}
    return _in_time(path, list(once.values()))


def _in_time(path: Path, words: list[Word]) -> Transcript:
    """Give untimed words a time between their neighbours', and sort by onset."""
    if not words:
        return SILENCE
    onset_s, end_s = np.array([word[1:] for word in words], dtype=float).T
    refuse_wrong_times(path, [word.text for word in words], onset_s, end_s)
    onset_s, end_s = np.fmin(onset_s, end_s), np.fmax(onset_s, end_s)
    timed = np.flatnonzero(~np.isnan(onset_s))

    # An untimed word goes where the gap from the last end to the next onset puts it.
    untimed = np.flatnonzero(np.isnan(onset_s))
    edges = np.stack([timed - 0.25, timed + 0.25], axis=1).ravel()
    edges_s = np.stack([onset_s[timed], end_s[timed]], axis=1).ravel()
    end_s[untimed] = np.interp(untimed, edges, edges_s)
    onset_s[untimed] = end_s[untimed]
    # It stays behind the word before it, even when that word overlaps the next.
    anchor = timed[np.maximum(timed.searchsorted(np.arange(len(words)), "right") - 1, 0)]
    order = np.argsort(onset_s[anchor], kind="stable")
    return Transcript(
        tuple(words[index].text for index in order),
        on_clock(onset_s[order]),
        on_clock(np.maximum.accumulate(end_s[order])),
    )


def _from_table(path: Path) -> Iterable[Word]:
    needs = "the columns onset, duration (or end) and word, with times in seconds"
    names, rows = read_named_table(path, lambda own, _: _is_algonauts(own) or _columns(own), needs)
    if not _is_algonauts(names) and (columns := _columns(names)):
        return _from_columns(path, rows, *columns)
    return _from_algonauts(path, rows, [names.index(name) for name in _ALGONAUTS_COLUMNS])


def _is_algonauts(names: list[str]) -> bool:
    return set(_ALGONAUTS_COLUMNS) <= set(names)


def _columns(names: list[str]) -> tuple[_Column, _Column, _Column, bool] | None:
    """The word, the onset, the duration or else the end, and whether it is the end."""
    word, onset, duration, end = (_column(names, known) for known in _COLUMNS.values())
    last = duration or end
    return (word, onset, last, last is end) if word and onset and last else None


def _column(names: list[str], known: Iterable[str]) -> _Column | None:
    spellings = ((name + unit, unit) for name in known for unit in _PER_SECOND)
    return next((_Column(names.index(one), unit) for one, unit in spellings if one in names), None)


def _from_columns(
    path: Path, rows: list[Row], word: _Column, onset: _Column, last: _Column, last_is_end: bool
) -> Iterable[Word]:
    times = (Row(row.line, [row.cells[onset.at], row.cells[last.at]]) for row in rows)
    if _PER_SECOND[onset.unit] != _PER_SECOND[last.unit] and not (onset.unit and last.unit):
        raise InputError(f"{path}: only one column of times names a unit. Add _s or _ms to both.")
    per_second = _PER_SECOND[onset.unit], _PER_SECOND[last.unit]
    onset_s, last_s = (to_numbers(path, times).reshape(-1, 2) / per_second).T
    if not onset.unit:
        refuse_sparse_onsets(path, onset_s)
    end_s = last_s if last_is_end else onset_s + last_s
    return map(Word, (row.cells[word.at] for row in rows), onset_s, end_s)


def _from_subtitles(path: Path) -> Iterable[Word]:
    _, *cues = _CUE_TIMES.split(re.sub(r"\r\n?", "\n", read_text(path)))
    try:
        if not cues:
            raise ValueError("no cue")
        for start, end, rest in zip(cues[::3], cues[1::3], cues[2::3], strict=True):
            text = re.split(r"\n\s*\n", f"\n{rest}")[0]
            yield Word(unescape(re.sub("<[^<>]*>", "", text)), _clock_s(start), _clock_s(end))
    except ValueError:
        raise InputError(
            f"{path} lacks times such as 00:01:02,500 --> 00:01:02,900. Save it as SRT or WebVTT."
        ) from None


def _clock_s(time: str) -> float:
    return reduce(
        lambda above, part: 60 * above + float(part), time.replace(",", ".").split(":"), 0.0
    )


def _from_algonauts(path: Path, rows: Iterable[Row], columns: list[int]) -> Iterable[Word]:
    for row in rows:
        try:
            lists = [_list_literal(row.cells[column]) for column in columns]
            for text, onset, duration in zip(*lists, strict=True):
                yield Word(str(text), _seconds(onset), _seconds(onset) + _seconds(duration))
        except (SyntaxError, TypeError, ValueError):
            raise InputError(
                f"{path}, line {row.line}: words_per_tr, onsets_per_tr and durations_per_tr "
                "must be lists of the same length. Correct the line."
            ) from None


def _list_literal(cell: str) -> list[object]:
    node = ast.parse(cell or "[]", mode="eval").body
    if not isinstance(node, ast.List):
        raise ValueError(cell)
    # A bare `nan` is how Python prints a missing time.
    return [
        math.nan if ast.unparse(item) == "nan" else ast.literal_eval(item) for item in node.elts
    ]


def _from_textgrid(path: Path) -> Iterable[Word]:
    from praatio import textgrid
    from praatio.utilities.errors import PraatioException

    require_file(path)
    try:
        grid = textgrid.openTextgrid(
            str(path), False, reportingMode="silence", duplicateNamesMode="rename"
        )
    except (PraatioException, ValueError, LookupError) as error:
        raise InputError(f"{path} is not a whole TextGrid ({error}). Save it from Praat.") from None
    tiers = [tier for tier in grid.tiers if isinstance(tier, textgrid.IntervalTier)]
    # Aligners write one tier of words for each speaker, and a tier such as word_class may follow.
    named = [tier for tier in tiers if "word" in tier.name.lower()]
    named = [tier for tier in named if re.search(r"(?i)\bwords?\s*$", tier.name)] or named
    if not named and len(tiers) != 1:
        raise InputError(
            f"{path}: cannot tell which tier holds the words ({listing(grid.tierNames)}). "
            "Name an interval tier words."
        )
    entries = [entry for tier in named or tiers for entry in tier.entries]
    return [Word(text, start, end) for start, end, text in entries]


def _from_json(path: Path) -> Iterable[Word]:
    try:
        document = json.loads(read_text(path))
        if isinstance(document, list):
            document = {"segments" if document and "words" in document[0] else "words": document}
        items = document.get("words", document.get("chunks"))
        if items is None:
            items = [item for segment in document["segments"] for item in segment["words"]]
        words = []
        for item in items:
            start, end = item.get("timestamp") or (item.get("start"), item.get("end"))
            text = item["word"] if "word" in item else item["text"]
            words.append(Word(str(text), _seconds(start), _seconds(end)))
        return words
    except json.JSONDecodeError as error:
        raise InputError(f"{path}, line {error.lineno}: {error.msg}. Correct the JSON.") from None
    except (AttributeError, LookupError, RecursionError, TypeError, ValueError):
        raise InputError(
            f"{path} has no words with a start and an end in seconds. "
            "Transcribe with word timestamps turned on."
        ) from None


def _seconds(value: object) -> float:
    return math.nan if value is None else float(str(value))
