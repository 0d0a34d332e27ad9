"""Calling one row of a kernel table by its name, and standing another card in for the one that is here."""

import os

import pytest
import torch

from comfyui_w8a8.kernels.attention.table import ATTENTION, Attention
from comfyui_w8a8.kernels.blockscale.table import BLOCK_GEMM, BLOCK_QUANTIZE, BlockQuantize
from comfyui_w8a8.kernels.gemm.table import GEMM, Gemm
from comfyui_w8a8.kernels.lora.table import LORA_DOWN, LoraDown
from comfyui_w8a8.kernels.qk_rope.table import QK_ROPE, problem_of
from comfyui_w8a8.kernels.quantize.table import QUANTIZE, Quantize
from comfyui_w8a8.kernels.runtime import device as devices
from comfyui_w8a8.kernels.runtime.device import Card
from comfyui_w8a8.kernels.runtime.log import warn_once
from comfyui_w8a8.kernels.sparse.table import EXPAND, SPARSE_GEMM, Expand
from comfyui_w8a8.kernels.weight_only.table import DEQUANTIZE, MATMUL, Dequantize, Matmul
from comfyui_w8a8.ops import search, select

KIB = 1024
CARDS = {
    card.arch: card
    for card in (
        Card("Tesla T4", "sm_75", 40, 64 * KIB),
        Card("A100", "sm_80", 108, 163 * KIB),
        Card("RTX 3060", "sm_86", 28, 99 * KIB),
        Card("RTX 4090", "sm_89", 128, 99 * KIB),
        Card("H100", "sm_90", 132, 227 * KIB),
        Card("RTX 5090", "sm_120", 170, 99 * KIB),
        Card("GB10", "sm_121", 48, 99 * KIB),
        Card("RX 7900 XTX", "gfx1100", 48, 64 * KIB),
        Card("RX 9070 XT", "gfx1201", 32, 64 * KIB),
    )
}
_DISABLED_FOR_THE_RUN = os.environ.get("W8A8_DISABLE")
DEVICE = torch.device("cuda", 0) if torch.cuda.is_available() else torch.device("cpu")


def forget_choices(monkeypatch):
    """Every kernel is chosen and checked anew, for this test only."""
    for module, name in ((select, "_selections"), (select, "_verdicts"), (search, "_orders")):
        monkeypatch.setattr(module, name, {})
    monkeypatch.setattr(select, "failures", [])
    warn_once.cache_clear()


def pretend(monkeypatch, card):
    """Every device passes for `card`. A Radeon on the CPU runs our Triton kernels in the interpreter."""
    monkeypatch.setattr(devices, "_read_card", lambda _: card)
    if os.environ.get("W8A8_DISABLE") == _DISABLED_FOR_THE_RUN:  # which is about the real card
        monkeypatch.delenv("W8A8_DISABLE", raising=False)
    forget_choices(monkeypatch)


def round_fp8_rightly(monkeypatch):
    """Triton's interpreter loses the carry when it rounds to E4M3, so torch does that step."""
    import triton.language as tl
    from triton.runtime import interpreter

    convert = interpreter._convert_float

    def rounded(values, source, target, mode):
        if (source, target) != (tl.float32, tl.float8e4nv):
            return convert(values, source, target, mode)
        return torch.tensor(values).clamp(-448, 448).to(torch.float8_e4m3fn).view(torch.uint8).numpy()

    monkeypatch.setattr(interpreter, "_convert_float", rounded)


def _dtype(tensor):
    return None if tensor is None else tensor.dtype


def _device(operand):
    return (operand[0] if isinstance(operand, tuple) else operand).device


def _quantize(x, prologue, static_scale, **options):
    act, norm, _, scale, shift, _, head = prologue
    steps = act, norm, _dtype(scale), _dtype(shift), 0 if head is None else head.shape[1]
    return Quantize(*x.shape, x.dtype, *steps, static=static_scale is not None, **options)


def _block_quantize(x, prologue, _, **options):
    return BlockQuantize(
        *x.shape, x.dtype, prologue.act, 0 if prologue.head is None else prologue.head.shape[1], **options
    )


def _gemm(a, a_scale, b, b_scale, epilogue, out, meta=None, **options):
    bias, t, _, gate, residual = epilogue
    terms = bias is not None, 0 if t is None else t.shape[1], gate is not None, residual is not None
    return Gemm(*out.shape, a.shape[1], out.dtype, a.dtype, *terms, **options)


def _attention(q, k, v, mask, scale, **options):
    return Attention(*q.shape[:2], k.shape[1], q.shape[2], *k.shape[2:], q.dtype, mask is not None, **options)


# Each operation's problem from its operands, and from what they do not show.
PROBLEMS = {
    QUANTIZE: _quantize,
    BLOCK_QUANTIZE: _block_quantize,
    GEMM: _gemm,
    BLOCK_GEMM: _gemm,
    SPARSE_GEMM: _gemm,
    EXPAND: lambda values, meta: Expand(len(values), 2 * values.shape[1]),
    LORA_DOWN: lambda a, a_scale, down: LoraDown(len(a), *down.shape, down.dtype),
    QK_ROPE: problem_of,
    ATTENTION: _attention,
    MATMUL: lambda x, *rest, layout, **options: Matmul(len(x), layout, x.dtype, rest[-1] is not None, **options),
    DEQUANTIZE: lambda out, *rest, layout: Dequantize(layout, out.dtype),
}
ROWS = {kernel.name: (operation, kernel) for operation in PROBLEMS for kernel in operation.kernels}


class Row:
    """Launches one kernel, whatever the selector would take."""

    def __init__(self, name):
        self.name = name
        self.operation, self.kernel = ROWS[name]
        self.turing = devices.card(DEVICE).sm == 75

    def configs(self, *operands, **options):
        problem = PROBLEMS[self.operation](*operands, **options)
        return self.operation.configs(self.kernel, problem, _device(operands[0]))

    def __call__(self, *operands, config=None, **options):
        problem = PROBLEMS[self.operation](*operands, **options)
        config = config or self.configs(*operands, **options)[0]
        return self.operation.build(self.kernel, config, problem, _device(operands[0]))(*operands)


def row(name, monkeypatch):
    """Skips the test where the kernel cannot run. `name@turing` runs Turing's code on a later card."""
    name, _, turing = name.partition("@")
    if DEVICE.type == "cpu" and name.endswith("_triton"):
        pretend(monkeypatch, CARDS["gfx1201"])
    if reason := ROWS[name][1].obstacle(DEVICE):
        pytest.skip(f"{name}: {reason.text}")
    if turing:
        pretend(monkeypatch, CARDS["sm_75"])
    return Row(name)


def on(*names):
    """Runs a test with each of these as its `kernel` fixture."""
    anywhere = ("_triton", "_torch", "_int_mm")
    cases = [pytest.param(name, marks=() if name.endswith(anywhere) else pytest.mark.gpu) for name in names]
    return pytest.mark.parametrize("kernel", cases, indirect=True)
