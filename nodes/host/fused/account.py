"""Says after a run which blocks were fused, and what stood in the way of the others."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from torch import nn

from . import journal
from .origin import origin
from .stock import is_patched, stock_class

_GAINS = ("norms", "activations", "residuals", "shared inputs", "RoPEs")


class BlockAccount(NamedTuple):
    name: str
    gains: tuple[int, ...] = ()  # as `_GAINS` lists them, at the call that had fewest
    visitors: tuple[str, ...] = ()
    faults: tuple[str, ...] = ()
    unfused: str | None = None

    @property
    def is_fused(self) -> bool:
        return self.unfused is None and any(self.gains)

    @property
    def brief(self) -> str:
        return "in parts" if self.unfused else "/".join(map(str, self.gains))

    def __str__(self) -> str:
        visited = f", with {_listed(self.visitors)} at work inside them" if self.visitors else ""
        if self.unfused is not None:
            return f"fused in parts at most, because {self.unfused}{visited}"
        named = zip(self.gains, _GAINS, strict=True)
        gains = [f"{count} {name if count > 1 else name[:-1]}" for count, name in named if count]
        text = f"fused from their own code ({_listed(gains)} in each)" if gains else "nothing could be fused"
        return "; ".join((text + visited, *self.faults))


def _listed(names: Sequence[str]) -> str:
    return " and ".join(filter(None, (", ".join(names[:-1]), *names[-1:])))


def blocks(module: nn.Module, stacked: bool = False) -> Iterator[BlockAccount]:
    """The outermost blocks that have run. Embedders and heads, which are in no list of modules, do not count."""
    if not stacked:
        for child in module.children():
            yield from blocks(child, isinstance(module, nn.ModuleList))
        return
    name, entry = type(module).__name__, journal.entries.get(module, journal.BlockHistory())
    fused = [outcome for outcome in entry.outcomes if outcome.unfused is None]
    reasons = {outcome.unfused for outcome in entry.outcomes if outcome.unfused is not None}
    if hasattr(type(module), "w8a8_stock") and stock_class(module) is type(module):
        reasons.add(f"their class has been replaced by {name}")
    visitors = sorted({visitor for outcome in entry.outcomes for visitor in outcome.visitors})
    if reasons:
        reason = min(reasons)
        yield BlockAccount(
            name, visitors=tuple(visitor for visitor in visitors if visitor not in reason), unfused=reason
        )
    elif fused:
        gains = min((tuple(dict(outcome.gains).get(gain, 0) for gain in _GAINS) for outcome in fused), key=sum)
        faults = sorted({fault for outcome in fused for fault in outcome.distrusted})
        yield BlockAccount(name, gains, tuple(visitors), tuple(faults))
    elif stock_class(module) is not type(module) and is_patched(module, "forward"):
        yield BlockAccount(name, unfused=f"{origin(module.forward)} has replaced their forward")
    else:
        for child in module.children():
            yield from blocks(child, True)


def lines(model: nn.Module) -> list[str]:
    found = Counter(blocks(model))
    if not found:
        prepared = [module for module in model.modules() if stock_class(module) is not type(module)]
        if not prepared or any(module in journal.entries for module in prepared):
            return []
        return ["No block ran fused: the model is compiled, or a node runs its blocks in a way of its own."]
    fused = sum(count for block, count in found.items() if block.is_fused)
    details = [f"{count} {block.name}: {block}." for block, count in found.items()]
    return [f"{fused} of {found.total()} blocks ran fused.", *details]
