"""Having ComfyUI detect and build a model while the weights of its linear layers stay in the file.

ComfyUI gets a placeholder for each such weight, and renames it like any tensor. The layer that it reaches notes
which weight it stands for, and takes no memory.
"""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass, field, replace
from typing import Any

import comfy.model_detection
import comfy.model_management
import comfy.ops
import comfy.sd
import comfy.utils
import torch
from torch import Tensor

from ....ops.checkpoint.container import CheckpointError
from ....ops.checkpoint.contents import Checkpoint, StoredLayer, layer_name
from ....ops.checkpoint.leftovers import unused_warnings
from ....ops.checkpoint.sources import FileWeight
from ....ops.text import examples

# What ComfyUI's detection and its models' constructors raise for a tensor that is absent or has an odd shape.
MISFIT_ERRORS = (RuntimeError, LookupError, ValueError, TypeError, ArithmeticError, AssertionError)


@dataclass
class _Loaded:
    """What the layers note while ComfyUI loads them."""

    keys: dict[torch.nn.Module, str] = field(default_factory=dict)
    missing: list[str] = field(default_factory=list)
    unexpected: list[str] = field(default_factory=list)


def placeholder(shape: tuple[int, ...], dtype: torch.dtype = torch.bfloat16) -> Tensor:
    """Zeros of any shape in the memory of one."""
    return torch.zeros((), dtype=dtype).expand(shape)


def shapes_only(checkpoint: Checkpoint) -> dict[str, Tensor]:
    """A state dict that is good enough for ComfyUI to tell the architecture."""
    shapes = {key: placeholder(entry.shape, entry.dtype) for key, entry in checkpoint.tensors.items()}
    return shapes | {key: placeholder(layer.shape, torch.int8) for key, layer in checkpoint.layers.items()}


def detect(state: dict[str, Tensor], metadata: dict[str, str]) -> Any:
    """ComfyUI's config for a state dict with its own names or those of a diffusers UNet, or None."""
    config = comfy.model_detection.model_config_from_unet(state, "", metadata=metadata)
    if config is None and "conv_in.weight" in state:
        config = comfy.model_detection.model_config_from_diffusers_unet(state)
    return config


def build(checkpoint: Checkpoint) -> tuple[Any, dict[torch.nn.Module, str]]:
    """The patcher, and the key of each linear layer's weight, "" if the file has none.

    Tensors that the model lacks, has no place for, or takes decoded go into the checkpoint's warnings and notes.
    """
    sources: dict[str, FileWeight] = {**checkpoint.matrices(), **checkpoint.layers}
    patcher, loaded = _build(checkpoint, sources, ())
    # A mapped float weight is its own placeholder, so whatever took it has the real thing.
    unclaimed = [key for key in sources.keys() - loaded.keys.values() if getattr(sources[key], "at_hand", None) is None]
    if unclaimed:
        del patcher, loaded
        patcher, loaded = _build(checkpoint, sources, unclaimed)
    if loaded.missing:
        lacks = f"{checkpoint.path.name} lacks tensors that the model has: {examples(loaded.missing)}."
        checkpoint.warnings.append(f"{lacks} Results are wrong if it uses them.")
    checkpoint.unused = {*loaded.unexpected}
    checkpoint.warnings += unused_warnings(checkpoint, loaded.unexpected)
    if decoded := sorted(map(layer_name, (checkpoint.layers.keys() & unclaimed) | {*checkpoint.decoded})):
        checkpoint.notes.append(f"Some quantized tensors are no linear layer's, and were decoded: {examples(decoded)}.")
    return patcher, loaded.keys


def fill(layer: Any, weight: Tensor, dynamic: bool) -> None:
    """Give a layer that stays in float its weight, in the way that ComfyUI's loader would have."""
    if not dynamic:  # dynamic VRAM reads it from the file and casts it on the way
        weight = weight.to(layer.weight_comfy_model_dtype, copy=True)
    comfy.utils.set_attr_param(layer, "weight", weight)


def stock_bytes(layer: Any, weight: FileWeight, dynamic: bool) -> int:
    """What ComfyUI's loader would hold of the weight, which is what the patch node counts as its size before."""
    if dynamic or isinstance(weight, StoredLayer) or weight.packing:
        return weight.file_bytes
    return int(weight.numel * layer.weight_comfy_model_dtype.itemsize)


