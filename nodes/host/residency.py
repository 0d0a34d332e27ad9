"""Getting a quantized layer's weight to the device that it runs on, wherever ComfyUI keeps it.

A layer that `is_resident` uses its own tensors. Any other borrows them, from `acquire` until `release`: out of a copy
that `prefetch` started, out of dynamic VRAM's pages, from a copy made now, or from ComfyUI's general cast.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

import comfy.ops
import torch
from comfy_kitchen.tensor import QuantizedTensor
from torch import Tensor
from torch.compiler import is_compiling

from ...kernels.runtime.memory import unrecorded
from ...ops.weights import QuantWeight
from . import compat
from .layout import unwrap

Layer = Any  # a QLinear, whose module imports this one
Loan = tuple[Any, Tensor | None, Callable[[], None] | None]
"""A weight, a bias, and what gives them back. A plain tuple, since a named one costs a Python call to make."""


class _Copy(NamedTuple):
    """A layer's tensors on their way to the device."""

    weight: QuantWeight
    bias: Tensor | None
    stream: Any  # owns the buffers. None if ComfyUI has no offload streams, and the copy is in order with the kernels.
    done: Any  # the stream's event after the copy
    pin: Tensor | None  # what it was copied from, under dynamic VRAM
    device: torch.device
    revision: int


_AHEAD_BYTES = 1 << 28  # more would push as many weights off the card
_AHEAD_LAYERS = 16

_prefetched: dict[Layer, _Copy] = {}
_kept: dict[Layer, dict[torch.dtype, Loan]] = {}
_streamed_after: dict[Layer | torch.device, Layer] = {}  # the order of the last step; a device has its latest layer


def is_resident(layer: Layer, x: Tensor) -> bool:
    """Note that the layer is called on x, and say whether its own weight and bias can be used as they are."""
    layer.tag.ran = True
    parameters = layer._parameters
    if not is_compiling():
        comfy.ops.run_every_op()
        if parameters["weight"] is not layer.registered:  # written behind `register_parameter`'s back
            layer.register_parameter("weight", parameters["weight"])
    bias = parameters["bias"]
    device = x.device
    return (
        layer.quant.codes.device == device
        and (bias is None or bias.device == device)
        and not (layer.weight_function or layer.bias_function or x.requires_grad)
    )


def acquire(layer: Layer, device: torch.device, dtype: torch.dtype) -> Loan:
    """The layer's `QuantWeight` and bias on `device`, for kernels on the current stream and input of `dtype`."""
    if layer not in _kept:
        return _fetch(layer, device, dtype)
    loans = _kept[layer]
    if dtype not in loans:
        _give_back(loans)
        loans[dtype] = _fetch(layer, device, dtype)
    return *loans[dtype][:2], None


@contextmanager
def keeping(layer: Layer) -> Iterator[None]:
    """The layer's calls share one loan. No other weight may be fetched meanwhile."""
    if layer in _kept:
        yield
        return
    _kept[layer] = {}
    try:
        yield
    finally:
        _give_back(_kept.pop(layer))


def _give_back(loans: dict[torch.dtype, Loan]) -> None:
    while loans:
        release(loans.popitem()[1])


def _fetch(layer: Layer, device: torch.device, dtype: torch.dtype) -> Loan:
    if not layer.bias_function:
        copy = _prefetched.pop(layer, None)
        if copy is not None and _is_current(copy, layer, device):
            compat.note_transfer(device)
            _stream_ahead(layer, device)
            return _lend(copy)
        if held := compat.hold_pages(layer):
            return unwrap(held[0]), held[1], held[2]
        if compat.streams is not None and not compat.is_paged(layer):
            return _lend(_start_copy(layer, device, compat.streams.get_offload_stream(device), None))
    weight, bias, give_back = _cast(layer, device, layer.dtype, dtype)  # in its own dtype it stays quantized
    if compat.is_paged(layer) and compat.evicted_bytes(layer) is not None:
        _stream_ahead(layer, device)
    # Dynamic VRAM decodes a layer that is called on the CPU.
    return unwrap(weight) if isinstance(weight, QuantizedTensor) else layer.quant, bias, give_back


