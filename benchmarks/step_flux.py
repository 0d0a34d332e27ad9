"""One Flux.1 step at 1024x1024 with 512 text tokens: the node beside bf16 and ComfyUI's own INT8 and FP8."""

from __future__ import annotations

from typing import Any

from step_models import FLUX
from step_variants import compare

VARIANTS = (
    *("bf16", "bf16+compile"),
    *("w8a8", "w8a8+lora32", "w8a8+lora128", "w8a8+compile"),
    *("w8a8_unfused", "w8a8_sparse", "w8a8_int4_modulation"),
    *("stock_int8", "stock_int8+compile", "stock_fp8", "stock_fp8+compile"),
)


def run() -> list[dict[str, Any]]:
    """Needs 40 GB of VRAM."""
    return compare(FLUX, VARIANTS, steps=7, profiled=("bf16", "w8a8"))
