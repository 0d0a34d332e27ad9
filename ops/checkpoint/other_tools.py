"""Quantizers with key names of their own: those whose plain INT8 and FP8 are read, and those refused by name."""

from __future__ import annotations

import re
from collections.abc import Mapping
from pathlib import Path

import torch

from .container import CheckpointError, Entry, parse_json_object
from .contents import Checkpoint

# Each tool's words for the codes and for the scale that multiplies them.
_READ = {"optimum-quanto": ("weight._data", "weight._scale"), "torchao": ("_weight_qdata", "_weight_scale")}
_TORCHAO_PLAIN = ("Int8Tensor", "Float8Tensor", "IntxUnpackedToInt8Tensor")
_TORCHAO_LIST = "tensor_names"
_REFUSED = {
    "bitsandbytes' 4-bit format (NF4 or FP4)": r"weight\.(absmax|quant_map|quant_state\..*)",
    "optimum-quanto's packed 2-bit or 4-bit format": r"weight\.(_data\._data|_shift)",
    "a packed format of GPTQ, AWQ or Nunchaku": r"qweight",
    "a packed format of compressed-tensors": r"weight_packed",
    "HQQ's format": r"W_q",
}
_ANY_REFUSED = re.compile(r"(.*?)\.(?:" + "|".join(f"(?P<t{at}>{p})" for at, p in enumerate(_REFUSED.values())) + ")")
REMEDY = "use the model's float, FP8 or INT8 release"


def translate_keys(checkpoint: Checkpoint, folder: Path) -> dict[str, str]:
    """Rename codes and scales to `weight` and `weight_scale`, in place. Gives the tool of each such layer."""
    tensors, tools = checkpoint.tensors, {}
    for found in filter(None, map(_ANY_REFUSED.fullmatch, tensors)):
        if (
            found[0].endswith(".W_q")
            and f"{found[1]}.nbits" not in tensors
            and tensors[found[0]].dtype.is_floating_point
        ):
            continue  # a model's own query projection
        form = next(form for at, form in enumerate(_REFUSED) if found[f"t{at}"])
        raise CheckpointError(checkpoint.path, f"it is in {form}, which this pack cannot decode; {REMEDY}", found[1])
    sdnq = [key.removesuffix(".scale") for key in tensors if _is_sdnq_scale(key, tensors)]
    obstacle = _sdnq_obstacle(folder) if sdnq else ""
    for name in sdnq:
        weight, row_scale = tensors[f"{name}.weight"], tensors.pop(f"{name}.scale")
        plain = weight.dtype != torch.uint8 and row_scale.shape[:1] == weight.shape[:1] == (row_scale.numel,)
        if cause := obstacle or ("" if plain else "packed, grouped or transposed, which this pack cannot decode"):
            raise CheckpointError(checkpoint.path, f"it is in SDNQ's layout, {cause}; {REMEDY}", name)
        tensors[f"{name}.weight_scale"], tools[name] = row_scale, "SDNQ"
    for tool, (codes, scale) in _READ.items():
        for name in [key.removesuffix(f".{codes}") for key in tensors if key.endswith(f".{codes}")]:
            kind = _torchao_type(checkpoint.metadata.get(f"{name}.weight", "{}"))
            if kind not in (None, *_TORCHAO_PLAIN):
                raise CheckpointError(checkpoint.path, f"it is torchao's {kind}, which is not read; {REMEDY}", name)
            for theirs, ours in ((codes, "weight"), (scale, "weight_scale")):
                if f"{name}.{ours}" in tensors:
                    raise CheckpointError(checkpoint.path, f"it has both {tool}'s {codes} and a {ours}", name)
                if f"{name}.{theirs}" in tensors:
                    tensors[f"{name}.{ours}"] = tensors.pop(f"{name}.{theirs}")
            tools[name] = tool
    if "torchao" in tools.values():  # its header describes each tensor under its name, which no longer holds
        stale = {_TORCHAO_LIST, *tensors}
        checkpoint.metadata = {key: value for key, value in checkpoint.metadata.items() if key not in stale}
    return tools


def _is_sdnq_scale(key: str, tensors: Mapping[str, Entry]) -> bool:
    name, _, word = key.rpartition(".")
    weight = tensors.get(f"{name}.weight")
    if word != "scale" or weight is None or weight.dtype.itemsize > 1 or tensors[key].dtype.itemsize == 1:
        return False
    return (len(weight.shape) > 1 or weight.dtype == torch.uint8) and f"{name}.weight_scale" not in tensors


def _sdnq_obstacle(folder: Path) -> str:
    """SDNQ's rotated codes have the very keys, types and shapes of its plain ones. Only its settings can tell."""
    for name in ("quantization_config.json", "config.json"):
        try:
            config = parse_json_object((folder / name).read_bytes())
        except (OSError, ValueError):
            continue
        settings = config.get("quantization_config", config)
        if isinstance(settings, dict) and settings.get("quant_method") == "sdnq":
            used = [key for key in ("use_hadamard", "use_codebook", "modules_quant_config") if settings.get(key)]
            return f"with {used[0]}, which this pack cannot decode" if used else ""
    return "and without its quantization_config.json beside it there is no telling whether it is rotated"


def _torchao_type(description: str) -> object:
    try:
        return parse_json_object(description).get("_type")
    except ValueError:
        return None