def _stream_ahead(layer: Layer, device: torch.device) -> None:
    """Note that the layer was streamed, and start on those that followed it the last time, in any kind of model."""
    if not compat.is_paged(layer):  # only dynamic VRAM gives way to our buffers
        return
    if (latest := _streamed_after.get(device)) not in (None, layer):
        _streamed_after[latest] = layer
    _streamed_after[device] = layer
    prefetch(_followers(layer), device, _AHEAD_BYTES)


def _followers(layer: Layer) -> Iterator[Layer]:
    follower = layer
    for _ in range(_AHEAD_LAYERS):
        if (follower := _streamed_after.get(follower)) in (None, layer):
            return
        yield follower


def acquire_float(layer: Layer, device: torch.device, dtype: torch.dtype) -> Loan:
    """Like `acquire`, but the weight is a float matrix with the side branch and the weight functions applied."""
    weight, bias, give_back = _cast(layer, device, dtype, dtype)
    return weight.dequantize() if isinstance(weight, QuantizedTensor) else weight, bias, give_back


def release(loan: Loan) -> None:
    """Call it once every kernel that reads the loan has been launched."""
    if loan[2] is not None:
        loan[2]()


def prefetch(layers: Iterable[Layer], device: torch.device, budget: int) -> None:
    """Start copying the offloaded ones of `layers` to `device`, in order, beside the kernels that are running.

    It stops before the copies that no `acquire` has taken yet would exceed `budget` bytes. With offload streams
    switched off it does nothing.
    """
    if compat.streams is None:
        return
    # One stream for them all: the allocator would keep a budget's worth of memory for each.
    stream = next((copy.stream for copy in list(_prefetched.values()) if copy.device == device), None)
    budget -= prefetched_bytes(device)
    for layer in layers:
        if layer in _prefetched or layer.quant.codes.device == device or layer.weight_function or layer.bias_function:
            continue
        pin = None
        if compat.is_paged(layer) and (pin := compat.evicted_bytes(layer)) is None:
            continue
        budget -= _bytes(layer.quant, layer.bias)
        if budget < 0 or (stream := stream or compat.streams.get_offload_stream(device)) is None:
            return
        with unrecorded():  # the copy outlives the block that is running
            _prefetched[layer] = _start_copy(layer, device, stream, pin)


def prefetched_bytes(device: torch.device) -> int:
    return sum(_bytes(copy.weight, copy.bias) for copy in list(_prefetched.values()) if copy.device == device)


def drop_prefetched() -> None:
    """Free the copies that no layer came to use."""
    _prefetched.clear()
    _streamed_after.clear()


def _bytes(weight: QuantWeight, bias: Tensor | None) -> int:
    return weight.nbytes + (0 if bias is None else bias.nbytes)


def _start_copy(layer: Layer, device: torch.device, stream: Any, pin: Tensor | None) -> _Copy:
    non_blocking = compat.streams.device_supports_non_blocking(device)
    upload = partial(compat.streams.cast_to, device=device, non_blocking=non_blocking, stream=stream)
    if pin is None:  # tensor by tensor, since copying the wrapped weight would stall on its scales
        weight, bias = layer.quant.map(upload), None if layer.bias is None else upload(layer.bias)
    else:
        wrapped, bias = compat.read_bytes(layer, upload(pin))
        weight = unwrap(wrapped)
    done = None if stream is None else stream.record_event()
    return _Copy(weight, bias, stream, done, pin, device, layer.revision.count)


def _is_current(copy: _Copy, layer: Layer, device: torch.device) -> bool:
    # Short of RAM, ComfyUI hands one layer's pinned buffer to another.
    same_source = copy.pin is None or copy.pin is compat.evicted_bytes(layer)
    return same_source and copy.device == device and copy.revision == layer.revision.count


def _lend(copy: _Copy) -> Loan:
    if copy.stream is None:
        return copy.weight, copy.bias, None
    current = compat.streams.current_stream(copy.device)
    current.wait_event(copy.done)  # not for the whole stream, which may be copying later layers
    # The stream must not refill its buffers until the kernels are done with them.
    return copy.weight, copy.bias, partial(copy.stream.wait_stream, current)


def _cast(layer: Layer, device: torch.device, weight_dtype: torch.dtype, dtype: torch.dtype) -> Loan:
    weight, bias, ticket = comfy.ops.cast_bias_weight(
        layer, None, weight_dtype, device, dtype, offloadable=True, compute_dtype=dtype, want_requant=True
    )
    return weight, bias, partial(comfy.ops.uncast_bias_weight, layer, weight, bias, ticket)
