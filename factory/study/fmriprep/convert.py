"""Extract the parcels of each run, cut them to their stimuli, and describe them as a study."""

import csv
import os
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np

from factory.bars import with_progress
from factory.entries import digest, writing
from factory.errors import InputError, listing
from factory.study.fmriprep import bids, draft
from factory.study.fmriprep.draft import Cut
from factory.study.fmriprep.options import Options
from factory.study.fmriprep.parcellation import Parcellation, Volume, read_parcellation
from factory.study.fmriprep.plan import Plan, Planned, make_plan
from factory.study.fmriprep.runs import find_runs
from factory.study.model import on_clock
from factory.study.spec import RecordingSpec
from factory.workspace import Workspace

_MOST_THREADS = 16
_LEAST_USABLE_SHARE = 0.75


@dataclass(frozen=True)
class Converted:
    study: Path
    notes: list[str]


def convert(source: Path, root: Path, options: Options) -> Converted:
    """Write only into the workspace `root`. An edited study keeps its files, named by content."""
    Workspace.find(root)  # Better to refuse it now than after the extraction.
    folder = Workspace.converted_scans(root)
    derivatives, raw = _data_sets(source, folder, options.bids)
    names = options.names and options.names.absolute()
    parcellation = read_parcellation(options.atlas.absolute(), names)
    runs, notes = find_runs(derivatives, parcellation, options.space, options.tasks)
    plan = make_plan(runs, derivatives, raw, options)
    notes += plan.notes

    cuts, outside, masked, scans = [], [], 0, 0
    for one, means in zip(plan.runs, _extracted(parcellation, plan.runs, folder), strict=True):
        for showing, cut in zip(one.showings, _cuts(one, means, plan, folder), strict=True):
            if cut:
                cuts.append(cut)
                masked, scans = masked + (~cut.usable).sum(), scans + len(cut.usable)
            else:
                outside.append(f"{showing.file} at {showing.onset_s:g} s in {one.run.name}")
    if not cuts:
        raise InputError(
            f"No scan lies inside a stimulus: {listing(outside, 2)}. Give events in seconds."
        )
    if outside:
        notes.append(f"Left out, as no scan lies inside them: {listing(outside, 4)}.")

    if moving := [cut.run for cut in cuts if cut.usable.mean() < _LEAST_USABLE_SHARE]:
        notes.append(
            f"Over {1 - _LEAST_USABLE_SHARE:.0%} of the rows are masked in {listing(moving, 4)}."
        )

    summary = (
        f"Confounds: {options.confounds}. Masked as dummy scans or for motion: "
        f"{masked:,} of {scans:,} rows."
    )
    heading = [
        f"Written by `factory prepare` from {derivatives} with {parcellation.path}. {summary}",
        "Edit it, and run `factory prepare` on it. Once edited, it is never overwritten.",
    ]
    atlas = _atlas_keys(parcellation, names, folder)
    text, stated = draft.compose(heading, list(plan.stimuli.values()), cuts, atlas, plan.guessed)
    study = folder / draft.STUDY
    if draft.store(folder, text):
        note = (
            f"{study} was edited, so it is prepared as it is. What the scans and these options "
            f"give is beside it, in {draft.DRAFT}. Delete {draft.STUDY} to start from that."
        )
        return Converted(study, [note])
    return Converted(study, [f"Wrote {study}, which you can edit.", summary, *notes, *stated])


def _data_sets(source: Path, folder: Path, raw: Path | None) -> tuple[Path, Path | None]:
    derivatives = bids.find_derivatives(source)
    if derivatives is None:
        raise InputError(
            f"--atlas is for fMRIPrep's output, and {source} has no sub-*/func/*{bids.NIFTI[0]} "
            f"or *{bids.CIFTI[0]}. Name the folder that holds fMRIPrep's subject folders."
        )
    if raw and not any(raw.glob("sub-*/")) and not bids.has_shared_files(raw):
        raise InputError(
            f"{raw} holds no subjects, events or stimuli.  Give --bids the raw BIDS folder."
        )
    raw = raw.resolve() if raw else bids.find_raw(derivatives)
    if folder.resolve() in (derivatives, raw) or folder.parent.resolve() in (derivatives, raw):
        raise InputError(
            f"A workspace at {folder.parent} would mix its files with those of the data set. "
            "Give --workspace a folder of its own."
        )
    return derivatives, raw


def _extracted(
    parcellation: Parcellation, runs: list[Planned], folder: Path
) -> Iterator[np.ndarray]:
    """Each run's (scans, parcels), in order. A run that was extracted before is not read again."""
    threads = ThreadPoolExecutor(min(os.cpu_count() or 1, _MOST_THREADS))
    try:
        paths = threads.map(partial(_extract, parcellation, folder), runs)
        yield from map(np.load, with_progress("Extracting parcels", paths, len(runs)))
    finally:
        threads.shutdown(cancel_futures=True)


def _extract(parcellation: Parcellation, folder: Path, one: Planned) -> Path:
    files = [
        (own.name, own.stat().st_size, own.stat().st_mtime_ns)
        for own in (one.bold, one.mask)
        if own
    ]
    path = folder / "runs" / f"{one.run.name}_{digest(parcellation.id, files)}.npy"
    if not path.exists():
        _save(path, parcellation.means(one.bold, one.mask))
    return path


def _cuts(one: Planned, means: np.ndarray, plan: Plan, folder: Path) -> Iterator[Cut | None]:
    """For each showing, its rows, if it has any."""
    confounds = np.empty((len(means), 0))
    if one.confounds:
        confounds = one.confounds.values
        if len(confounds) != len(means):
            raise InputError(
                f"{one.bold} has {len(means):,} scans, and its confounds file {len(confounds):,} "
                "rows. Use both as fMRIPrep wrote them: dummy scans need not be trimmed."
            )
        means[~one.confounds.usable] = np.nan

    def kept(kind: str, values: np.ndarray) -> str:
        name = f"recordings/{one.run.name}_{kind}-{digest(values)[:8]}.npy"
        if not (folder / name).exists():
            _save(folder / name, values)
        return name

    times_s = on_clock(one.first_s + one.tr_s * np.arange(len(means)))
    for showing in one.showings:
        rows = slice(*times_s.searchsorted(on_clock([showing.onset_s, showing.end_s])))
        if rows.stop - rows.start < 2:
            yield None
            continue
        spec = RecordingSpec(
            one.run.subject,
            plan.stimuli[showing.file].name,
            kept("bold", means[rows]),
            float(on_clock(times_s[rows.start] - showing.onset_s)),
            confounds=kept("confounds", confounds[rows]) if confounds.size else None,
        )
        usable = ~np.isnan(means[rows]).all(axis=1)
        yield Cut(spec, one.run.name, usable, confounds.shape[1], one.tr_s)


def _atlas_keys(parcellation: Parcellation, names: Path | None, folder: Path) -> dict[str, str]:
    keys = {"names": str(names)} if names else {}
    if isinstance(parcellation, Volume):
        return keys | {"volume": str(parcellation.path)}
    if not names:
        rows = [(one.label, one.name, one.region) for one in parcellation.parcels]
        keys["names"] = f"parcels-{digest(rows)[:8]}.tsv"
        with writing(folder / keys["names"]) as path, path.open("w", encoding="utf-8") as file:
            csv.writer(file, "excel-tab").writerows([("index", "name", "region"), *rows])
    return keys


def _save(path: Path, values: np.ndarray) -> None:
    with writing(path) as unfinished, unfinished.open("wb") as file:
        np.save(file, values)
