"""The `exclude` and `overrides` options as people type them, and matching them against layer names."""

from __future__ import annotations

import re
import unicodedata
from collections.abc import Iterable, Mapping
from fnmatch import translate
from functools import cache

_PREFIX = re.compile(r"^(model\.)?diffusion_model\.")
_DECORATION = re.compile(r"""^-\s+|^\[\s*(?=["'])|(?<=["']),?\s*\]$""")  # a bullet, or a pasted list's brackets
_ENTRY = re.compile(r"(?:[\[{][^\[\]{}]*[\]}]|[^,;\u3001])+")  # commas separate entries, but not inside brackets
_QUOTES = "\"'`\u2018\u2019\u201c\u201d"
_CLASS = r"\[(?:!?\d+|!\d-\d|(?=[^]]*[a-z_])(?![^]]*\d\d)[\w.!-]+)\]"  # of characters, as in `w[13]` or `[0-9a-f]`
_INDEX = r"(?:(?<![^.])|(?<=block))(?:\[[1-9]\d{1,3}\](?=[.*])|\[!(?!0\d)[\d-]+\](?=\.))"  # but not as a whole part
_NUMBERS = re.compile(rf"{_INDEX}|(?!{_CLASS})[\[{{][^\[\]{{}}]*\d[^\[\]{{}}]*[\]}}]")
_RANGE = re.compile(r"(\d{1,4})(?:\s*(?:[-~\u2010-\u2015\u2212\u301c]|\.\.\.?)\s*(\d{1,4}))?(?:[\s,;|\u3001]+|$)")


def _entries(text: str) -> list[str]:
    text = unicodedata.normalize("NFKC", re.sub("[\0\ufeff\u200b]", "", text))  # full-width letters and signs
    lines = (_DECORATION.sub("", line.partition("#")[0].strip()) for line in text.splitlines())
    return [entry.strip() for line in lines for entry in _ENTRY.findall(line) if entry.strip()]


def _word(text: str) -> str:
    return text.strip().strip(_QUOTES).strip().lower()


def parse_exclude(value: str | Iterable[str] | None) -> tuple[str, ...]:
    """Globs separated by commas or line ends, with `#` comments; or a sequence of such strings."""
    parts = [value] if isinstance(value, str) else list(value or ())
    if not all(isinstance(part, str) for part in parts):
        raise ValueError(f"exclude takes layer-name globs as text, not {value!r}.")
    entries = [entry for part in parts for entry in _entries(part)]
    if rule := next((entry for entry in entries if "=" in entry), None):
        raise ValueError(f"exclude takes layer-name globs alone. Put {rule!r} in overrides.")
    return tuple(glob for entry in entries if (glob := _word(entry)) and _pattern(glob))


def parse_overrides(value: str | Mapping[str, str] | Iterable[tuple[str, str]] | None) -> tuple[tuple[str, str], ...]:
    """`glob = scheme` entries, separated as in `parse_exclude`; or a mapping, or pairs."""
    if isinstance(value, str):
        value = _entries(value)  # type: ignore[assignment]
    pairs = []
    for entry in value.items() if isinstance(value, Mapping) else value or ():
        parts = [_word(str(part)) for part in (entry.split("=") if isinstance(entry, str) else entry)]
        if len(parts) != 2 or not all(parts) or not _pattern(parts[0]):
            raise ValueError(f"overrides: cannot read {entry!r}. Write one `glob = scheme` or `glob = float` a line.")
        pairs.append((parts[0], parts[1]))
    return tuple(pairs)


def _choice(text: str) -> str:
    if _RANGE.sub("", numbers := text[1:-1].lstrip("!^ ")):
        raise ValueError(f"Cannot read {text!r} in exclude or overrides. Write block numbers as [3], [0,5] or [10-12].")
    bounds = [sorted((int(first), int(last or first))) for first, last in _RANGE.findall(numbers)]
    choice = "|".join(str(number) for low, high in bounds for number in range(low, high + 1))
    return rf"(?<!\d)(?!(?:{choice})(?!\d))\d+" if text[1] in "!^" else f"(?:{choice})"


@cache
def _pattern(glob: str) -> re.Pattern[str]:
    """Raises ValueError for a set of numbers that it cannot read, so parsing calls it too."""
    text = _PREFIX.sub("", glob).removesuffix(".weight").removesuffix(".") + ".*"
    choices = map(_choice, _NUMBERS.findall(text))
    return re.compile(re.sub("\0", lambda _: next(choices), translate(_NUMBERS.sub("\0", text))))


def matches(glob: str, name: str) -> bool:
    """Whether a parsed glob names this layer or a module above it, with or without `diffusion_model.`."""
    pattern, bare = _pattern(glob), _PREFIX.sub("", name.lower()) + "."
    # The dot lets `*.img_in` find a top-level layer, as it would with the prefix in front.
    return bool(pattern.match(bare) or pattern.match("." + bare))
