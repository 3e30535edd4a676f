"""A run's confounds, and which of its scans are dummies or are censored."""

import tempfile
import warnings
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from factory.errors import InputError
from factory.study.fmriprep.options import NO_CONFOUNDS, STRATEGIES
from factory.study.tables import read_lines

_CENSOR_DVARS = 1.5  # standardized, as in fMRIPrep


@dataclass(frozen=True)
class Confounds:
    values: np.ndarray  # (scans, regressors)
    usable: np.ndarray  # (scans,)


def read_confounds(path: Path, strategy: str, censor_mm: float) -> Confounds:
    from nilearn.interfaces.fmriprep import load_confounds

    options = STRATEGIES[strategy]
    # With no part at all, nilearn gives no table.
    parts = (*options["strategy"], "high_pass", *(["scrub"] if censor_mm else []))
    options = options | {"strategy": tuple(dict.fromkeys(parts)), "scrub": 0, "demean": False}
    # nilearn takes an image's name, and matches tables to it too loosely when one run's name is
    # part of another's. Here there is only one to find.
    with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings(action="ignore"):
        for suffix in (".tsv", ".json"):
            link = Path(folder, f"sub-1_desc-confounds_timeseries{suffix}")
            link.symlink_to(path.with_suffix(suffix))
        try:
            table, kept = load_confounds(
                f"{folder}/sub-1_desc-preproc_bold.nii.gz",
                fd_threshold=censor_mm,
                std_dvars_threshold=_CENSOR_DVARS,
                **options,
            )
            # fMRIPrep's cosines span the run. Each split gets its own when it is prepared.
            values = table.loc[:, [not name.startswith("cosine") for name in table]].to_numpy(float)
        except (IndexError, KeyError, TypeError, ValueError) as error:
            raise InputError(
                f"{path} lacks what --confounds {strategy} and --censor {censor_mm:g} need "
                f"({str(error)[:160].replace(folder, '')}). Choose other confounds, such as "
                f"{NO_CONFOUNDS}, or --censor 0."
            ) from None
    scans = len(read_lines(path)) - 1
    values = values if values.size else np.empty((scans, 0))
    usable = np.isin(np.arange(scans), kept) if kept is not None else np.ones(scans, bool)
    return Confounds(values, usable & np.isfinite(values).all(axis=1))
