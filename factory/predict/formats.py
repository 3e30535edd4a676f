"""Users' paths: the kinds of file that a prediction is saved as, and the names beside it."""

import os
from pathlib import Path

NIFTI = (".nii", ".nii.gz")
SUFFIXES = (".npz", ".tsv", ".csv", *NIFTI)

Pathlike = str | os.PathLike[str]


def as_path(path: Pathlike) -> Path:
    return Path(os.path.expanduser(path))  # noqa: PTH111  It leaves an unknown user alone.


def suffix_of(out: Path) -> str:
    return next((one for one in SUFFIXES if out.name.lower().endswith(one)), "")


def beside(out: Path, ending: str) -> Path:
    return out.with_name(out.name.removesuffix(out.name[-len(suffix_of(out)) :]) + ending)
