"""Files that users ask for, outside the workspace."""

import csv
from collections.abc import Iterable, Sequence
from pathlib import Path
from tempfile import TemporaryFile
from zipfile import ZipFile

import numpy as np

from factory.atomic import atomically
from factory.entries import Arrays
from factory.errors import InputError
from factory.workspace import Workspace

_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")


def require_writable(workspace: Workspace | None, out: Path) -> None:
    if workspace and workspace.owns(out):
        raise InputError(f"{out} is one of the workspace's own paths. Name another.")
    if out.is_dir():
        raise InputError(f"{out} cannot be written, as it is a folder. Name a file.")
    try:
        TemporaryFile(dir=out.parent).close()
    except OSError as error:
        raise InputError(
            f"{out} cannot be written ({error.strerror}). Name a file in a folder that exists, "
            "and that you may write to."
        ) from None


def write_npz(out: Path, arrays: Arrays) -> None:
    """`np.savez` would take an array named `file` for its own argument."""
    with atomically(out) as partial, ZipFile(partial, "w") as archive:
        for name, array in arrays.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as file:
                np.lib.format.write_array(file, array, allow_pickle=False)


def write_table(out: Path, rows: Iterable[Sequence[object]]) -> None:
    """With commas if it is a .csv, and otherwise tabs. The first row is the header."""
    separator = "," if out.suffix.lower() == ".csv" else "\t"
    with atomically(out) as partial, partial.open("w", encoding="utf-8", newline="") as file:
        writer = csv.writer(file, delimiter=separator)
        writer.writerows(map(_as_text, row) for row in rows)


def _as_text(cell: object) -> object:
    """An apostrophe keeps a spreadsheet from running a name as a formula."""
    return f"'{cell}" if isinstance(cell, str) and cell.startswith(_FORMULA_STARTS) else cell
