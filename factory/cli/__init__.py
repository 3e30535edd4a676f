"""The command line: parse, call one function, print."""

import json
import os
import signal
import sys
from argparse import ArgumentParser
from collections.abc import Sequence
from contextlib import nullcontext, redirect_stdout, suppress
from pathlib import Path

from factory.bars import Bar
from factory.cli import (
    analyze,
    demo,
    ensemble,
    export,
    launch,
    predict,
    prepare,
    report,
    score,
    screen,
    status,
)
from factory.cli.command import add_common_options
from factory.errors import InputError
from factory.signals import handling, interrupt
from factory.threads import limited_spinning


def build_parser() -> ArgumentParser:
    parser = ArgumentParser(
        "factory", description="Predict fMRI with a pool of small adapters on frozen models."
    )
    add_common_options(parser)
    parser.set_defaults(
        workspace=Path(os.environ.get("FACTORY_WORKSPACE") or "workspace"), json=False
    )
    group = parser.add_subparsers(metavar="COMMAND", required=True)
    for module in (
        demo,
        prepare,
        screen,
        launch,
        status,
        ensemble,
        score,
        analyze,
        report,
        predict,
        export,
    ):
        module.add_to(group)
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    arguments = build_parser().parse_args(argv)
    try:
        # Standard output is kept for the result, whatever a library prints.
        with (
            limited_spinning(),
            redirect_stdout(sys.stderr),
            handling(interrupt, signal.SIGTERM),
            nullcontext() if arguments.narrates else Bar("Working"),
        ):
            result = arguments.run(arguments)
    except (InputError, OSError) as error:
        print(f"factory: {error}", file=sys.stderr)
        if arguments.json:
            print(json.dumps({"error": str(error)}))
        return 1
    except KeyboardInterrupt as stop:
        print("factory: stopped. Finished work is kept. Run it again to go on.", file=sys.stderr)
        return 128 + getattr(stop, "number", signal.SIGINT)
    with suppress(BrokenPipeError):  # The reader, such as `head`, has had enough.
        print(result.text, file=sys.stderr if arguments.json else sys.stdout, flush=True)
        if arguments.json:
            print(json.dumps(result.fields, allow_nan=False), flush=True)
    return result.exit_code
