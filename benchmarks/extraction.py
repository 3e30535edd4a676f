"""Parcel means of one simulated run at fMRIPrep's 2 mm size, beside nilearn's masker.

    python benchmarks/extraction.py DIR    # makes the run in DIR, if it is not there

Each side runs in its own process, and its time leaves out imports.
"""

import gzip
import multiprocessing
import resource
import sys
import time
from pathlib import Path

import nibabel
import numpy as np

SHAPE, SCANS, PARCELS = (97, 115, 97), 300, 1000
AFFINE = np.diag([2.0, 2, 2, 1])


def simulate(folder: Path) -> None:
    """A head of float32 noise, with cubes for parcels in its outer shell."""
    rng, at = np.random.default_rng(0), np.indices(SHAPE)
    radius = np.linalg.norm(2 * np.moveaxis(at, 0, -1) / SHAPE - 1, axis=-1)
    cubes = np.ravel_multi_index(tuple(at // 7), (20, 20, 20)) % PARCELS + 1
    atlas = np.where((radius > 0.5) & (radius < 0.75), cubes, 0)
    nibabel.save(nibabel.Nifti1Image(atlas.astype("i2"), AFFINE), folder / "atlas.nii.gz")
    nibabel.save(nibabel.Nifti1Image((radius < 0.74).astype("u1"), AFFINE), folder / "mask.nii.gz")
    header = nibabel.Nifti1Image(np.zeros((1, 1, 1, 1), "f4"), AFFINE).header
    header.set_data_shape((*SHAPE, SCANS))
    with gzip.open(folder / "bold.nii.gz", "wb", compresslevel=1) as file:
        header.write_to(file)
        for _ in range(SCANS):
            scan = (1000 + 20 * rng.standard_normal(SHAPE, np.float32)) * (radius < 0.85)
            file.write(scan.tobytes("F"))


def measure(side: str, folder: Path) -> tuple[np.ndarray, float, float]:
    from nilearn.maskers import NiftiLabelsMasker

    from factory.study.fmriprep.parcellation import read_parcellation

    atlas, mask, bold = (folder / f"{name}.nii.gz" for name in ("atlas", "mask", "bold"))
    began = time.perf_counter()
    if side == "factory":
        means = read_parcellation(atlas, None).means(bold, mask)
        means = means[:, ~np.isnan(means[0])]  # The masker drops these columns.
    else:
        means = NiftiLabelsMasker(atlas, mask_img=mask, standardize=None).fit_transform(bold)
    seconds = time.perf_counter() - began
    return means, seconds, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20


def main() -> None:
    folder, results = Path(sys.argv[1]), []
    if not (folder / "bold.nii.gz").exists():
        simulate(folder)
    for side in ("factory", "nilearn"):
        with multiprocessing.get_context("spawn").Pool(1) as pool:
            means, seconds, peak_gb = pool.apply(measure, (side, folder))
        print(f"{side}: {seconds:.1f} s, {peak_gb:.2f} GB, {means.shape[1]} parcels", flush=True)
        results.append(means)
    print(f"largest relative difference: {np.abs(results[0] / results[1] - 1).max():.1e}")


if __name__ == "__main__":
    main()
