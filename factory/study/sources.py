"""The kinds of source that `factory prepare` takes."""

from pathlib import Path

from factory.errors import InputError
from factory.study.fmriprep.bids import find_derivatives
from factory.study.spec import StudySpec, read_spec


def read_source(source: Path, hold_out: str | None = None) -> StudySpec:
    if source.is_dir() and (source / "study.yaml").is_file():
        source = source / "study.yaml"
    if source.is_dir() and find_derivatives(source):
        raise InputError(
            f"{source} holds fMRIPrep's output. Name the parcels to take from it with --atlas: "
            "a NIfTI volume of labels, or a .dlabel.nii."
        )
    if source.is_dir():
        from factory.study.algonauts import read_algonauts

        return read_algonauts(source, hold_out)
    if hold_out:
        raise InputError(f"--hold-out is for an Algonauts folder. Set the splits in {source}.")
    return read_spec(source)
