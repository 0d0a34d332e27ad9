"""The attention of one sampling run: where each call goes, and the account of it."""

from __future__ import annotations

import re
from collections import Counter, defaultdict
from collections.abc import Hashable
from dataclasses import dataclass, replace
from typing import Any

from torch import Tensor

from ..convert.globs import matches, parse_exclude
from ..text import examples, printable
from .call import Operands, Rival
from .exact import exact_attention
from .guard import Level, Site
from .int8 import int8_kernel

PRECISIONS = ("int8", "exact")
NO_CALL = "no attention call reached W8A8 Attention."
_BARE_NUMBERS = re.compile(r"[\[{]?([^a-z_*]*?\d[^a-z_*]*?)[\]}]?")


def check_precision(precision: Any) -> None:
    if precision not in PRECISIONS:
        raise ValueError(f"precision is {precision!r}. It takes one of: {', '.join(PRECISIONS)}.")


def names_block(entry: str, block: str) -> bool:
    """An entry is a pattern as in `exclude`, or bare numbers, which stand for the first number in a block's name."""
    if numbers := _BARE_NUMBERS.fullmatch(entry):
        first = next((part for part in block.split(".") if part.isdigit()), "")
        return matches(f"block.{{{numbers[1]}}}", f"block.{first}")
    return matches(entry, block)


@dataclass(frozen=True)
class Settings:
    precision: str = "int8"
    exact_blocks: tuple[str, ...] = ()
    exact_steps: int = 0
    max_error: float = 3.0  # percent

    @classmethod
    def of(cls, exact_blocks: str = "", **others: Any) -> Settings:
        """From the inputs as people give them."""
        try:
            entries = parse_exclude(exact_blocks)
            for entry in entries:
                names_block(entry, "")
        except ValueError:
            raise ValueError(
                f"exact_blocks: cannot read {exact_blocks!r}. Write block numbers as 0, 1, 38-39, or names as "
                "double_blocks.0, single_blocks.[10-12]."
            ) from None
        settings = cls(exact_blocks=entries, **others)
        check_precision(settings.precision)
        for name in ("exact_steps", "max_error"):
            if not getattr(settings, name) >= 0:
                raise ValueError(f"{name} is {getattr(settings, name)}. It takes 0 or more.")
        return settings


class Router:
    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.sites: dict[tuple[Any, ...], Site] = {}  # a key starts with the block's name
        self._entries: dict[str, list[str]] = {}  # for each block that called, those of `exact_blocks` that name it
        self._rounded: Counter[tuple[Level, str]] = Counter()
        self._exact: Counter[tuple[str, str]] = Counter()  # by reason and kernel

    @property
    def calls(self) -> int:
        return self._rounded.total() + self._exact.total()

    def _is_chosen(self, block: str) -> bool:
        """Whether it is one of `exact_blocks`. Asking also notes that it has called."""
        if block not in self._entries:
            self._entries[block] = [entry for entry in self.settings.exact_blocks if names_block(entry, block)]
        return bool(self._entries[block])

    def count_exact(self, reason: str, kernel: str, block: str | None) -> None:
        if block is not None:
            self._is_chosen(block)
        self._exact[reason if self.settings.precision == "int8" else "", kernel] += 1

    def attend(self, call: Operands, default: Rival, block: str, turn: Hashable, reason: str = "") -> Tensor:
        """`turn` tells a block's calls apart. With a `reason`, the call is exact for that reason."""
        if self._is_chosen(block):
            reason = "the block is in exact_blocks"
        if self.settings.precision == "int8" and not reason:
            kernel = int8_kernel(call, default)
            if isinstance(kernel, str):
                reason = kernel
            else:
                key = block, turn, call.q.shape, call.k.shape, call.q.device
                site = self.sites.get(key) or self.sites.setdefault(key, Site(self.settings.max_error / 100))
                if answer := site.attend(call, kernel, default):
                    self._rounded[site.level, answer[1]] += 1
                    return answer[0]
                reason = "the guard found INT8 too far off"
        out, name = exact_attention(call.written(), default)
        self.count_exact(reason, name, block)
        return out

    def unguarded(self) -> Router:
        """A run with no calls yet, that sends each call where this one would and checks none."""
        run = Router(replace(self.settings, max_error=0))
        run.sites = {key: Site(0, site.level) for key, site in self.sites.items()}
        return run

    def forget_idle_sites(self) -> None:
        self.sites = {key: site for key, site in self.sites.items() if site.calls}

    def add(self, other: Router) -> None:
        self._rounded += other._rounded
        self._exact += other._exact
        for key, site in other.sites.items():
            self.sites[key].calls += site.calls

    def errors(self) -> dict[str, tuple[float, Level]]:
        """The largest error that the guard saw and accepted in each block."""
        found: dict[str, tuple[float, Level]] = {}
        for (block, *_), site in self.sites.items():
            if site.error is not None and site.error >= found.get(block, (0.0,))[0]:
                found[block] = site.error, site.level
        return found

    def lines(self) -> list[str]:
        if not self.calls:
            return [f"Warning: {NO_CALL}"]
        lines = []
        used = {entry for entries in self._entries.values() for entry in entries}
        if idle := [entry for entry in self.settings.exact_blocks if entry not in used]:
            lines.append(f"Warning: no attention call came from these exact_blocks: {examples(idle)}.")
        if self.settings.precision == "int8":
            kernels = ", ".join(dict.fromkeys(kernel for _, kernel in self._rounded))
            half = sum(count for (level, _), count in self._rounded.items() if level is Level.HALF_PV)
            lines.append(
                f"{self._rounded.total()} of {self.calls} attention calls ran in INT8"
                + (f" on {kernels}" if kernels else "")
                + (f", {half} of them with 16-bit P.V." if half else ".")
            )
        for (reason, kernel), count in self._exact.most_common():
            lines.append(
                f"{count} {'' if reason else 'attention calls '}ran exact on {kernel}{reason and ': '}{reason}."
            )
        return [printable(line) for line in lines + self._guard_lines()]

    def _guard_lines(self) -> list[str]:
        moved: dict[Level, dict[str, float]] = defaultdict(dict)
        for (block, *_), site in self.sites.items():
            if site.level is not Level.INT8:
                moved[site.level][block] = max(site.rejected, moved[site.level].get(block, 0))
        lines = [
            f"The guard moved {examples(blocks)} to {level.value}: INT8 was off by up to {max(blocks.values()):.1%}."
            for level, blocks in moved.items()
        ]
        if errors := self.errors():
            block = max(errors, key=lambda block: errors[block][0])
            lines.append(f"Largest error left on the sampled rows: {errors[block][0]:.1%}, in {block}.")
        return lines
