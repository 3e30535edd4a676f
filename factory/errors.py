"""The error that users are meant to read, and the phrases that messages share."""

import difflib
from collections.abc import Iterable


class InputError(Exception):
    """A mistake that the user can fix. Its message names the file, the cause and the fix."""


def count(number: int, one: str, several: str = "") -> str:
    return f"{number:,} {one if number == 1 else several or one + 's'}"


def listing(names: Iterable[str], most: int = 8) -> str:
    """Join names for a message, cutting a long list short."""
    names = list(names)
    rest = f" and {len(names) - most} more" if len(names) > most else ""
    return ", ".join(names[:most]) + rest


def choices(wrong: str, known: Iterable[str]) -> str:
    """A sentence that points from a wrong name to the right ones."""
    known = list(known)
    close = difflib.get_close_matches(wrong, known, n=1)
    return f"Did you mean {close[0]}?" if close else f"Choose from: {listing(known, most=20)}."
