"""Put the page and its figures in place, replacing nothing but what an earlier report wrote."""

import hashlib
import shutil
from contextlib import suppress
from pathlib import Path

from factory.atomic import atomically
from factory.errors import InputError, listing
from factory.outputs import require_ending, require_replaceable, require_writable
from factory.workspace import Workspace

GENERATOR = "factory report"  # in the page's head
_LEDGER = ".written-by-factory"  # A line for each file: its digest and its name.


def figures_folder(out: Path) -> Path:
    return out.with_name(f"{out.stem}-figures")


def require_free(workspace: Workspace, out: Path) -> None:
    require_writable(workspace, out)
    require_replaceable(out, "report", _is_report)
    require_ending(out, ".html", ".htm")
    if (folder := figures_folder(out)).exists() and not folder.is_dir():
        raise InputError(f"{folder} is a file, and the figures go there. Name another --out.")


def save(out: Path, page: str, drawn: Path) -> None:
    """The files in `drawn` go to the figures' folder. A file that was edited is its editor's."""
    folder, ledger = figures_folder(out), figures_folder(out) / _LEDGER
    folder.mkdir(exist_ok=True)
    known: set[str] = set()
    with suppress(FileNotFoundError):
        known = set(ledger.read_text("utf-8", "replace").splitlines())
    new = {path.name: _line(path) for path in drawn.iterdir()}
    names = {line.partition("  ")[2] for line in known}
    there = [path for path in folder.iterdir() if path.name in names or path.name in new]
    own = [path for path in there if path.is_file() and _line(path) in {*known, *new.values()}]
    if taken := sorted(path.name for path in there if path.name in new and path not in own):
        raise InputError(
            f"The report would replace files in {folder} that it did not write, or that were "
            f"edited since: {listing(taken)}. Move them, or name another --out."
        )
    _write(ledger, "\n".join(sorted({*known, *new.values()})))  # A kill now orphans nothing.
    for path in own:
        path.unlink()
    for name in new:
        shutil.move(drawn / name, folder / name)
    _write(ledger, "\n".join(sorted(new.values())))
    _write(out, page)


def _is_report(path: Path) -> bool:
    with path.open("rb") as file:
        return f'<meta name="generator" content="{GENERATOR}">'.encode() in file.read(1000)


def _line(path: Path) -> str:
    return f"{hashlib.sha256(path.read_bytes()).hexdigest()}  {path.name}"


def _write(path: Path, text: str) -> None:
    with atomically(path) as partial:
        partial.write_text(text, "utf-8", "replace")
