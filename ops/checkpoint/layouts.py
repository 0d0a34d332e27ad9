"""Recognising one INT8 or FP8 layer, whichever tool wrote it. The codes are never changed."""

from __future__ import annotations

import math
from dataclasses import replace

import torch
from torch import Tensor

from ...kernels.quantize.rotation import hadamard
from ..schemes.fp8 import E5M2, FLOAT_INPUT
from ..weights import WeightFormat
from .config import MAX_ROTATION, LayerConfig
from .container import FNUZ, Entry
from .contents import LayerError, Stock, StoredLayer

NATIVE_INT8 = "int8_tensorwise"
NATIVE_FP8 = {torch.float8_e4m3fn: "float8_e4m3fn", torch.float8_e5m2: "float8_e5m2"}
INT8_FORMATS = (NATIVE_INT8, "int8_blockwise")
FP8_FORMATS = (*NATIVE_FP8.values(), "float8_e4m3fn_rowwise", "float8_e4m3fn_blockwise")

SCALE_KEYS = ("weight_scale", "scale_weight", "weight_scale_inv", "SCB")  # all but the last multiply the codes
# What a layer may have beside its weight and its config.
PART_KEYS = (*SCALE_KEYS, "input_scale", "scale_input", "weight_format", "quarot_hadamard", "hadanorm_sigma")
TURBO_KEYS = ("int8_weight", "scale")

_BLOCKS = (128, 64, 256, 32, 16, 512)  # tried when no config gives the size; no two fit one shape
_TURBO_BLOCK = 128


def recognise(parts: dict[str, Entry], config: LayerConfig | None, legacy_marker: bool) -> StoredLayer:
    """`parts` are the layer's tensors, by the last word of their keys. Reads and checks all but the codes."""
    settings = config or LayerConfig({})
    turbo = "int8_weight" in parts
    codes = _codes(parts["int8_weight" if turbo else "weight"], settings.format)
    n, k = codes.shape
    if "weight_format" in parts and parts["weight_format"].read().any():
        raise LayerError("its codes are in an old GPU tiling of bitsandbytes; save the model again with a current one")
    raw_scale = read_scale(parts)
    scale, block = _shape_scale(raw_scale, n, k, _TURBO_BLOCK if turbo else settings.block)
    if block and codes.dtype == torch.int8 and scale.shape[0] != math.ceil(n / block):
        raise LayerError(f"its scale is {list(scale.shape)}; INT8 is read with a scale per tensor, row or square block")
    rotation, small = _rotation(parts, settings, k, regular=codes.dtype == torch.int8 and not block)

    variant = ""
    if codes.dtype != torch.int8:
        static = next((parts[key] for key in ("input_scale", "scale_input") if key in parts), None)
        # Converters write 1.0 where they measured nothing, and a scale per token beats that.
        if static is not None and not block and (value := _input_scale(static)) != 1:
            small["input_scale"] = Entry.of(value)
        scheme = "fp8_static" if "input_scale" in small else "fp8_dynamic"
        variant = FLOAT_INPUT if settings.float_input else E5M2 if codes.dtype == torch.float8_e5m2 else ""
    elif block:
        scheme = "int8_block128"
    elif settings.float_input or rotation:
        scheme, scale = "int8_weight" if settings.float_input else "int8_convrot", scale.expand(n, 1).contiguous()
    else:
        scheme = "int8_row" if scale.ndim else "int8_tensor"
    fmt = WeightFormat(scheme, n, k, rotation, block, variant=variant)
    fields = {"codes": codes, "scale": Entry.of(scale), **small}
    layout, stock = _origin(parts, config, legacy_marker, codes.dtype, raw_scale, fmt)
    return StoredLayer(layout, fmt, fields, stock)


