"""SDXL's error beside that of ComfyUI's own INT8, over several draws of the weights. One draw can go either way."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import step_timing as timing
import torch
from step_models import SDXL
from step_variants import Contenders


def _row(seed: int) -> dict[str, Any]:
    contenders = Contenders(replace(SDXL, seed=seed), timing.keep_models_on_gpu())
    baseline = timing.sample(contenders.float, SDXL, 1)
    row = {"seed": seed}
    for variant in ("w8a8", "stock_int8"):
        model = contenders.get(variant)
        row[variant] = timing.row(variant, model, timing.sample(model, SDXL, 1), baseline)["error"]
    return row


@torch.inference_mode()
def run() -> list[dict[str, Any]]:
    return [_row(seed) for seed in range(8)]
