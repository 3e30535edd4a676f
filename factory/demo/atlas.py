"""A made-up atlas for the simulated study: patches of fsaverage5 where each stream is expected."""

from pathlib import Path

import numpy as np
import yaml

from factory.outputs import write_table

# In the order in which `simulate` deals parcels to streams. Centres are in millimetres, on the
# left, and are mirrored for the right.
_CENTRES_MM = {
    "words": [(-52, 24, 12), (-48, -62, 30), (-60, -46, -8), (-54, -2, -22)],
    "picture": [(-14, -98, 2), (-42, -80, 2), (-8, -76, 8), (-30, -62, -14)],
    "sound": [(-44, -24, 8), (-62, -30, 12), (-60, -10, 0), (-50, -38, 24)],
}
_RADIUS_MM = 21
_HEMISPHERES = {"left": ("lh", 1), "right": ("rh", -1)}


def add_atlas(study_file: Path) -> None:
    """For a study of `Design.films` with 24 parcels. The atlas is no part of the study's digest."""
    from nibabel.freesurfer import write_annot
    from nilearn.datasets import load_fsaverage

    meshes, folder = load_fsaverage("fsaverage5"), study_file.parent
    patches = [(stream, place) for place in range(4) for stream in _CENTRES_MM]
    rows = [("name", "region")]
    for side, (prefix, mirror) in _HEMISPHERES.items():
        pial, inflated = (meshes[kind].parts[side].coordinates for kind in ("pial", "inflated"))
        centres = np.multiply([_CENTRES_MM[stream][at] for stream, at in patches], [mirror, 1, 1])
        seeds = np.linalg.norm(pial[:, None] - centres, axis=2).argmin(axis=0)
        # Distances on the inflated mesh follow the cortex, and do not jump across a sulcus.
        distance = np.linalg.norm(inflated[:, None] - inflated[seeds], axis=2)
        labels = np.where(distance.min(axis=1) < _RADIUS_MM, 1 + distance.argmin(axis=1), 0)
        names = [f"simulated_{prefix}_{stream}_{at + 1}" for stream, at in patches]
        colours = np.outer(np.arange(1, len(names) + 2), [1, 0, 0, 0])
        write_annot(folder / f"{prefix}.annot", labels, colours, ["background", *names])
        rows += [(name, stream) for name, (stream, _) in zip(names, patches, strict=True)]
    write_table(folder / "parcels.tsv", rows)
    atlas = {"names": "parcels.tsv", "surface": ["lh.annot", "rh.annot"]}
    study_file.write_text(study_file.read_text() + yaml.safe_dump({"atlas": atlas}))