def read_scale(parts: dict[str, Entry]) -> Tensor:
    """The float32 multiplier of the codes, in the shape that it was stored in."""
    scales = {key: read_multiplier(parts[key], key) for key in (*SCALE_KEYS, "scale") if key in parts}
    if not scales:
        raise LayerError("its weight is quantized but its scale is missing, so it cannot be decoded")
    # bitsandbytes stores the row's largest magnitude.
    first, *others = (scale / 127 if key == "SCB" else scale for key, scale in scales.items())
    if any(other.numel() != first.numel() or not other.flatten().allclose(first.flatten(), atol=0) for other in others):
        raise LayerError(f"it has scales that differ: {' and '.join(scales)}")
    return first


def read_multiplier(entry: Entry, key: str) -> Tensor:
    values = read_finite(entry, key)
    if (values < 0).any():
        raise LayerError(f"its {key} has negative values")
    return values


def read_finite(entry: Entry, key: str) -> Tensor:
    if not entry.dtype.is_floating_point:
        raise LayerError(f"its {key} is {entry.dtype}, not a float type")
    values = entry.read().float()
    if not values.isfinite().all():
        raise LayerError(f"its {key} has NaN or infinite values")
    return values


def _codes(entry: Entry, declared: str) -> Entry:
    if len(entry.shape) != 2 or not entry.numel:
        raise LayerError(f"its quantized weight has the shape {list(entry.shape)}, which is not a matrix")
    if entry.dtype == torch.uint8 and declared in FP8_FORMATS:  # from writers that had no FP8 type
        dtype = torch.float8_e5m2 if declared == "float8_e5m2" else torch.float8_e4m3fn
        return replace(entry, dtype=dtype, read=lambda: entry.read().view(dtype), at_hand=None)
    if entry.dtype in FNUZ:  # exact but for the last bit of codes under a ten-thousandth of the largest
        return _codes(entry.to(FNUZ[entry.dtype]), declared)
    formats = INT8_FORMATS if entry.dtype == torch.int8 else FP8_FORMATS if entry.dtype in NATIVE_FP8 else ()
    if declared and declared not in formats:
        raise LayerError(f"its config says {declared}, but its weight is {entry.dtype}")
    if not formats:
        raise LayerError(f"its weight is {entry.dtype} and no config says how it is packed")
    return entry if entry.at_hand is None or entry.at_hand.is_contiguous() else Entry.of(entry.at_hand.contiguous())


def _shape_scale(scale: Tensor, n: int, k: int, block: int) -> tuple[Tensor, int]:
    """The scale as a scalar, as [N, 1] or as a grid, and the grid's block size. The shape outranks any label."""
    shape = tuple(scale.shape)
    while len(shape) > 2 and shape[-1] == 1:
        shape = shape[:-1]
    if scale.numel() == 1:
        return scale.reshape(()), 0
    if shape in ((n,), (n, 1)):
        return scale.reshape(n, 1).contiguous(), 0
    for size in (block,) if block else _BLOCKS:
        columns = math.ceil(k / size)
        if shape in ((math.ceil(n / size), columns), (n, columns)):
            return scale.reshape(shape).contiguous(), size
    if shape == (1, n) and n != k:  # for a square weight this could as well be a scale per column
        return scale.reshape(n, 1).contiguous(), 0
    blocks = f"blocks of {block}" if block else "blocks"
    raise LayerError(
        f"its scale is {list(scale.shape)}, which does not fit a [{n}, {k}] weight by tensor, rows or {blocks}"
    )


def _input_scale(entry: Entry) -> Tensor:
    scale = read_finite(entry, "input scale")
    if scale.numel() != 1 or scale <= 0:
        raise LayerError("its input scale is not one positive number")
    return scale.reshape(())


def sylvester(size: int) -> Tensor:
    """The orthogonal Sylvester Hadamard matrix, float32; `size` is a power of 2."""
    matrix, seed = torch.ones(1, 1), torch.tensor([[1.0, 1.0], [1.0, -1.0]])
    while len(matrix) < size:
        matrix = torch.kron(seed, matrix)
    return matrix / math.sqrt(size)


