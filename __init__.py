"""INT8 linear layers and attention for ComfyUI and for any torch model.

Every name here loads on first use, so that importing the package needs neither ComfyUI, torch nor a GPU.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .ops.attention.function import attention
    from .ops.calibration import calibrate
    from .ops.checkpoint.calibration import load_calibration, save_calibration
    from .ops.checkpoint.modules import load_quantized, save_quantized
    from .ops.convert.model import quantize_model
    from .ops.linear import QuantLinear

__all__ = [
    "QuantLinear",
    "attention",
    "calibrate",
    "load_calibration",
    "load_quantized",
    "quantize_model",
    "save_calibration",
    "save_quantized",
]

WEB_DIRECTORY = "web"

_HOMES = {
    "QuantLinear": ".ops.linear",
    "attention": ".ops.attention.function",
    "calibrate": ".ops.calibration",
    "comfy_entrypoint": ".nodes",
    "load_calibration": ".ops.checkpoint.calibration",
    "load_quantized": ".ops.checkpoint.modules",
    "quantize_model": ".ops.convert.model",
    "save_calibration": ".ops.checkpoint.calibration",
    "save_quantized": ".ops.checkpoint.modules",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(_HOMES[name], __name__), name)
