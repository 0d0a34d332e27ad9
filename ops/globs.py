"""The `exclude` and `overrides` options as people type them, and matching them against layer names."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping
from fnmatch import fnmatchcase

_PREFIX = re.compile(r"^(model\.)?diffusion_model\.")
_INVISIBLE = re.compile("[\ufeff\u200b]")
_QUOTES = "\"'`\u2018\u2019\u201c\u201d"


def _entries(text: str) -> list[str]:
    lines = (line.partition("#")[0] for line in _INVISIBLE.sub("", text).splitlines())
    return [entry.strip() for line in lines for entry in re.split("[,;\uff0c]", line) if entry.strip()]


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


def matches(glob: str, name: str) -> bool:
    """Whether a parsed glob names this layer or a module above it, with or without `diffusion_model.`."""
    glob = _PREFIX.sub("", glob).removesuffix(".weight").removesuffix(".")
    name = name.lower()
    # The dot lets `*.img_in` find a top-level layer, as it would with the prefix in front.
    bare = _PREFIX.sub("", name)
    return any(fnmatchcase(form, pattern) for form in (bare, "." + bare) for pattern in (glob, glob + ".*"))
