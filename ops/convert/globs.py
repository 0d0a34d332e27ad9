"""The `exclude` and `overrides` options as people type them, and matching them against layer names."""

from __future__ import annotations

import re
import unicodedata
from collections.abc import Iterable, Mapping
from fnmatch import translate
from functools import lru_cache

_PREFIX = re.compile(r"^(model\.)?diffusion_model\.")
_INVISIBLE = re.compile("[\ufeff\u200b]")
_DECORATION = re.compile(r"""^-\s+|^\[\s*(?=["'])|(?<=["']),?\s*\]$""")  # a bullet, or a pasted list's brackets
_SEPARATOR = re.compile(r"[,;\u3001](?![\d\s,.-]*[\]}])")  # but not inside a set of numbers
# `[10-12]`, `[0,5]`, `{0..3,7}`. As a class of characters, `[10-12]` would pick 0, 1 and 2 without a word.
_NUMBERS = re.compile(r"[\[{](\s*\d+(?:\s*(?:,|-|\.\.)\s*\d+)+\s*)[\]}]")
_MOST_PATTERNS = 10_000
_QUOTES = "\"'`\u2018\u2019\u201c\u201d"


def _entries(text: str) -> list[str]:
    text = unicodedata.normalize("NFKC", _INVISIBLE.sub("", text))  # full-width letters and signs
    lines = (_DECORATION.sub("", line.partition("#")[0].strip()) for line in text.splitlines())
    return [entry.strip() for line in lines for entry in _SEPARATOR.split(line) if entry.strip()]


def _word(text: str) -> str:
    return text.strip().strip(_QUOTES).strip().lower()


def parse_exclude(value: str | Iterable[str] | None) -> tuple[str, ...]:
    """Globs separated by commas or line ends, with `#` comments; or a sequence of such strings."""
    parts = [value] if isinstance(value, str) else list(value or ())
    if not all(isinstance(part, str) for part in parts):
        raise ValueError(f"exclude takes layer-name globs as text, not {value!r}.")
    entries = [entry for part in parts for entry in _entries(part)]
    for entry in entries:
        if "=" in entry:
            raise ValueError(f"exclude takes layer-name globs alone. Put {entry!r} in overrides.")
    return tuple(glob for entry in entries if (glob := _word(entry)))


def parse_overrides(value: str | Mapping[str, str] | Iterable[tuple[str, str]] | None) -> tuple[tuple[str, str], ...]:
    """`glob = scheme` entries, separated as in `parse_exclude`; or a mapping, or pairs."""
    if isinstance(value, str):
        value = _entries(value)  # type: ignore[assignment]
    pairs = []
    for entry in value.items() if isinstance(value, Mapping) else value or ():
        parts = [_word(str(part)) for part in (entry.split("=") if isinstance(entry, str) else entry)]
        if len(parts) != 2 or not all(parts):
            raise ValueError(f"overrides: cannot read {entry!r}. Write one `glob = scheme` or `glob = float` a line.")
        pairs.append((parts[0], parts[1]))
    return tuple(pairs)


def _spelled_out(glob: str) -> list[str]:
    """One glob for each choice from its sets of numbers."""
    found = _NUMBERS.search(glob)
    if found is None:
        return [glob]
    bounds = [[int(number) for number in re.findall(r"\d+", part)] for part in found[1].split(",")]
    tails = _spelled_out(glob[found.end() :])
    if sum(max(pair) - min(pair) + 1 for pair in bounds) * len(tails) > _MOST_PATTERNS:
        raise ValueError(f"The glob {glob!r} lists over {_MOST_PATTERNS} numbers. Use * in their place.")
    numbers = [number for pair in bounds for number in range(min(pair), max(pair) + 1)]
    return [f"{glob[: found.start()]}{number}{tail}" for number in numbers for tail in tails]


@lru_cache(maxsize=1024)
def _pattern(glob: str) -> re.Pattern[str]:
    globs = _spelled_out(_PREFIX.sub("", glob).removesuffix(".weight").removesuffix("."))
    return re.compile("|".join(translate(one + below) for one in globs for below in ("", ".*")))


def matches(glob: str, name: str) -> bool:
    """Whether a parsed glob names this layer or a module above it, with or without `diffusion_model.`."""
    pattern, bare = _pattern(glob), _PREFIX.sub("", name.lower())
    # The dot lets `*.img_in` find a top-level layer, as it would with the prefix in front.
    return bool(pattern.match(bare) or pattern.match("." + bare))
