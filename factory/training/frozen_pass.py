"""The pass of a frozen backbone that all its ridge starts and frozen members share."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import zip_longest

from factory.backbones.base import Streams
from factory.backbones.loading import load_backbone, tap_of
from factory.study.windows import Window
from factory.training.data import Data, View
from factory.training.member import START_LEAD_S, Member
from factory.training.pace import Activity, Listener, Pace, Report
from factory.training.sizes import PCA_WINDOWS
from factory.training.states import fixed_states, states_entry


class FrozenPass:
    """States wait on disk if a frozen member will read them, or if they are in the PCA's sample.

    Of the other windows only features are kept.
    """

    def __init__(self, data: Data, members: Sequence[Member], report: Listener, pace: Pace) -> None:
        self._data, self._members, self._report, self.pace = data, members, report, pace
        self._shelf = data.workspace.frozen_states
        self.frozen = [m for m in members if m.is_frozen and m.recipe.lead_s == START_LEAD_S]
        training = data.training_windows
        self.sample = training[:: math.ceil(len(training) / PCA_WINDOWS)]
        self._windows = data.every_window if self.frozen else training
        self._passed: set[Window] = set()
        self._tokens = 0

    def read(
        self, windows: Sequence[Window], readers: Sequence[Member]
    ) -> Iterator[tuple[Window, Mapping[str, Streams]]]:
        """Each window with its states, by `states_id`."""
        for window, following in zip_longest(windows, windows[1:]):
            self.pace.reached()
            everyone = [*self.frozen, *readers]
            ahead = following and not self._is_stored(following, everyone)
            self._data.prefetch([View(following, START_LEAD_S)] if ahead else [])
            kept = everyone if window in self.sample else self.frozen
            shelves = {member.states_id: self._shelf for member in kept}
            states = fixed_states(self._data, everyone, View(window, START_LEAD_S), shelves)
            yield window, states
            self._tokens += sum(len(own.times_s) for own in next(iter(states.values())).values())
            self.count([window])

    def count(self, windows: Iterable[Window]) -> None:
        self._passed.update(windows)
        step, steps = len(self._passed), len(self._windows)
        activity = Activity("start", step, steps, tokens=self._tokens)
        self._report(Report(step / steps, {member.id: activity for member in self._members}))

    def forget_sample(self, readers: Sequence[Member]) -> None:
        kept = {one.states_id for one in self.frozen}
        for key in sorted({one.states_id for one in readers} - kept):
            for window in self.sample:
                states_entry(self._shelf, key, View(window, START_LEAD_S)).delete()

    def complete(self) -> None:
        """Read the windows that frozen members still lack."""
        lacking = [one for one in self._windows if not self._is_stored(one, self.frozen)]
        self.count(set(self._windows).difference(lacking))
        for _ in self.read(lacking, []):
            pass

    def _is_stored(self, window: Window, readers: Sequence[Member]) -> bool:
        view, keys = View(window, START_LEAD_S), {member.states_id for member in readers}
        return all(states_entry(self._shelf, key, view).exists() for key in sorted(keys))


def cache_tower_outputs(
    part: int, parts: int, data: Data, members: Sequence[Member], report: Listener, pace: Pace
) -> None:
    """Run the towers on one of `parts` stretches of the windows, and keep their outputs.

    The stretches are contiguous, because a window's lead shares chunks with the window before.
    """
    count, spec = len(data.every_window), members[0].backbone
    windows = data.every_window[part * count // parts : (part + 1) * count // parts]
    # The pass and the packs that follow on this worker need the deepest tap.
    layers = max(tap_of(spec, member.recipe) for member in members)
    backbone = load_backbone(spec, layers, data.device)
    for step, window in enumerate(windows):
        activity = Activity("start", step, len(windows))
        report(Report(step / len(windows), {member.id: activity for member in members}))
        pace.reached()
        data.encode(backbone, View(window, START_LEAD_S))
    report(Report(1.0))
