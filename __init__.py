"""INT8 linear layers for ComfyUI and for any torch model.

Every name here loads on first use, so that importing the package needs neither ComfyUI, torch nor a GPU.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .ops.calibration import calibrate
    from .ops.checkpoint.calibration import load_calibration, save_calibration
    from .ops.convert.model import quantize_model
    from .ops.linear import QuantLinear

__all__ = ["QuantLinear", "calibrate", "load_calibration", "quantize_model", "save_calibration"]

WEB_DIRECTORY = "web"

_HOMES = {
    "QuantLinear": ".ops.linear",
    "calibrate": ".ops.calibration",
    "comfy_entrypoint": ".nodes",
    "load_calibration": ".ops.checkpoint.calibration",
    "quantize_model": ".ops.convert.model",
    "save_calibration": ".ops.checkpoint.calibration",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(_HOMES[name], __name__), name)
