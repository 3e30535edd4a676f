"""A miniature BIDS data set with fMRIPrep's output, in which everything is planted."""

import json
from dataclasses import dataclass, field
from pathlib import Path

import nibabel
import numpy as np
import pandas as pd
from nibabel.cifti2 import BrainModelAxis, LabelAxis, SeriesAxis

from factory.demo.simulate import hemodynamic_response

SPACE = "space-MNI152NLin2009cAsym_res-2"
AFFINE = np.array([[2, 0, 0, -8], [0, 2, 0, -6], [0, 0, 2, -4], [0, 0, 0, 1.0]])
LABELS = (3, 7, 8, 20)
NAMES = ("Vis_1", "Vis_2", "Aud_1", "Thalamus")
MOTION = [f"{kind}_{axis}" for kind in ("trans", "rot") for axis in "xyz"]
DUMMIES, SPIKES = 3, [40, 41, 200]
STORY_S = 500

VOXELS = np.zeros((8, 6, 4), np.int16)
VOXELS[:, 1:] = np.repeat(LABELS, 2)[:, None, None]
# Of twelve vertices in each hemisphere, these are the medial wall.
WALL = {"CortexLeft": [0, 1, 5], "CortexRight": [11]}
VERTICES = {"CortexLeft": np.repeat([3, 7], 6), "CortexRight": np.repeat([8, 0], 6)}


def write_json(path, **keys):
    path.write_text(json.dumps(keys))


def write_events(path, *rows):
    path.parent.mkdir(parents=True, exist_ok=True)
    table = pd.DataFrame(rows, columns=["onset", "duration", "stim_file"])
    table.to_csv(path, sep="\t", index=False, na_rep="n/a")


def unfetch(path):
    """As DataLad leaves a file whose content is elsewhere."""
    path.unlink()
    path.symlink_to("../.git/annex/objects/none")


