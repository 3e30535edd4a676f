"""Run every coalition of streams on a split, and keep the sums from which attribution follows."""

from collections import defaultdict
from dataclasses import dataclass, replace

import numpy as np

from factory.analysis.probed import Kept, Probed, WindowWork
from factory.analysis.timeline import runs
from factory.entries import Arrays, Entry, digest
from factory.executors import MapIndices
from factory.study.excerpts import STREAMS, Excerpt
from factory.study.model import responses
from factory.study.stimuli import Sources
from factory.study.windows import Window

# The first series of `products`, before the parts.
ONE, PREDICTION, RESPONSE = range(3)
FIRST_PART = 3


def products(parts: np.ndarray, recorded: np.ndarray) -> np.ndarray:
    """(parcels, 3 + parts, 3): each series times the first 3, summed over the known rows.

    parts (parts, rows, parcels), recorded (rows, parcels)
    """
    known, parts = ~np.isnan(recorded), parts.astype(np.float64)
    series = np.stack([known, parts.sum(axis=0), np.nan_to_num(recorded), *parts]) * known
    return series.transpose(2, 0, 1) @ series[:FIRST_PART].T


@dataclass(frozen=True)
class StreamParts:
    probed: Probed
    training_windows: list[Window]
    split: str
    windows: list[Window]
    block: np.ndarray  # (the split's rows,) -1 for a row that is not used

    def sums(self, map_indices: MapIndices, chunk_s: int) -> tuple[list[str], list[np.ndarray]]:
        """The streams, and each member's `products` by block and subject."""
        work_id = self.probed.work_id("attribution", self.split, chunk_s, self.block)
        shelf = self.probed.workspace.analysis_work
        entry, kept = shelf[work_id], Kept(shelf.within(work_id))
        if not entry.exists():
            means = self._means(map_indices)
            kept.fill(map_indices, "coalitions", self.windows, lambda: self._work(means, chunk_s))
            self._add_up(kept, entry)
        kept.shelf.clear()
        return entry.record()["streams"], list(entry.arrays()["sums"])

    def _work(self, of_training: Entry, chunk_s: int) -> WindowWork:
        from factory.backbones.absence import Means
        from factory.devices import default_device
        from factory.training.shapley import feature_parts, through_maps
        from factory.training.trained import Trained

        workspace, members = self.probed.workspace, self.probed.members
        loaded = Trained.several(workspace, members, default_device())
        words = of_training.arrays("words/")
        means = Means(
            loaded[0].backbone, of_training.arrays("mean/"), words["ids"], words["counts"]
        )
        sources = Sources(workspace, members[0].backbone.reads_media)
        recorded = responses(workspace, self.split)

        def work(window: Window) -> Arrays:
            inputs = loaded[-1].encode(sources[window.stimulus], window, chunk_s)
            by_member = [(one, feature_parts(one, means, inputs, window)) for one in loaded]
            sums, places = [], []
            for piece in window.pieces:
                at, block = window.at[piece.subject, piece.in_window], self.block[piece.in_split]
                y = recorded[piece.in_split]
                parts = [
                    through_maps(one, own, piece.subject).flatten(0, 1).cpu().numpy()[:, at]
                    for one, own in by_member
                ]
                for rows in runs(block):
                    sums.append([products(own[:, rows], y[rows]) for own in parts])
                    places.append((block[rows.start], piece.subject))
            streams = np.isin(STREAMS, loaded[-1].streams)
            return {"sums": np.array(sums), "places": np.array(places), "streams": streams}

        return work

    def _add_up(self, kept: Kept, entry: Entry) -> None:
        first = kept.entry(self.windows[0]).arrays()
        shape = self.block.max() + 1, len(self.windows[0].at), *first["sums"].shape[1:]
        total = np.zeros(shape)
        for window in self.windows:
            own = kept.entry(window).arrays()
            for (block, subject), sums in zip(own["places"], own["sums"], strict=True):
                if block >= 0:
                    total[block, subject] += sums
        streams = np.array(STREAMS)[first["streams"]].tolist()
        entry.write({"streams": streams}, {"sums": np.moveaxis(total, 2, 0)})

    def _means(self, map_indices: MapIndices) -> Entry:
        """Of the towers' outputs and the words' tokens, over the training windows."""
        work_id = f"means-{digest(self.probed.members[-1].pass_key)}"
        shelf = self.probed.workspace.analysis_work
        entry, kept = shelf[work_id], Kept(shelf.within(work_id))
        if not entry.exists():
            kept.fill(map_indices, "mean_inputs", self.training_windows, self._tally)
            sums: dict[str, np.ndarray] = defaultdict(lambda: np.zeros(()))
            counts: dict[str, np.ndarray] = defaultdict(lambda: np.zeros(()))
            tallies = list(map(kept.entry, self.training_windows))
            for tally in tallies:
                for totals, prefix in [(sums, "sum/"), (counts, "count/")]:
                    totals |= {key: totals[key] + own for key, own in tally.arrays(prefix).items()}
            word_ids = np.concatenate([tally.arrays("words/")["ids"] for tally in tallies])
            words = dict(
                zip(["words/ids", "words/counts"], np.unique_counts(word_ids), strict=True)
            )
            means = {f"mean/{key}": sums[key] / max(int(counts[key]), 1) for key in sums}
            entry.write({}, means | words)
        kept.shelf.clear()
        return entry

    def _tally(self) -> WindowWork:
        from factory.backbones.absence import tower_outputs, word_tokens
        from factory.backbones.loading import load_backbone, tap_of
        from factory.devices import default_device

        spec, recipe = self.probed.members[-1].backbone, self.probed.members[-1].recipe
        backbone = load_backbone(spec, tap_of(spec, recipe), default_device())
        sources = Sources(self.probed.workspace, spec.reads_media)

        def work(window: Window) -> Arrays:
            source = replace(sources[window.stimulus], dropped=recipe.dropped)
            # Without its lead, which belongs to the window before.
            inputs = backbone.encode(Excerpt.of(source, window, 0, recipe.chunk_s))
            arrays = {"words/ids": inputs.ids[word_tokens(inputs)].numpy()}
            for name, rows in tower_outputs(inputs).items():
                arrays[f"sum/{name}"] = rows.double().sum(dim=0).cpu().numpy()
                arrays[f"count/{name}"] = np.array(len(rows))
            return arrays

        return work
