"""A series of parcel values as a 4D image. It is written a volume at a time: whole, it takes GB."""

import gzip
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any, cast

import numpy as np

from factory.atomic import atomically
from factory.bars import with_progress
from factory.study.atlas import Atlas, paint

_MOST_NIFTI1_ROWS = 2**15 - 1
_DESCRIPTIONS = {False: b"predicted BOLD", True: b"SIMULATED data: predicted BOLD"}


def write_nifti(
    out: Path, atlas: Atlas, values: np.ndarray, start_s: float, tr_s: float, simulated: bool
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
    header["toffset"], header["descrip"] = start_s, _DESCRIPTIONS[simulated]
    parcel_at = atlas.volume.ravel(order="F").astype(np.intp)
    with atomically(out) as partial, ExitStack() as stack:
        file: Any = stack.enter_context(partial.open("wb"))
        if out.suffix.lower() == ".gz":
            file = stack.enter_context(gzip.GzipFile("", "wb", 1, file, mtime=0))
        header.write_to(file)
        for row in with_progress(f"Writing {out}", values):
            file.write(paint(parcel_at, row, outside=0).data)


def is_predicted_image(path: Path) -> bool:
    """Return whether the file's header has the description that `write_nifti` gives."""
    import nibabel
    from nibabel.filebasedimages import ImageFileError
    from nibabel.spatialimages import HeaderDataError

    with suppress(ImageFileError, HeaderDataError, EOFError, OSError):
        image = nibabel.load(path)
        is_volume = isinstance(image, nibabel.Nifti1Image)
        return is_volume and cast(Any, image.header)["descrip"].item() in _DESCRIPTIONS.values()
    return False
