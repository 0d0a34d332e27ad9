"""Quantizers with key names of their own: those whose plain INT8 and FP8 are read, and those refused by name."""

from __future__ import annotations

import re
from collections.abc import Mapping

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


def translate_keys(checkpoint: Checkpoint) -> dict[str, str]:
    """Rename codes and scales to `weight` and `weight_scale`, in place. Gives the tool of each such layer."""
    tensors, tools = checkpoint.tensors, {}
    for key in tensors:
        if refusal := _refusal(key, tensors):
            raise CheckpointError(checkpoint.path, f"it is in {refusal[1]}; {REMEDY}", refusal[0])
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


def _refusal(key: str, tensors: Mapping[str, Entry]) -> tuple[str, str] | None:
    """The layer and the format, if `key` shows one that cannot be read."""
    if found := _ANY_REFUSED.fullmatch(key):
        form = next(form for at, form in enumerate(_REFUSED) if found[f"t{at}"])
        return found[1], f"{form}, which this pack cannot decode"
    name, _, word = key.rpartition(".")
    weight = tensors.get(f"{name}.weight")
    if word != "scale" or weight is None or weight.dtype.itemsize > 1 or tensors[key].dtype.itemsize == 1:
        return None
    if (len(weight.shape) < 2 and weight.dtype != torch.uint8) or f"{name}.weight_scale" in tensors:
        return None
    # Its rotated INT8 has the very keys, types and shapes of its plain INT8.
    return name, "SDNQ's layout (a weight beside a scale), which does not record whether the codes are rotated"


def _torchao_type(description: str) -> object:
    try:
        return parse_json_object(description).get("_type")
    except ValueError:
        return None