def _build(checkpoint: Checkpoint, sources: dict[str, FileWeight], real: Collection[str]) -> tuple[Any, _Loaded]:
    state = {key: entry.keep() for key, entry in checkpoint.tensors.items() if key not in sources}
    given = {key: _tensor_for(source, key in real) for key, source in sources.items()}
    waiting = {id(tensor): key for key, tensor in given.items() if key not in real}
    state |= given
    loaded = _Loaded()
    dtype, operations = _stock_choices(checkpoint, state)
    options = {"dtype": dtype, "custom_operations": _deferring(operations, waiting, loaded)}
    try:
        patcher = comfy.sd.load_diffusion_model_state_dict(state, model_options=options, metadata=checkpoint.metadata)
    except MISFIT_ERRORS as error:
        first, *rest = map(str.strip, str(error).split("\n"))
        cause = f"it does not fit the model that ComfyUI detects: {first}"
        raise CheckpointError(checkpoint.path, cause, details=rest) from error
    # ComfyUI takes the tensors that it renames or loads out of `state`.
    result = replace(loaded, keys=dict(loaded.keys), unexpected=[*loaded.unexpected, *state])
    waiting.clear()  # the class outlives this call, and ids are reused
    loaded.keys.clear()
    return patcher, result


def _tensor_for(source: FileWeight, real: bool) -> Tensor:
    if isinstance(source, StoredLayer):
        return source.decoded().read() if real else placeholder(source.shape)
    if real or source.at_hand is not None:
        return source.keep().detach()  # a new object, so that tied weights are told apart
    return placeholder(source.shape, source.dtype)


def _stock_choices(checkpoint: Checkpoint, state: dict[str, Tensor]) -> tuple[torch.dtype, type]:
    """The weight type and the layer classes that ComfyUI's loader would pick for this file."""
    memory = comfy.model_management
    config, device = detect(state, checkpoint.metadata), memory.get_torch_device()
    supported = list(config.supported_inference_dtypes)
    stored = None if checkpoint.quantized else comfy.utils.weight_dtype(state)
    parameters = comfy.utils.calculate_parameters(state)
    dtype = memory.unet_dtype(model_params=parameters, supported_dtypes=supported, weight_dtype=stored)
    cast = memory.unet_manual_cast(None if checkpoint.comfy_layers else dtype, device, supported)
    return dtype, comfy.ops.pick_operations(dtype, cast, model_config=config)


def _deferring(operations: Any, waiting: dict[int, str], loaded: _Loaded) -> type:
    class Linear(operations.Linear):  # type: ignore[misc]
        def __init__(
            self, in_features: int, out_features: int, bias: bool = True, device: Any = None, dtype: Any = None
        ) -> None:
            super().__init__(in_features, out_features, bias, device=device, dtype=dtype)
            self._wants_storage = hasattr(self, "weight")  # ComfyUI's mixed-precision layer makes its own
            self.weight_comfy_model_dtype = getattr(self, "factory_kwargs", {}).get("dtype", dtype) or torch.float32
            self.weight: Any = None  # Windows charges even untouched memory against the page file

        def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *args: Any) -> None:
            loaded.missing, loaded.unexpected = args[2:4]  # torch's lists for the whole model
            shape, weight = (self.out_features, self.in_features), state.get(f"{prefix}weight")
            if self.weight is not None or (weight is not None and id(weight) not in waiting):
                if self.weight is None and self._wants_storage:
                    comfy.utils.set_attr_param(self, "weight", torch.empty(shape, dtype=self.weight_comfy_model_dtype))
                return super()._load_from_state_dict(state, prefix, *args)  # type: ignore[no-any-return]
            if weight is not None and tuple(weight.shape) != shape:
                raise RuntimeError(f"layer {prefix[:-1]} is {list(weight.shape)} and should be {list(shape)}")
            loaded.keys[self] = waiting.get(id(weight), "")
            if self.bias is not None:
                self.bias.detach().zero_()  # in case the file has none
            others = {key: value for key, value in state.items() if key != f"{prefix}weight"}
            torch.nn.Module._load_from_state_dict(self, others, prefix, *args)  # type: ignore[arg-type]
            return comfy.utils.set_attr_param(self, "weight", placeholder(shape))  # type: ignore[no-any-return]

    return type("DeferringOperations", (operations,), {"Linear": Linear})
