"""BOLD files: text tables, .npy and HDF5."""

import re
from collections import Counter
from dataclasses import dataclass
from itertools import dropwhile
from pathlib import Path

import numpy as np

from factory.errors import InputError, choices
from factory.files import require_file
from factory.study.tables import (
    SEPARATORS,
    Row,
    read_lines,
    split_rows,
    to_number,
    to_numbers,
)

MAX_VALUES = 500_000_000
_LONGEST_RISE_ROWS = 30
_HDF5 = re.compile(r"(?P<file>.+?\.(?:h5|hdf5))(?::(?P<key>.*))?", re.IGNORECASE)

Header = tuple[str, ...] | None


@dataclass(frozen=True)
class Bold:
    values: np.ndarray  # (rows, parcels) float64, NaN where missing
    names: Header = None


def read_bold(folder: Path, source: str) -> Bold:
    """Read `source`, a path from `folder` that may end in `:key` for HDF5."""
    if hdf5 := _HDF5.fullmatch(source):
        return _from_hdf5(folder / hdf5["file"], hdf5["key"])
    path = folder / source
    return _from_npy(path) if path.suffix.lower() == ".npy" else _from_table(path)


def _checked(where: str, array: np.ndarray) -> Bold:
    """`array` may still be on disk: its size is checked before it is read."""
    if array.dtype.kind not in "fiu" or array.ndim != 2 or not array.size:
        raise InputError(
            f"{where} holds {array.dtype} with shape {array.shape}. "
            "Save numbers, as rows by parcels."
        )
    if array.size > MAX_VALUES:
        raise InputError(f"{where} is over the limit of {MAX_VALUES:,} values. Use fewer parcels.")
    values = np.array(array, dtype=np.float64)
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


def _from_table(path: Path) -> Bold:
    lines = read_lines(path)
    rows = list(split_rows(lines, _separator(lines)))
    body = list(dropwhile(lambda row: not _is_data(row), rows))
    above = rows[: len(rows) - len(body)]
    if body and above and not any(above[-1].cells) and len(above[-1].cells) == len(body[0].cells):
        # This is how pandas writes a censored scan, and skipping it would shift every later one.
        raise _unclear_scan(path, above[-1], "empty cells")
    above = [row for row in above if any(row.cells)]
    body = [row for row in body if not row.cells[0].startswith("#") or _is_data(row)]
    while body and not any(body[-1].cells):
        body.pop()
    if not body:
        raise InputError(f"{path} holds no rows of numbers. Save it as rows by parcels.")
    if len(body) > 1 and _numbers_the_columns(body):
        above.append(body.pop(0))
    if set(body[0].cells) == {"-"}:  # It may be a line of units.
        raise _unclear_scan(path, body[0], "dashes")
    _check_rows(path, body)

    values = np.array(to_numbers(path, body))
    width = values.shape[1]
    names = _names(above[-1]) if above else []
    if len(names) == width - 1 and _counts_rows(values[:, 0]):
        names = ["", *names]  # R leaves the row names' column out of the header.
    if len(names) != width or 2 * sum(map(bool, names)) < width:
        names = []  # a title, not a header
    kept = np.ones(width, dtype=bool)
    if not any(row.cells[-1] for row in body) and not (names and names[-1]):
        kept[-1] = False  # Every line ends with a separator.
    for column in range(width - 1):
        if not _counts_rows(values[:, column]):
            _refuse_gaps(path, body, values[:, column])
            break
        kept[column] = False
    return Bold(values[:, kept], tuple(np.array(names)[kept].tolist()) if names else None)


def _separator(lines: list[tuple[int, str]]) -> str:
    """The first separator that splits most of the last lines into numbers."""
    sample = [line for line in lines[-200:] if re.search(r"\d", line[1])][-9:]
    for separator in SEPARATORS:
        rows = split_rows(sample, separator)
        if 2 * sum(len(row.cells) > 1 and _is_data(row) for row in rows) > len(sample):
            # `1,5 2,5` splits at the comma as well, but not into numbers alone.
            cells = [cell for row in split_rows(sample, separator) for cell in row.cells]
            if separator != "," or not any(" " in cell for cell in cells[-9:]):
                return separator
    return SEPARATORS[0]


def _is_data(row: Row) -> bool:
    """Mostly numbers. A row with one slip in it is still data, so that the slip is reported."""
    cells = [cell for cell in row.cells if cell]
    return bool(cells) and 2 * sum(to_number(cell) is not None for cell in cells) > len(cells)


def _names(header: Row) -> list[str]:
    """Without the # that NumPy writes before a header."""
    first, *rest = header.cells
    return rest if first == "#" else [first.removeprefix("#").strip(), *rest]


def _numbers_the_columns(rows: list[Row]) -> bool:
    """Whether the first row is a header of rising whole numbers, as pandas and atlases give."""
    labels = _whole_numbers(rows[0])
    if len(labels) < 2 or not (np.diff(labels) > 0).all():
        return False
    # An atlas's labels may start anywhere. They stand out if no scan is in whole numbers.
    return labels[0] <= 1 or (len(labels) > 2 and not any(map(_whole_numbers, rows[1:])))


def _whole_numbers(row: Row) -> list[float]:
    """The cells after any empty corner, or none unless all are whole numbers."""
    cells = row.cells[1:] if not row.cells[0] else row.cells
    whole = all(re.fullmatch(r"\d+(\.0)?", cell) for cell in cells)
    return [float(cell) for cell in cells] if whole else []


def _counts_rows(column: np.ndarray) -> bool:
    """An index or a time column rises evenly, which BOLD never does."""
    steps = np.diff(column)
    return len(steps) > 2 and steps[0] > 0 and np.allclose(steps, steps[0], rtol=0.02, atol=0)


def _refuse_gaps(path: Path, body: list[Row], column: np.ndarray) -> None:
    """An index that skips scans would pass for a parcel, and put later rows at the wrong times."""
    steps = np.diff(column)
    if len(steps) > _LONGEST_RISE_ROWS and (steps > 0).all():
        raise InputError(
            f"{path}, line {body[steps.argmax() + 1].line}: a leading column counts scans or time, "
            "but skips here. Write n/a in the cells of each scan left out, or delete the column."
        )


def _unclear_scan(path: Path, row: Row, content: str) -> InputError:
    return InputError(
        f"{path}, line {row.line} has only {content}, so it may or may not be a scan. "
        "Delete the line, or write n/a in its cells to mark a missing scan."
    )


def _check_rows(path: Path, body: list[Row]) -> None:
    width = Counter(len(row.cells) for row in body).most_common(1)[0][0]
    for row in body:
        if not any(row.cells):
            raise _unclear_scan(path, row, "empty cells")
        if len(row.cells) != width:
            raise InputError(
                f"{path}, line {row.line} has {len(row.cells)} cells, and other lines have "
                f"{width}. Give every row one value for each parcel."
            )
