"""One SDXL step at 1024x1024 with guidance, so a batch of two. Its layers are small and the host is the limit."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import nullcontext
from typing import Any

from step_models import SDXL
from step_timing import Quiet
from step_variants import compare, whole_steps


def run(
    variants: Sequence[str] = ("bf16", "w8a8", "w8a8_unfused", "stock_int8"),
    profiled: Sequence[str] = (),
    steps: int = 15,
    quiet: Quiet = nullcontext,
) -> list[dict[str, Any]]:
    return compare(SDXL, variants, whole_steps(steps), profiled, quiet)
