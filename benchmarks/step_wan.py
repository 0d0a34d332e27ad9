"""Wan 14B's blocks at 480p and 81 frames. Attention takes most of a step, so the time outside it is given too."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from typing import Any

import torch
from step_models import WAN, Architecture
from step_timing import Quiet, Sampled, sample
from step_variants import compare

_STEPS = 2


class _Stopwatch:
    """GPU time of some calls, gaps inside them included."""

    def __init__(self) -> None:
        self.spans: list[tuple[Any, Any]] = []

    def __call__(self, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        start.record()
        result = function(*args, **kwargs)
        end.record()
        self.spans.append((start, end))
        return result

    def total_ms(self) -> float:
        return sum(start.elapsed_time(end) for start, end in self.spans)


def _measure(model: Any, architecture: Architecture) -> tuple[Sampled, dict[str, Any]]:
    blocks, attention, model = _Stopwatch(), _Stopwatch(), model.clone()
    depth = architecture.config["num_layers"]
    model.model_options["transformer_options"]["optimized_attention_override"] = attention
    for index in range(depth):
        model.set_model_patch_replace(
            lambda args, host: blocks(host["original_block"], args), "dit", "double_block", index
        )

    def drop_first(step: int) -> None:
        if step == 0:
            blocks.spans.clear()
            attention.spans.clear()

    sampled = sample(model, architecture, _STEPS, drop_first)
    whole, inside = (watch.total_ms() / (_STEPS * depth) for watch in (blocks, attention))
    return sampled, {"block_ms": round(whole, 2), "outside_attention_ms": round(whole - inside, 2)}


def run(
    variants: Sequence[str] = ("bf16", "w8a8", "stock_int8", "stock_fp8"),
    profiled: Sequence[str] = (),
    quiet: Quiet = nullcontext,
) -> list[dict[str, Any]]:
    rows = compare(WAN, variants, _measure, profiled, quiet)
    baseline = rows[0]["outside_attention_ms"]
    return [row | {"outside_speedup": round(baseline / row["outside_attention_ms"], 3)} for row in rows]
