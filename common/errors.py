"""The error that users see as one message, without a traceback."""

from collections.abc import Iterable
from difflib import get_close_matches


class UserError(Exception):
    """Something that the user can fix. Name the key or file, the cause and the fix."""


def suggest(typed: str, known: Iterable[str]) -> str:
    """A sentence that points from a mistyped name to the right one."""
    names = sorted(known)
    if close := get_close_matches(typed, names, n=1):
        return f"Did you mean {close[0]}?"
    return f"Choose from {', '.join(names)}."
