"""`factory report`."""

from __future__ import annotations

from argparse import Namespace
from dataclasses import asdict
from typing import TYPE_CHECKING

from factory.cli import text
from factory.cli.analyze import options
from factory.cli.command import Group, Result, add_command, open_workspace
from factory.errors import listing

if TYPE_CHECKING:
    from factory.report.build import Reported


def add_to(group: Group) -> None:
    command = add_command(group, "report", report, "write one page of scores, maps and analyses")
    command.add_argument(
        "--out", type=options.path, metavar="F.html", help="default: report.html in the workspace"
    )


def report(arguments: Namespace) -> Result:
    from factory.report.build import write_report

    result = write_report(open_workspace(arguments), arguments.out)
    return Result(asdict(result), text.lines(result.simulated and text.SIMULATED, describe(result)))


def describe(result: Reported) -> str:
    outdated = listing(map(text.plain, result.outdated), most=3)
    return text.lines(
        bool(outdated) and f"Marked as outdated: {outdated}.",
        f"{text.count(len(result.figures), 'figure')} for a paper: {result.figures_folder}",
        f"Open the report in a browser: {result.out}",
    )
