"""A series of parcel values as a 4D image. It is written a volume at a time: whole, it takes GB."""

import gzip
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np

from factory.atomic import atomically
from factory.bars import with_progress
from factory.study.atlas import Atlas, paint

_MOST_NIFTI1_ROWS = 2**15 - 1


def write_nifti(
    out: Path, atlas: Atlas, values: np.ndarray, start_s: float, tr_s: float, description: str
) -> None:
    """values (rows, parcels). Voxels in no parcel are zero."""
    from nibabel import Nifti1Header, Nifti2Header

    assert atlas.volume is not None
    header = Nifti1Header() if len(values) <= _MOST_NIFTI1_ROWS else Nifti2Header()
    header.set_data_shape((*atlas.volume.shape, len(values)))
    header.set_data_dtype(np.float32)
    header.set_qform(atlas.affine, "aligned")
    header.set_sform(atlas.affine, "aligned")
    header.set_zooms((*header.get_zooms()[:3], tr_s))
    header.set_xyzt_units("mm", "sec")
    header["toffset"], header["descrip"] = start_s, description
    parcel_at = atlas.volume.ravel(order="F").astype(np.intp)
    with atomically(out) as partial, ExitStack() as stack:
        file: Any = stack.enter_context(partial.open("wb"))
        if out.suffix.lower() == ".gz":
            file = stack.enter_context(gzip.GzipFile("", "wb", 1, file, mtime=0))
        header.write_to(file)
        for row in with_progress(f"Writing {out}", values):
            file.write(paint(parcel_at, row, outside=0).data)
