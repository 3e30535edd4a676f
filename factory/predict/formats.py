"""The kinds of file that a prediction is saved as, and the names of those beside it."""

from pathlib import Path

NIFTI = (".nii", ".nii.gz")
SUFFIXES = (".npz", ".tsv", ".csv", *NIFTI)


def suffix_of(out: Path) -> str:
    return next((one for one in SUFFIXES if out.name.lower().endswith(one)), "")


def beside(out: Path, ending: str) -> Path:
    return out.with_name(out.name.removesuffix(out.name[-len(suffix_of(out)) :]) + ending)
