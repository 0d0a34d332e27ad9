"""How much an error in each layer moves the model's output, from forward passes alone.

Gradients would give every layer in one pass, but inference models update tensors in place, stream their weights, and
do not fit in memory with a backward graph.
"""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from contextlib import ExitStack
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils import _pytree as pytree

from .hooks import input_hook

# Noise relative to each token. In a few layers it has to be loud, to stand clear of bfloat16's own rounding in all
# the others. That ranks the layers but overstates them, so one pass with faint noise in every layer sets the scale.
_LOUD, _FAINT = 0.25, 0.03
_REPEATABLE = 1e-3  # the relative error power that two equal calls may differ by


def probe_groups(names: Iterable[str], probes: int) -> list[list[str]]:
    """At most `probes` groups, each of one kind of layer in neighbouring blocks, but at least one of every kind."""
    kinds = defaultdict(list)
    for name in names:
        kinds[re.sub(r"(?<=\.)\d+(?=\.)|^\d+(?=\.)", "#", name, count=1)].append(name)
    size = 1
    while sum(-(-len(kind) // size) for kind in kinds.values()) > max(probes, len(kinds)):
        size += 1
    return [kind[start : start + size] for kind in kinds.values() for start in range(0, len(kind), size)]


def _add_noise(generator: torch.Generator, strength: float, x: Tensor) -> Tensor:
    # The signs repeat every 509 tokens, a prime, which lines up with no image width.
    signs = torch.randint(0, 2, (509, x.shape[-1]), dtype=torch.int8, device=x.device, generator=generator) * 2 - 1
    rows = x.reshape(-1, x.shape[-1])
    size = torch.linalg.vector_norm(rows, dim=1, keepdim=True, dtype=torch.float32) * (strength / x.shape[-1] ** 0.5)
    noise = signs[torch.arange(len(rows), device=x.device) % len(signs)]
    return torch.addcmul(rows, noise.to(x.dtype), size.to(x.dtype)).view(x.shape)


def measure_sensitivity(
    forward: Callable[..., Any],
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    layers: Mapping[str, nn.Module],
    probes: int,
    progress: Callable[[list[Any]], Iterable[Any]],
) -> dict[str, float]:
    """For each layer, the output's relative error power over the relative power of noise added to the layer's input.

    Layers that this call does not reach are left out, and so are all if it does not repeat (dropout, a step cache).
    """

    def replay(names: Iterable[str], function: Callable[[str, Tensor], Tensor | None]) -> Tensor:
        own_args, own_kwargs = pytree.tree_map_only(Tensor, Tensor.clone, (args, kwargs))
        with ExitStack() as hooks:
            for name in names:
                hooks.enter_context(input_hook(layers[name], partial(function, name)))
            leaves = pytree.tree_leaves(forward(*own_args, **own_kwargs))
        parts = [leaf.float().flatten() for leaf in leaves if isinstance(leaf, Tensor) and leaf.is_floating_point()]
        return torch.cat(parts) if parts else torch.zeros(1, device="cpu")

    reference = replay((), lambda name, x: None)

    def error(output: Tensor) -> float:
        return float((output - reference).norm() / reference.norm()) ** 2

    reached: dict[str, None] = {}
    if not error(replay(layers, lambda name, x: reached.setdefault(name))) <= _REPEATABLE:
        return {}
    generator = cache(lambda device: torch.Generator(device).manual_seed(0))

    def moved(names: Iterable[str], strength: float) -> float:
        power = error(replay(names, lambda name, x: _add_noise(generator(x.device), strength, x)))
        return power if power < 1 else 1.0  # also for noise that overflows the model

    shares = {}
    for group in progress(probe_groups(reached, probes)):
        shares.update(dict.fromkeys(group, moved(group, _LOUD) / len(group)))
    if not any(shares.values()):
        return {}
    scale = moved(reached, _FAINT) / _FAINT**2 / sum(shares.values())
    return {name: share * scale for name, share in shares.items()}
