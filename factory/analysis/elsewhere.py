"""Run members on another prepared study."""

from collections import defaultdict
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from factory.analysis.probed import Kept, Probed, WindowWork
from factory.entries import Arrays
from factory.errors import InputError, listing
from factory.executors import MapIndices
from factory.study.model import TRAIN, Split, Study, near
from factory.study.stimuli import Sources
from factory.study.windows import Window
from factory.training.sizes import windows_by_split
from factory.workspace import Workspace


@dataclass(frozen=True)
class Caveats:
    """What makes a split of another study easier or harder for a member than it seems."""

    lacking_streams: list[str]  # that it was trained with, and that no stimulus there has
    seen_share: float  # of the rows, those at a time in a stimulus that it was trained on
    namesakes: list[str]  # subjects with the name of one that it was trained on


@dataclass(frozen=True)
class Elsewhere:
    probed: Probed
    home: Study  # on which the members were trained
    workspace: Workspace
    study: Study  # It counts as simulated if either is.
    windows: dict[str, list[Window]]

    @classmethod
    def of(cls, probed: Probed, workspace: Workspace) -> Self:
        home, study = Study.load(probed.workspace), Study.load(workspace)
        if study.parcels != home.parcels:
            raise InputError(
                f"{probed.name} predicts {home.parcels:,} parcels, and the study in "
                f"{workspace.root} has {study.parcels:,}. Prepare it with the same parcels, in the "
                "same order."
            )
        if workspace.training_id == probed.workspace.training_id:
            raise InputError(
                f"{workspace.root} holds the recordings that {probed.name} was trained on. "
                "Name a workspace with other subjects."
            )
        windows = windows_by_split(study, probed.members[-1].recipe, trained_on=home)
        study = replace(study, simulated=study.simulated or home.simulated)
        return cls(probed, home, workspace, study, windows)

    def check(self, split: Split) -> Caveats:
        """Refuse a split in which the members have nothing to read."""
        names = {segment.stimulus for segment in split.segments}
        if blank := sorted(name for name in names if not self.study.stimuli[name].readable):
            raise InputError(
                f"{self.workspace.root}: a backbone has nothing to read for {listing(blank)}. "
                "In study.yaml, give each its media or words, and prepare again."
            )
        read = self._streams(self.probed.workspace, self.home.splits[TRAIN])
        if not read & (found := self._streams(self.workspace, split)):
            raise InputError(
                f"{self.probed.name} reads {listing(sorted(read))}, which the split {split.name} "
                f"of {self.workspace.root} lacks. Add that to its study.yaml, and prepare again."
            )
        namesakes = sorted(set(self.study.subjects).intersection(self.home.subjects))
        return Caveats(sorted(read - found), self._seen_share(split), namesakes)

    def run(self, map_indices: MapIndices, windows: list[Window], with_features: bool) -> Kept:
        """Keep `group/I`, the predictions of member I through its mean maps, and `features/I`."""
        probed, workspace = self.probed, self.workspace

        def set_up() -> WindowWork:
            from factory.devices import default_device
            from factory.training.trained import Trained

            loaded = Trained.several(probed.workspace, probed.members, default_device())
            sources = Sources(workspace, probed.members[0].backbone.reads_media)

            def work(window: Window) -> Arrays:
                inputs, arrays = loaded[-1].encode(sources[window.stimulus], window), {}
                for index, trained in enumerate(loaded):
                    features = trained.features(inputs, window)
                    arrays[f"group/{index}"] = trained.predict_group(features)
                    if with_features:
                        arrays[f"features/{index}"] = features.half()
                return {name: tensor.cpu().numpy() for name, tensor in arrays.items()}

            return work

        work_id = probed.work_id("elsewhere", workspace.study_id, with_features)
        kept = Kept(probed.workspace.analysis_work.within(work_id))
        kept.fill(map_indices, "other_study", windows, set_up)
        return kept

    def _seen_share(self, split: Split) -> float:
        trained_s = defaultdict(list)
        for segment in self.home.splits[TRAIN].segments:
            for content in filter(None, self.home.stimuli[segment.stimulus].inputs):
                trained_s[content].append(segment.times_s(self.home.tr_s))
        seen = 0
        for segment in split.segments:
            inputs = self.study.stimuli[segment.stimulus].inputs
            times_s = [own for content in inputs if content for own in trained_s[content]]
            same_s = np.unique(np.concatenate([[], *times_s]))
            seen += near(segment.times_s(self.study.tr_s), same_s, self.home.tr_s / 2).sum()
        return float(seen / split.rows)

    def _streams(self, workspace: Workspace, split: Split) -> set[str]:
        member = self.probed.members[-1]
        sources = Sources(workspace, member.backbone.reads_media)
        names = {segment.stimulus for segment in split.segments}
        found = {stream for name in names for stream in sources[name].streams}
        return found - member.recipe.dropped
