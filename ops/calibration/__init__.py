"""Measuring a float model's activations, and the conversions that use them."""

from .collect import calibrate
from .statistics import Calibration

__all__ = ["Calibration", "calibrate"]
