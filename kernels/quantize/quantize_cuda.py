"""The per-token quantizer for NVIDIA cards: `quantize_cuda.cu`."""

from __future__ import annotations

import torch
from torch import Tensor

from ..runtime import driver, nvrtc
from ..runtime.device import Card
from ..runtime.memory import allocator, realigned
from ..runtime.nvrtc import FLOAT_NAMES
from ..runtime.params import Params
from ..runtime.table import Launch
from .prologue import ACTIVATIONS, NORMS, PLAIN, Prologue, headroom
from .rotation import GROUPS
from .table import Quantize

MAX_FEATURES = 32768  # what one block's registers hold
PARAMS = Params(
    ("const IN::Bits*", "x head"),
    ("const MOD::Bits*", "scale shift"),
    ("const float*", "static_scale"),
    ("u8*", "codes"),
    ("float*", "scales"),
    ("i64", "x_stride head_stride scale_stride shift_stride"),
    ("int", "tokens tokens_per_scale tokens_per_shift"),
    ("float", "eps offset"),
)
_CODES = {torch.int8: 1, torch.float8_e4m3fn: 2}
_ABSENT = (0, 0, 1)
Shape = tuple[int, int, int]


def block_shape(k: int, norm: str | None) -> Shape:
    """Warps for a token, spans of 256 features for a warp, and tokens in a block."""
    spans = -(-k // 256)
    if spans <= 5:  # blocks this small would finish faster than the GPU can start them
        return 1, spans, 4
    # Measured on an H100: three spans a warp stream best, and a norm's extra reductions favour fewer warps.
    warps = min(-(-spans // (5 if norm else 3)), 32)
    return warps, -(-spans // warps), 1


def configs(problem: Quantize, card: Card) -> list[Shape]:
    k, codes = problem.features, problem.codes
    types = {problem.scale, problem.shift} - {None}
    rounds = (
        card.e4m3_units if codes is torch.float8_e4m3fn else codes in (torch.int8, problem.dtype) and not problem.static
    )
    shaped = (
        not (k | problem.head) & 7 and problem.tokens > 0 and 0 < k <= MAX_FEATURES and problem.rotation in (0, *GROUPS)
    )
    typed = len(types) < 2 and {problem.dtype, *types} <= FLOAT_NAMES.keys()
    return [block_shape(k, problem.norm)] if rounds and shaped and typed else []


def source(shape: Shape, problem: Quantize) -> str:
    act = ACTIVATIONS[problem.act] if problem.act else None
    return nvrtc.source(
        PARAMS,
        "quantize/quantize_cuda.cu",
        IN=FLOAT_NAMES[problem.dtype],
        MOD=FLOAT_NAMES[problem.scale or problem.shift or problem.dtype],
        K=problem.features,
        HEAD=problem.head,
        WARPS=shape[0],
        SPANS=shape[1],
        TOKENS=shape[2],
        ACT=act.code if act else 0,
        GATED=bool(act and act.gated),
        NORM=NORMS[problem.norm],
        SCALE=problem.scale is not None,
        SHIFT=problem.shift is not None,
        ROTATION=problem.rotation,
        STATIC_SCALE=problem.static,
        CODES=_CODES.get(problem.codes, 0),
        HEADROOM=headroom(problem.rotation, problem.codes),
        EXACT=problem.exact,
    )


def _rows(values: Tensor | None) -> tuple[int, int, int]:
    """The address, stride and count of the rows of a vector or matrix."""
    if values is None:
        return _ABSENT
    return (values.data_ptr(), 0, 1) if values.dim() == 1 else (values.data_ptr(), values.stride(0), values.size(0))


def build(shape: Shape, problem: Quantize, device: torch.device) -> Launch:
    (warps, _, tokens), m, width = shape, problem.tokens, problem.width
    function = driver.Function(source(shape, problem), "w8a8_quantize", device, 32 * warps * tokens, overlap=True)
    start = function.bind(-(-m // tokens), PARAMS)
    new_codes = allocator((m, problem.features), problem.codes, device)
    new_scales = allocator((m,), torch.float32, device)
    size, modulation_size = problem.dtype.itemsize, (problem.scale or problem.shift or problem.dtype).itemsize

    def launch(x: Tensor, prologue: Prologue, static_scale: Tensor | None) -> tuple[Tensor, Tensor]:
        x_at, x_stride = x.data_ptr(), x.stride(0)
        head_at = head_stride = scale_at = scale_stride = shift_at = shift_stride = 0
        scale_rows = shift_rows = 1
        _, _, eps, scale, shift, offset, head = prologue
        if prologue is not PLAIN:
            head_at, head_stride, _ = _rows(head)
            scale_at, scale_stride, scale_rows = _rows(scale)
            shift_at, shift_stride, shift_rows = _rows(shift)
        pitches = (x_stride | head_stride) * size | (scale_stride | shift_stride) * modulation_size
        if (x_at | head_at | scale_at | shift_at | pitches) & 15:
            copies = prologue._replace(scale=realigned(scale), shift=realigned(shift), head=realigned(head))
            return launch(realigned(x), copies, static_scale)
        codes, scales, static_at = new_codes(), new_scales(), 0 if static_scale is None else static_scale.data_ptr()
        start(
            x_at, head_at, scale_at, shift_at, static_at, codes.data_ptr(), scales.data_ptr(),
            x_stride, head_stride, scale_stride, shift_stride, m, m // scale_rows, m // shift_rows, eps, offset,
        )  # fmt: skip
        return codes, scales

    def by_address(x: int, codes: int, scales: int) -> None:
        start(x, 0, 0, 0, 0, codes, scales, width, 0, 0, 0, m, m, m, 0.0, 0.0)

    vars(launch).update(by_address=by_address)
    return launch
