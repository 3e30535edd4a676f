"""The pieces from which results are written for people."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from typing import TYPE_CHECKING

from factory.errors import count, listing

if TYPE_CHECKING:
    from factory.pool.status import MemberStatus

SIMULATED = "SIMULATED DATA: these are not measurements of any brain."


def unscored(parcels: int) -> str:
    note = "Left out of scores as constant or missing, summed over subjects"
    return f"{note}: {count(parcels, 'parcel')}." if parcels else ""


def stale(members: int) -> str:
    note = (
        f"Kept but not used: {count(members, 'stale member')}, from data that was prepared earlier."
        " Preparing that data again brings them back, and `prepare --discard-stale` deletes them."
    )
    return note if members else ""


def score(r: float | None) -> str:
    return "" if r is None else f"{r:.4f}"


def plain(text: str) -> str:
    """A name must not be able to steer the terminal."""
    return text if text.isprintable() else repr(text)


def table(rows: Sequence[Sequence[str]]) -> str:
    cells = [[plain(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in cells)


def lines(*parts: str | bool) -> str:
    return "\n".join(line for line in parts if isinstance(line, str) and line)


def failures(members: Sequence[MemberStatus]) -> list[str]:
    by_cause = defaultdict(list)
    for member in members:
        by_cause[member.cause].append(member)
    return [
        f"Failed: {listing((one.name for one in own), most=3)}\n  {cause}\n"
        f"  Log, inside the workspace: {own[0].log}"
        for cause, own in by_cause.items()
    ]
