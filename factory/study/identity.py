"""Stimuli are known by content, so that one under two names cannot cross a split or a fold."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from factory.entries import digest, file_digest
from factory.files import require_file
from factory.study.model import Stimulus
from factory.study.spec import StudySpec
from factory.study.transcript import Transcript

_CONTENT: list[Callable[[Stimulus], Hashable]] = [
    lambda one: one.media_id,
    lambda one: one.words_id,
]


def identify(
    spec: StudySpec, transcripts: Mapping[str, Transcript], media: Mapping[str, Path]
) -> list[Stimulus]:
    stimuli = []
    for one in spec.stimuli:
        media_id = words_id = None
        if one.name in media:
            require_file(media[one.name])
            media_id = file_digest(media[one.name])
        if words := transcripts.get(one.name):
            words_id = digest(words.words, words.onset_s, words.end_s)
        readable = bool(one.media or one.words)
        stimuli.append(Stimulus(one.name, one.episode or one.name, readable, media_id, words_id))
    first = _linked(stimuli, [*_CONTENT, lambda one: one.episode])
    return [replace(one, episode=first[one.name].episode) for one in stimuli]


def same_content(stimuli: Sequence[Stimulus]) -> dict[str, str]:
    """A label by name, which stimuli with the same media or the same words have in common."""
    return {name: first.name for name, first in _linked(stimuli, _CONTENT).items()}


def _linked(
    stimuli: Sequence[Stimulus], keys: Sequence[Callable[[Stimulus], Hashable]]
) -> dict[str, Stimulus]:
    """By name, one stimulus that stands for all those joined to it by a chain of equal keys."""
    parent = {one.name: one for one in stimuli}

    def root(one: Stimulus) -> Stimulus:
        while parent[one.name] is not one:
            one = parent[one.name]
        return one

    for key in keys:
        first: dict[Hashable, Stimulus] = {}
        for one in stimuli:
            if key(one) is not None:
                parent[root(one).name] = root(first.setdefault(key(one), one))
    return {one.name: root(one) for one in stimuli}
