"""`factory analyze attribution`."""

from __future__ import annotations

from argparse import Namespace
from typing import TYPE_CHECKING

from factory.cli import intervals, text
from factory.cli.analyze import options
from factory.cli.analyze.telling import tell
from factory.cli.command import Group, Result, add_command, open_workspace

if TYPE_CHECKING:
    from factory.analysis.attribution import Attributed, Attribution, Region
    from factory.cli.analyze.telling import Passages

_MOST_REGIONS = 20


def add_to(kinds: Group) -> None:
    kind = add_command(kinds, "attribution", attribution, "Shapley values of the streams")
    options.add_member(kind)
    kind.add_argument("--split", default="validation", help="default: %(default)s")
    kind.add_argument(
        "--chunk-s", type=int, nargs="+", metavar="N", help="default: the member's own, and 2"
    )
    kind.add_argument(
        "--regions", type=options.path, metavar="FILE", help="a table with a row for each parcel"
    )


def attribution(arguments: Namespace) -> Result:
    from factory.analysis.attribution import attribution

    workspace = open_workspace(arguments)
    result = attribution(
        workspace, arguments.member, arguments.split, arguments.chunk_s, arguments.regions
    )
    names = [one.name for one in result.members]
    title = f"What each stream supplies to {names[-1]}, on {result.split}"
    return tell(workspace, result, "attribution", title, _describe(result), names)


def _describe(result: Attribution) -> Passages:
    chunks_s = list(dict.fromkeys(one.chunk_s for one in result.members))
    tables: Passages = [
        _overall(
            [one for one in (*result.members, *result.gains) if one.chunk_s == chunk_s], result
        )
        for chunk_s in chunks_s
    ]
    last = [one for one in result.members if one.chunk_s == chunks_s[0]][-1]
    if regions := last.by_region[:_MOST_REGIONS]:
        rows = [(one.name, *_cells(one, "").values()) for one in regions]
        tables.append(f"By region, for {text.plain(last.name)} with {last.chunk_s} s chunks:")
        tables.append([("region", *_cells(regions[0], "")), *rows])
    hidden = len(last.by_region) - len(regions)
    return [
        "Shares of the prediction. With no stream, it has only the tokens' number and times.",
        *tables,
        intervals.note(result.resampled),
        bool(hidden) and f"The table has {text.count(hidden, 'more region')}.",
    ]


def _overall(columns: list[Attributed], result: Attribution) -> list[tuple[str, ...]]:
    cells = [_cells(one.overall, "+" * (one in result.gains)) for one in columns]
    rows = [(name, *(own.get(name, "") for own in cells)) for name in cells[-1]]
    return [(f"{columns[0].chunk_s} s chunks", *(one.name for one in columns)), *rows]


def _cells(region: Region, sign: str) -> dict[str, str]:
    shares = {part.stream.replace("none", "no stream"): part.share for part in region.parts}
    others = {"cross-stream": region.cross_stream_share, "mixed columns": region.mixed_share}
    cells = {
        name: intervals.show(share, f"{sign}.1%")
        for name, share in (shares | others).items()
        if share
    }
    return {"r": intervals.show(region.r, f"{sign}.3f")} | cells
