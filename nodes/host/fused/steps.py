"""The pieces that fused forwards are written with."""

from __future__ import annotations

from typing import Any

import comfy.ops
import torch
from torch import Tensor

from ....ops.feed import Feed, Sink
from ....ops.qk_rope import qk_rope
from ..layer import QLinear
from .fusion import require

_DEFAULT_RMS_EPS = torch.finfo(torch.float32).eps


def project(layer: Any, feed: Feed, sink: Sink | None = None) -> Tensor:
    """Run a linear layer, quantized or not."""
    if isinstance(layer, QLinear):
        return layer.run(feed, sink)
    y = layer(feed.dense())
    return (y if sink is None else sink.finish(y)).view(*feed.lead, layer.out_features)


def project_all(layer: Any, calls: list[tuple[Feed, Sink]]) -> None:
    """Run a layer on several inputs, each into its sink's `out`. An offloaded quantized weight is fetched once."""
    if isinstance(layer, QLinear):
        layer.run_all(calls)
    else:
        for feed, sink in calls:
            project(layer, feed, sink)


def mlp(up: Any, act: str, down: Any, feed: Feed, sink: Sink | None = None) -> Tensor:
    return project(down, Feed(project(up, feed), act), sink)


def gated_mlp(first: Any, second: Any, act: str, down: Any, feed: Feed, sink: Sink | None = None) -> Tensor:
    """`down(act([first | second]))` for a gated activation. The two layers write the halves of one buffer."""
    width = first.out_features
    halves = feed.x.new_empty((*feed.lead, 2 * width))
    project(first, feed, Sink(out=halves[..., :width]))
    project(second, feed, Sink(out=halves[..., width:]))
    return project(down, Feed(halves, act), sink)


def affine(norm: Any, x: Tensor) -> tuple[Tensor | None, Tensor | None]:
    """A norm's weight and bias, patched and on x's device."""
    state = norm._parameters
    weight, bias = state.get("weight"), state.get("bias")
    if weight is None:
        return None, None
    device = x.device
    resident = weight.device == device and (bias is None or bias.device == device)
    if resident and weight.dtype is x.dtype and not (norm.weight_function or norm.bias_function):
        return weight, bias
    weight, bias, loan = comfy.ops.cast_bias_weight(norm, x, offloadable=True)
    if not resident:  # the next layer that is streamed in reuses the buffer
        kept = weight.clone(), None if bias is None else bias.clone()
    else:
        kept = weight, bias
    comfy.ops.uncast_bias_weight(norm, weight, bias, loan)
    return kept


def epsilon(norm: Any) -> float:
    return _DEFAULT_RMS_EPS if norm.eps is None else norm.eps


def layer_normed(x: Tensor, norm: Any) -> Feed:
    weight, bias = affine(norm, x)
    return Feed(x, None, "layer", norm.eps, weight, bias)


def modulated(x: Tensor, norm: Any, scale: Tensor, shift: Tensor) -> Feed:
    """`norm(x) * (1 + scale) + shift` for a LayerNorm without weights."""
    return Feed(x, None, "layer", norm.eps, scale, shift, offset=1.0)


def norm_and_rotate(q: Tensor, q_norm: Any, k: Tensor, k_norm: Any, rotations: Tensor | None) -> None:
    """RMSNorm and RoPE, in place, on q and k [B, L, heads, D]."""
    qk_rope(q, affine(q_norm, q)[0], epsilon(q_norm), k, affine(k_norm, k)[0], epsilon(k_norm), rotations)


def _is_like(tensor: Any, x: Tensor) -> bool:
    plain = type(tensor) is Tensor and tensor.dim() == 3 and not tensor.requires_grad
    return plain and tensor.dtype == x.dtype and tensor.device == x.device


def require_tokens(x: Tensor, *others: Tensor) -> None:
    """Sequences [B, L, C] that agree in B, dtype and device."""
    for tensor in (x, *others):
        require(_is_like(tensor, x) and tensor.numel() and tensor.shape[0] == x.shape[0], "their inputs are unusual")


def require_per_item(x: Tensor, *vectors: Tensor) -> None:
    """Modulation [B or 1, 1, C] in x's dtype."""
    for vector in vectors:
        fits = _is_like(vector, x) and vector.shape[1] == 1 and vector.shape[0] in (1, x.shape[0])
        require(fits, "their modulation is not one row for each batch item")


def rotation_table(table: Any, x: Tensor, tokens: int, head_dim: int, heads_axis: int = 1) -> Tensor:
    """A RoPE table shared by all heads, as [B or 1, tokens, head_dim / 2, 2, 2]."""
    require(isinstance(table, Tensor) and table.dim() == 6 and table.shape[heads_axis] == 1, "their RoPE is unusual")
    table = table.select(heads_axis, 0)
    fits = table.shape[0] in (1, x.shape[0]) and table.shape[1:] == (tokens, head_dim // 2, 2, 2)
    require(fits and table.device == x.device, "their RoPE is unusual")
    return table


def attention_choice(module: Any) -> dict[str, Any]:
    """The argument by which a checkpoint picks its own attention, on hosts that have one."""
    choice = module._modules.get("comfy_attention")
    return {} if choice is None else {"preferred_attention": choice}


def grouped_attention(attend: Any, module: Any, q: Tensor, k: Tensor, v: Tensor, mask: Any, options: Any) -> Tensor:
    """Call ComfyUI's `attend` on q [B, L, heads, D], each head of k and v serving a run of q's."""
    heads = q.shape[2]
    if k.shape[2] != heads:
        k, v = (x.repeat_interleave(heads // x.shape[2], 2) for x in (k, v))
    q, k, v = (x.transpose(1, 2) for x in (q, k, v))
    return attend(q, k, v, heads, mask, skip_reshape=True, transformer_options=options, **attention_choice(module))


def saturated(x: Tensor) -> Tensor:
    """What ComfyUI does about float16 overflow."""
    return x.nan_to_num() if x.dtype == torch.float16 else x