def _is_power_of_four(size: int) -> bool:
    return size >= 4 and size == 4 ** (size.bit_length() // 2)


def _rotation(parts: dict[str, Entry], config: LayerConfig, k: int, regular: bool) -> tuple[int, dict[str, Entry]]:
    """The size of the regular Hadamard rotation, if `regular` allows it, or else a `basis`; and any `input_gain`."""
    stored = parts.get("quarot_hadamard")
    if stored is not None and (len(stored.shape) != 2 or stored.shape[0] != stored.shape[1] or not stored.numel):
        raise LayerError(f"its quarot_hadamard is {list(stored.shape)}, which is not a square matrix")
    size = config.rotation if stored is None else stored.shape[0]
    if not size:
        if "hadanorm_sigma" in parts:
            raise LayerError("it has hadanorm_sigma, but the rotation that belongs with it is missing")
        return 0, {}
    if k % size or size & (size - 1) or size > MAX_ROTATION:
        raise LayerError(
            f"its rotation group is {size}; it must be a power of 2, up to {MAX_ROTATION}, that divides {k}"
        )
    fields = {}
    if "hadanorm_sigma" in parts:
        sigma = read_finite(parts["hadanorm_sigma"], "hadanorm_sigma").flatten()
        if len(sigma) != k or not (sigma > 0).all():
            raise LayerError(f"its hadanorm_sigma is not {k} positive numbers")
        fields["input_gain"] = Entry.of(1 / sigma)
    matrix = None if stored is None else read_finite(stored, "quarot_hadamard")
    if regular and _is_power_of_four(size) and (matrix is None or torch.equal(matrix, hadamard(size))):
        return size, fields
    if matrix is None:  # symmetric, and built only when it is needed: it can be far larger than the file
        build = hadamard if _is_power_of_four(size) else sylvester
        return 0, fields | {"basis": Entry(torch.float32, (size, size), lambda: build(size))}
    if not is_orthogonal(matrix):
        raise LayerError("its quarot_hadamard is not an orthogonal matrix")
    return 0, fields | {"basis": Entry.of(matrix.T.contiguous())}


def is_orthogonal(matrix: Tensor) -> bool:
    """Tried on one vector, which is enough to show damage."""
    probe = torch.linspace(1, 2, len(matrix))
    return torch.allclose(probe @ matrix @ matrix.T, probe, atol=0.1)


def _origin(
    parts: dict[str, Entry],
    config: LayerConfig | None,
    marker: bool,
    dtype: torch.dtype,
    scale: Tensor,
    fmt: WeightFormat,
) -> tuple[str, Stock]:
    """The name of the layout, and what stock ComfyUI does with it."""
    declared = config.format if config else ""
    known = declared == NATIVE_INT8 or declared in NATIVE_FP8.values()
    if "int8_weight" in parts:
        return "TurboDiffusion", Stock.MISREADS
    if "quarot_hadamard" in parts:
        name = "Toolkit HadaNorm" if "hadanorm_sigma" in parts else "Toolkit QuaRot"
        return name, Stock.MISREADS if known or config is None else Stock.REFUSES
    if marker and "scale_weight" in parts and dtype != torch.int8:
        return (
            "legacy scaled FP8",
            Stock.OPENS if dtype == torch.float8_e4m3fn and scale.numel() == 1 else Stock.MISREADS,
        )
    if config is None:
        return "bitsandbytes" if "SCB" in parts else f"bare {'INT8' if dtype == torch.int8 else 'FP8'}", Stock.MISREADS
    if config.rotation_key == "quarot":
        return "INT8-Fast", Stock.MISREADS if known else Stock.REFUSES
    if not known:
        return declared or "INT8-Fast", Stock.REFUSES
    if fmt.group:
        return f"{declared} in blocks", Stock.REFUSES
    if dtype != torch.int8:
        plain = scale.numel() == 1 and not config.rotation and parts["weight"].dtype != torch.uint8
        return "ComfyUI FP8", Stock.OPENS if plain and "weight_scale" in parts else Stock.MISREADS
    fits = config.rotation == fmt.rotation and "weight_scale" in parts
    return "ComfyUI INT8", Stock.OPENS if fits else Stock.REFUSES
