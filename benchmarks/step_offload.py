"""Flux.1 on a card of 12 GB, its weights in RAM, and the time that the node takes to convert it from there."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any
from unittest import mock

import comfy.model_management
import step_timing as timing
import torch
from step_models import FLUX
from step_variants import Contenders

LIMIT = 12 << 30
VARIANTS = ("bf16", "bf16+lora32", "w8a8", "w8a8+lora32", "stock_int8", "stock_int8+lora32")


@contextmanager
def _small_card(device: torch.device) -> Iterator[None]:
    """ComfyUI is told that LIMIT is all there is, and torch's allocator refuses to go past it."""
    real = comfy.model_management.get_free_memory

    def free_memory(dev: torch.device | None = None, torch_free_too: bool = False) -> Any:
        if dev is not None and dev.type != "cuda":
            return real(dev, torch_free_too)
        used = torch.cuda.memory_allocated(device)
        return (LIMIT - used, torch.cuda.memory_reserved(device) - used) if torch_free_too else LIMIT - used

    torch.cuda.set_per_process_memory_fraction(LIMIT / torch.cuda.get_device_properties(device).total_memory, device)
    state = comfy.model_management.VRAMState.NORMAL_VRAM
    try:
        with mock.patch.multiple(comfy.model_management, get_free_memory=free_memory, vram_state=state):
            yield
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0, device)


@torch.inference_mode()
def run(variants: Sequence[str] = VARIANTS, steps: int = 3, quiet: timing.Quiet = nullcontext) -> list[dict[str, Any]]:
    """Needs 64 GB of RAM. A row's speed-up and error are against the first row with the same LoRA, or with none."""
    rows: list[dict[str, Any]] = []
    baselines: dict[str, timing.Sampled] = {}
    with _small_card(comfy.model_management.get_torch_device()):
        contenders = Contenders(FLUX, torch.device("cpu"))
        for variant in variants:
            contenders.base(variant.partition("+")[0])
        with quiet():
            for variant in variants:
                model = contenders.get(variant)
                sampled = timing.sample(model, FLUX, steps)
                row = timing.row(variant, model, sampled, baselines.setdefault(variant.partition("+")[2], sampled))
                row |= {"resident_gb": round(model.loaded_size() / 1e9, 2), "first_step_s": round(sampled.first_s, 1)}
                if variant in contenders.convert_s:
                    row["convert_s"] = round(contenders.convert_s[variant], 1)
                rows.append(row)
                del model
        timing.release()
    return rows
