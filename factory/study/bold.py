"""BOLD files: text tables, .npy and HDF5."""

import re
from pathlib import Path

import numpy as np

from factory.errors import InputError, choices
from factory.files import require_file
from factory.study.bold_table import Bold, read_table

MAX_VALUES = 500_000_000
_HDF5 = re.compile(r"(?P<file>.+?\.(?:h5|hdf5))(?::(?P<key>.*))?", re.IGNORECASE)
_OTHER_FORMATS = (".nii", ".gz", ".gii", ".mgz", ".npz", ".pkl", ".pt", ".xls", ".xlsx")


def read_bold(folder: Path, source: str) -> Bold:
    """Read `source`, a path from `folder` that may end in `:key` for HDF5."""
    if hdf5 := _HDF5.fullmatch(source):
        return _from_hdf5(folder / hdf5["file"], hdf5["key"])
    path = folder / source
    if path.suffix.lower() in _OTHER_FORMATS:
        raise InputError(
            f"{path} is no table of parcels. Save rows by parcels as a text table, .npy or HDF5."
        )
    return _from_npy(path) if path.suffix.lower() == ".npy" else read_table(path)


def _checked(where: str, array: np.ndarray) -> Bold:
    """`array` may still be on disk: its size is checked before it is read."""
    if array.dtype.kind not in "fiu" or array.ndim != 2 or not array.size:
        raise InputError(
            f"{where} holds {array.dtype} with shape {array.shape}. "
            "Save numbers, as rows by parcels."
        )
    if array.size > MAX_VALUES:
        raise InputError(f"{where} is over the limit of {MAX_VALUES:,} values. Use fewer parcels.")
    values = np.array(array, np.float32 if np.can_cast(array.dtype, np.float32) else np.float64)
    if np.isinf(values).any():
        row = np.isinf(values).any(axis=1).argmax()
        raise InputError(f"{where}: row {row} is infinite. Write NaN for a missing value.")
    return Bold(values)


def _from_npy(path: Path) -> Bold:
    require_file(path)
    try:
        array = np.lib.format.open_memmap(path, mode="r")
    except (ValueError, EOFError) as error:
        raise InputError(f"{path} is not a whole .npy array ({error}). Save it again.") from None
    return _checked(str(path), array)


def _from_hdf5(path: Path, key: str | None) -> Bold:
    import h5py

    require_file(path)
    try:
        with h5py.File(path, "r") as file:
            if not key or not isinstance(file.get(key), h5py.Dataset):
                raise InputError(
                    f"{path} has no data set {key or ''!r}. Name one as {path.name}:key. "
                    + choices(key or "", file)
                )
            return _checked(f"{path}:{key}", file[key])
    except OSError as error:
        raise InputError(f"{path} is not a whole HDF5 file ({error}). Save it again.") from None
