"""One Flux.1 step at 1024x1024 with 512 text tokens: the node beside bf16 and ComfyUI's own INT8 and FP8."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import nullcontext
from typing import Any

from step_models import FLUX
from step_timing import Quiet
from step_variants import compare, whole_steps

VARIANTS = (
    *("bf16", "bf16+compile"),
    *("w8a8", "w8a8+lora32", "w8a8+lora128", "w8a8+compile"),
    *("w8a8_unfused", "w8a8_sparse", "w8a8_int4_modulation"),
    *("stock_int8", "stock_int8+compile", "stock_fp8", "stock_fp8+compile"),
)


def run(
    variants: Sequence[str] = VARIANTS,
    profiled: Sequence[str] = ("bf16", "w8a8"),
    steps: int = 7,
    quiet: Quiet = nullcontext,
) -> list[dict[str, Any]]:
    """Needs 40 GB of VRAM."""
    return compare(FLUX, variants, whole_steps(steps), profiled, quiet)
