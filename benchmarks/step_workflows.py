"""What other nodes and later models add to the step benchmarks' models."""

from __future__ import annotations

from contextlib import AbstractContextManager
from typing import Any
from unittest import mock

import comfy.ldm.flux.model
import torch
from comfy.ldm.modules.attention import optimized_attention
from torch import Tensor

from comfyui_w8a8.nodes.host.fused.taping import premises
from comfyui_w8a8.nodes.host.input_act import route_input_act
from support.later_blocks import MossBlock

_IMAGE_TOKENS = 4


def idle_attention_patch(model: Any) -> Any:
    model = model.clone()
    model.set_model_attn1_patch(lambda *_, **__: {})
    return model


def ip_adapter_patches(model: Any) -> Any:
    """Every cross-attention of a U-Net also attends to a few more tokens, by a patch for each block."""

    def attend(q: Tensor, k: Tensor, v: Tensor, options: dict[str, Any]) -> Tensor:
        image = optimized_attention(q, k[:, :_IMAGE_TOKENS], v[:, :_IMAGE_TOKENS], options["n_heads"])
        return optimized_attention(q, k, v, options["n_heads"]) + 0.5 * image  # type: ignore[no-any-return]

    model = model.clone()
    for name, _ in model.model.diffusion_model.named_modules():
        place, *numbers = name.split(".")
        if numbers[-2:-1] == ["transformer_blocks"]:
            stage = place.partition("_")[0]
            model.set_model_attn2_replace(attend, stage, 0 if stage == "middle" else int(numbers[0]), int(numbers[-1]))
    return model


class _MossInFlux(MossBlock):  # type: ignore[misc]
    """Is built and called as Flux's single block is."""

    def __init__(self, width: int, heads: int, dtype: Any, device: Any, operations: Any, **_: Any) -> None:
        super().__init__(width, heads, width * 8 // 3, operations, dtype=dtype, device=device)

    def forward(self, x: Tensor, vec: Any, pe: Tensor, attn_mask: Any, transformer_options: Any) -> Tensor:
        ranges = [(0, x.shape[1], (vec.shift, vec.scale, vec.gate) * 2)]
        return super().forward(x, ranges, torch.transpose(pe, 1, 2), transformer_options)  # type: ignore[no-any-return]


def moss_blocks() -> AbstractContextManager[Any]:
    route_input_act()
    if f"{__name__}." not in premises.TRUSTED:
        premises.TRUSTED.append(f"{__name__}.")
    return mock.patch.object(comfy.ldm.flux.model, "SingleStreamBlock", _MossInFlux)
