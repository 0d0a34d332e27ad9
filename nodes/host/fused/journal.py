"""What each block has done since the sampling run began. Nothing here is part of a model, so copies start afresh."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

from torch import nn


class Outcome(NamedTuple):
    """Of some call."""

    gains: tuple[tuple[str, int], ...] = ()  # how many norms, activations and so on were fused
    visitors: tuple[str, ...] = ()  # the other nodes whose code ran inside the block
    distrusted: tuple[str, ...] = ()  # operations that failed their test
    unfused: str | None = None  # why the block ran its own forward


@dataclass
class BlockHistory:
    outcomes: set[Outcome] = field(default_factory=set)
    recording: Any = None  # the one that served it last
    recordings: int = 0  # that it has made
    gave_up: bool = False  # on recording, because no tape lasted


@dataclass
class _Runs:
    count: int = 0


runs = _Runs()
entries: WeakKeyDictionary[nn.Module, BlockHistory] = WeakKeyDictionary()


def entry(block: nn.Module) -> BlockHistory:
    return entries.get(block) or entries.setdefault(block, BlockHistory())


def start_run(only: nn.Module | None = None) -> None:
    """A text encoder gives itself as `only`: each prompt is a run of its own, and a sampler may be under way."""
    runs.count += 1
    if only is None:
        entries.clear()
    else:
        for module in only.modules():
            entries.pop(module, None)
