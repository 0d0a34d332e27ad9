"""Blocks that do what those of MOSS-Image, Qwen-Image 2.1 and Flux 3 do, for hosts that are older than those models.

Each keeps its model's habits: comfy-kitchen's fused norms, writes in place, and its way of modulating ranges of tokens.
A range is `(start, stop, modulation)`, and a modulation is a sequence of [B, 1, width] tensors.
"""

import comfy.ops
import torch
from comfy.ldm.modules import attention
from comfy.quant_ops import ck
from torch import nn

from comfyui_w8a8.kernels.quantize.prologue import situ_ref
from comfyui_w8a8.nodes.host.fused.taping import premises

premises.TRUSTED.append(f"{__name__}.")  # as it would be in comfy.ldm
comfy.ops.INPUT_ACT_EAGER.setdefault("situ", situ_ref)


class _Block(nn.Module):
    def __init__(self, width, heads, linears, operations, **placement):
        super().__init__()
        self.heads = heads
        self.layers = nn.ModuleDict(
            {name: operations.Linear(*shape, bias=False, **placement) for name, shape in linears.items()}
        )
        self.layers.update({name: operations.Linear(width, width, bias=False, **placement) for name in "qkvo"})
        self.q_norm, self.k_norm = (operations.RMSNorm(width // heads, eps=1e-6, **placement) for _ in range(2))

    def attend(self, x, table, rotate, options):
        q, k, v = (self.layers[name](x) for name in "qkv")
        loans = [(norm, comfy.ops.cast_bias_weight(norm, q, offloadable=True)) for norm in (self.q_norm, self.k_norm)]
        by_head = (*x.shape[:2], self.heads, -1)
        q, k = rotate(q.view(by_head), k.view(by_head), table, *(loan[0] for _, loan in loans), 1e-6)
        for norm, loan in loans:
            comfy.ops.uncast_bias_weight(norm, *loan)
        attended = attention.optimized_attention(q.flatten(2), k.flatten(2), v, self.heads, transformer_options=options)
        return self.layers["o"](attended)


def _add_gated(x, branch, ranges, gate):
    for start, stop, modulation in ranges:
        x[:, start:stop].addcmul_(branch[:, start:stop], modulation[gate])


def _overwritten(x, ranges, scale, shift):
    """The first range's modulation goes on every token, and the others' then replace it."""
    result = ck.adaln(x, ranges[0][2][scale], ranges[0][2][shift], 1e-6)
    for start, stop, modulation in ranges[1:]:
        result[:, start:stop] = ck.adaln(x[:, start:stop], modulation[scale], modulation[shift], 1e-6)
    return result


class MossBlock(_Block):
    """RMSNorm with its weight folded into the scale, ranges that are concatenated, and SiTU."""

    def __init__(self, width, heads, hidden, operations, **placement):
        super().__init__(width, heads, {"up": (width, 2 * hidden), "down": (hidden, width)}, operations, **placement)
        self.norms = nn.ModuleList(operations.RMSNorm(width, eps=1e-6, **placement) for _ in range(2))

    def modulated(self, x, half, ranges):
        norm, parts = self.norms[half], []
        loan = comfy.ops.cast_bias_weight(norm, x, offloadable=True)
        for start, stop, modulation in ranges:
            shift, scale = modulation[3 * half : 3 * half + 2]
            parts.append(ck.rms_adaln(x[:, start:stop], loan[0] * (1 + scale) - 1, shift, norm.eps))
        comfy.ops.uncast_bias_weight(norm, *loan)
        return parts[0] if len(parts) == 1 else torch.cat(parts, dim=1)

    def forward(self, x, ranges, table, transformer_options=None):
        y = self.modulated(x, 0, ranges)
        _add_gated(x, self.attend(y, table, ck.rms_rope_split_half, transformer_options), ranges, 2)
        y = self.modulated(x, 1, ranges)
        _add_gated(x, comfy.ops.linear_input_act(self.layers["down"], self.layers["up"](y), "situ"), ranges, 5)
        return x


class QwenImage21Block(_Block):
    """LayerNorm, ranges that are overwritten, and SwiGLU from two layers."""

    def __init__(self, width, heads, hidden, operations, **placement):
        linears = {"opener": (width, hidden), "up": (width, hidden), "down": (hidden, width)}
        super().__init__(width, heads, linears, operations, **placement)

    def mlp(self, x):
        return self.layers["down"](nn.functional.silu(self.layers["opener"](x)) * self.layers["up"](x))

    def forward(self, x, ranges, table, transformer_options=None):
        _add_gated(x, self.attend(_overwritten(x, ranges, 1, 0), table, ck.rms_rope, transformer_options), ranges, 2)
        _add_gated(x, self.mlp(_overwritten(x, ranges, 4, 3)), ranges, 5)
        return x.clamp_(-65504, 65504) if x.dtype == torch.float16 else x


class Flux3Block(_Block):
    """Attention and the MLP side by side, under one norm and one gate."""

    def __init__(self, width, heads, hidden, operations, **placement):
        super().__init__(width, heads, {"up": (width, 2 * hidden), "down": (hidden, width)}, operations, **placement)

    def forward(self, x, ranges, table, transformer_options=None):
        y = _overwritten(x, ranges, 1, 0)
        hidden, attended = self.layers["up"](y), self.attend(y, table, ck.rms_rope, transformer_options)
        del y
        # The pack's `linear_input_act` takes these arguments on any host.
        ones = attended.new_ones(attended.shape[-1])
        both = comfy.ops.linear_input_act(self.layers["down"], hidden, "swiglu", residual=attended, residual_scale=ones)
        _add_gated(x, both, ranges, 2)
        return x
