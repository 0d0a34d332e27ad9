"""Activations as Triton functions, in float32, from core operations that every backend has."""

import triton
import triton.language as tl


@triton.jit
def tanh(x: tl.tensor) -> tl.tensor:
    # The exponential form cancels near zero, where a series takes over; exp(-2|x|) cannot overflow.
    decay = tl.exp(-2.0 * tl.abs(x))
    far = (1.0 - decay) / (1.0 + decay)
    small = tl.abs(x) < 0.25
    near = tl.where(small, x, 0.0)
    square = near * near
    series = near + near * square * (-1.0 / 3 + square * (2.0 / 15 + square * (-17.0 / 315 + square * (62.0 / 2835))))
    return tl.where(small, series, tl.where(x < 0, -far, far))


@triton.jit
def _gelu(x: tl.tensor) -> tl.tensor:
    return 0.5 * x * (1.0 + tl.erf(x * 0.7071067811865476))


@triton.jit
def activate(x: tl.tensor, second: tl.tensor, ACT: tl.constexpr) -> tl.tensor:
    """The activation with this code in `prologue.ACTIVATIONS`. `second` is the second half of a gated input."""
    if ACT == 1:
        x = x * tl.sigmoid(x * (1.5957691216057308 + 0.07135481627260025 * x * x))  # (1 + tanh u) / 2 = sigmoid 2u
    elif ACT == 2:
        x = x * tl.sigmoid(x)
    elif ACT == 3:
        x = _gelu(x)
    elif ACT == 4:
        x = x * tl.sigmoid(x) * second
    elif ACT == 5:
        x = 100.0 * tanh(0.25 * second) * tl.sigmoid(second) * tanh(0.04 * x)
    elif ACT == 6:
        x = x * _gelu(second)
    return x
