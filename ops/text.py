"""Putting names from files into messages."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterable

# Control codes, line separators, changes of writing direction, and halves of surrogate pairs.
_UNPRINTABLE = re.compile("[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")
_EXAMPLES = 3


def printable(text: str) -> str:
    """One line that a terminal shows and does not obey."""
    return _UNPRINTABLE.sub(lambda found: ascii(found[0])[1:-1], text)


def printable_lines(lines: Iterable[str]) -> str:
    return "\n".join(map(printable, lines))


def examples(names: Collection[str]) -> str:
    """The first few names, and how many more there are."""
    more = len(names) - _EXAMPLES
    return ", ".join(list(names)[:_EXAMPLES]) + (f" and {more} more" if more > 0 else "")