@dataclass
class Tree:
    folder: Path
    rng: np.random.Generator = field(default_factory=lambda: np.random.default_rng(0))
    signals: dict = field(default_factory=dict)  # by run, (scans, parcels)
    ends_s: dict = field(default_factory=dict)  # of each story's words

    def __post_init__(self):
        self.raw, self.workspace = self.folder / "bids", self.folder / "workspace"
        self.derivatives = self.raw / "derivatives" / "fmriprep"
        self.atlas, self.dlabel = self.folder / "atlas.nii.gz", self.folder / "atlas.dlabel.nii"
        self.names = self.folder / "names.tsv"
        self.derivatives.mkdir(parents=True)
        (self.raw / "stimuli").mkdir()
        nibabel.save(nibabel.Nifti1Image(VOXELS, AFFINE), self.atlas)
        pd.DataFrame({"index": LABELS, "name": NAMES}).to_csv(self.names, sep="\t", index=False)

        # The atlas has the medial wall, the other hemisphere first, and its x axis flipped.
        flipped = AFFINE @ np.array([[-1, 0, 0, 7], [0, 1, 0, 0], [0, 0, 1, 0], [0, 0, 0, 1]])
        right, left = (BrainModelAxis.from_mask(np.ones(12), name) for name in reversed(WALL))
        deep = BrainModelAxis.from_mask(VOXELS[::-1] == 20, "ThalamusLeft", flipped)
        keys = np.concatenate([*reversed(VERTICES.values()), np.full(len(deep), 20)])
        table = dict(
            zip((0, *LABELS), ((name, (0, 0, 0, 1)) for name in ("???", *NAMES)), strict=True)
        )
        axes = LabelAxis(["parcels"], [table]), right + left + deep
        nibabel.save(nibabel.Cifti2Image(keys[None].astype(np.float32), axes), self.dlabel)

    def func(self, run, root=None):
        parts = [part for part in run.split("_") if part.startswith(("sub-", "ses-"))]
        folder = (root or self.derivatives).joinpath(*parts, "func")
        folder.mkdir(parents=True, exist_ok=True)
        return folder

    def file(self, run, ending=f"{SPACE}_desc-preproc_bold.nii.gz"):
        return self.func(run) / f"{run}_{ending}"

    def events(self, run):
        return self.func(run, self.raw) / f"{run}_events.tsv"

    def story(self, name, seconds):
        if name not in self.ends_s:
            ends_s = np.cumsum(self.rng.exponential(0.5, 4 * seconds)).round(2) + 0.1
            self.ends_s[name] = ends_s = ends_s[ends_s < seconds]
            words = pd.DataFrame({"onset": ends_s - 0.1, "end": ends_s, "word": "word"})
            words.round(2).to_csv(self.raw / "stimuli" / f"{name}.tsv", sep="\t", index=False)
        return self.ends_s[name]

    def add(self, run, shown=(("story", 12, STORY_S),), scans=270, tr_s=2.0, first_s=0.9):
        """A run in both formats. `shown` has each story's name, onset and duration."""
        write_events(self.events(run), *[(*when, f"{name}.tsv") for name, *when in shown])
        times_s, drive = first_s + tr_s * np.arange(scans), 0
        for name, onset_s, seconds in shown:
            lags_s = times_s[:, None] - onset_s - self.story(name, seconds)
            drive += hemodynamic_response(lags_s).sum(axis=1) - 1.67 * (abs(lags_s - 5).min(1) < 3)
        signal = np.outer(drive / drive.std(), [1, -1, 1, 1]) + self.rng.normal(size=(scans, 4)) / 2
        self.signals[run] = signal

        columns = [*MOTION, "csf", "white_matter", "global_signal"]
        table = pd.DataFrame(self.rng.normal(size=(scans, 9)), columns=columns)
        drift = np.cos(times_s / 90) / 4 + times_s / 100
        bold = (
            1000 + signal + 10 * drift[:, None] + table.values[:, :8] @ self.rng.normal(size=(8, 4))
        )
        spikes = [scan for scan in SPIKES if scan < scans]
        bold[:DUMMIES] += 300
        bold[spikes] -= 200
        self._confounds(run, table, spikes, tr_s)

        by_label = np.zeros((21, scans), np.float32)
        by_label[list(LABELS)] = bold.T
        mask = np.ones(VOXELS.shape, np.uint8)
        mask[:, :, 0] = 0
        data = by_label[VOXELS] + self.rng.normal(size=(*VOXELS.shape, scans)).astype("f4") / 100
        data[mask == 0] = 500 * self.rng.normal(size=scans)
        nibabel.save(nibabel.Nifti1Image(data, AFFINE), self.file(run))
        masks = self.file(run, f"{SPACE}_desc-brain_mask.nii.gz")
        nibabel.save(nibabel.Nifti1Image(mask, AFFINE), masks)

        kept = {name: ~np.isin(range(12), wall) for name, wall in WALL.items()}
        left, right = (BrainModelAxis.from_mask(own, name) for name, own in kept.items())
        deep = BrainModelAxis.from_mask(VOXELS == 20, "ThalamusLeft", AFFINE)
        keys = np.concatenate(
            [*(VERTICES[name][own] for name, own in kept.items()), [20] * len(deep)]
        )
        dense = nibabel.Cifti2Image(
            by_label[keys].T, (SeriesAxis(0, tr_s, scans), left + right + deep)
        )
        nibabel.save(dense, self.file(run, "space-fsLR_den-91k_bold.dtseries.nii"))
        for ending in (f"{SPACE}_desc-preproc_bold.json", "space-fsLR_den-91k_bold.json"):
            timing = {"RepetitionTime": tr_s, "SliceTimingCorrected": True, "StartTime": first_s}
            write_json(self.file(run, ending), **timing)
        return self

    def _confounds(self, run, table, spikes, tr_s):
        scans = np.arange(len(table))
        for name in MOTION:
            table[f"{name}_derivative1"] = table[name].diff()
            for own in (name, f"{name}_derivative1"):
                table[f"{own}_power2"] = table[own] ** 2
        table["framewise_displacement"] = np.where(np.isin(scans, spikes), 1.2, 0.1)
        table["std_dvars"] = 1.0
        table.loc[0, ["framewise_displacement", "std_dvars"]] = np.nan
        for scan in range(DUMMIES):
            table[f"non_steady_state_outlier{scan:02}"] = (scans == scan) * 1.0
        for order in range(int(2 * len(scans) * tr_s / 128)):
            table[f"cosine{order:02}"] = np.cos(np.pi * (order + 1) * (scans + 0.5) / len(scans))
        components = [f"a_comp_cor_{index:02}" for index in range(7)]
        table[components] = self.rng.normal(size=(len(scans), 7))
        path = self.file(run, "desc-confounds_timeseries.tsv")
        table.to_csv(path, sep="\t", index=False, na_rep="n/a")
        write_json(path.with_suffix(".json"), **{name: {"Mask": "combined"} for name in components})
