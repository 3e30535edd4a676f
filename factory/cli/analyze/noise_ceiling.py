"""`factory analyze noise-ceiling`."""

from __future__ import annotations

from argparse import Namespace
from typing import TYPE_CHECKING

from factory.cli import intervals, text
from factory.cli.analyze.telling import tell
from factory.cli.command import Group, Result, add_command, open_workspace

if TYPE_CHECKING:
    from factory.analysis.ceiling import CeilingSummary
    from factory.cli.analyze.telling import Passages


def add_to(kinds: Group) -> None:
    kind = add_command(kinds, "noise-ceiling", noise_ceiling, "the r of a perfect model")
    kind.add_argument("--split", default="validation", help="default: %(default)s")
    kind.add_argument("--between-subjects", action="store_true", help="even if there are repeats")


def noise_ceiling(arguments: Namespace) -> Result:
    from factory.analysis.ceiling import summarize_ceiling

    workspace = open_workspace(arguments)
    result = summarize_ceiling(workspace, arguments.split, arguments.between_subjects)
    title = f"The noise ceiling of {result.split}"
    return tell(workspace, result, "noise-ceiling", title, _describe(result))


def _describe(result: CeilingSummary) -> Passages:
    estimates = {
        "for one recording, as scores are": result.ceiling,
        "for the mean of the repeats": result.averaged,
        "lower bound, from the other subjects": result.lower,
        "upper bound, from all subjects": result.upper,
    }
    rows = [(name, intervals.show(one)) for name, one in estimates.items() if one]
    source = "from the repeats of" if result.from_repeats else "between"
    return [
        f"Noise ceiling of the split {text.plain(result.split)}, {source} "
        f"{text.count(result.subjects, 'subject')}:",
        bool(rows) and [("", "r"), *rows],
        bool(rows) and intervals.note(result.resampled),
        f"It is reliably above zero in {result.reliable_parcels:,} of "
        f"{text.count(result.parcels, 'parcel')}, and only those count.",
    ]
