"""The error that a faulty spec raises, and the hint that goes with a misspelt word."""

from collections.abc import Iterable
from difflib import get_close_matches


class SpecError(ValueError):
    """A spec cannot be read. The message starts with the file and the line."""


def hint(word: str, valid: Iterable[str]) -> str:
    """Return the tail of a message: the valid word nearest to ``word``, or else the valid words."""
    words = list(valid)
    folded = {w.lower(): w for w in words}
    if near := get_close_matches(word.lower(), folded, n=1):
        return f"; did you mean '{folded[near[0]]}'?"
    return f"; expected one of: {', '.join(words)}" if 0 < len(words) <= 20 else ""
