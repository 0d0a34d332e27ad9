"""Every private name of ComfyUI that the pack relies on.

Any release may rename them. Each is looked up in such a way that its absence only turns a shortcut off, and the layer
then gets its weight from the public `comfy.ops.cast_bias_weight`.
"""

from __future__ import annotations

import importlib
import re
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ...kernels.runtime.memory import on_unrecorded

RUNTIME_STATE = re.compile(
    r"_v|_v_(signature|weight|bias|block|block_faulted)|_pins|_pin_state|_prefetch|_comfy_graph|seed_key"
    r"|(weight|bias)(_lowvram)?_function|comfy_patched_weights|prev_comfy_cast_weights|_compiled_call_impl"
    r"|model_loaded_weight_memory|model_offload_buffer_memory|model_lowvram|lowvram_patch_counter"
    r"|current_weight_patches_uuid|dynamic_(vbars|pins|patchers)|w8a8_(loans|patches|revision)"
)
"""The attributes that ComfyUI and this pack hang on a module while it is in use. They are no part of the model."""
GROUP_STATE = frozenset({"_v", "_v_weight"})
"""The attributes of a `CombinedLinear` that refer to its joined weight in VRAM. They are None while it has none."""
GROUP_LINK = "_combined_linear"
"""The attribute by which a layer points to its `CombinedLinear`."""
SCRIBBLES = frozenset({"affline_scale_log_info", "affline_emb", "crossattn_emb"})
"""The attributes that Cosmos and Anima set at every call, and that nothing reads."""

_PAGING_MARKS = ("_v", "_v_signature", "_pin_state")
_PAGED_ALIGNMENT = 512
_PIN_POOLS = ("weights", "weights-loaded")


def _module_with(module: str, *names: str) -> Any:
    """The host's module if it has all of these names, else None."""
    try:
        found = importlib.import_module(module)
    except ImportError:
        return None
    return found if all(hasattr(found, name) for name in names) else None


streams = _module_with(
    "comfy.model_management", "get_offload_stream", "current_stream", "cast_to", "device_supports_non_blocking"
)
_pages = _module_with("comfy_aimdo.model_vbar", "vbar_fault", "vbar_signature_compare", "vbar_unpin")
_pins = _module_with("comfy.pinned_memory", "get_pin")
_limits = _module_with("comfy.model_management", "ensure_pin_budget", "ensure_pin_registerable")
_buffers = _module_with("comfy.memory_management", "vram_aligned_size", "interpret_gathered_like")
_recorder = _module_with("comfy.model_prefetch", "pause_malloc_graph")


def asks_for_float_input(layer: Any) -> bool:
    """Whether the layer's file asks for a full-precision matmul."""
    return bool(getattr(layer, "_full_precision_mm_config", False))


# Dynamic VRAM gives each layer a fixed range of addresses, `_v`, whose pages it fills on use and may evict when idle.


def is_paged(layer: torch.nn.Module) -> bool:
    """Whether dynamic VRAM manages the layer's weight."""
    return not layer.__dict__.keys().isdisjoint(_PAGING_MARKS)


def hold_pages(layer: torch.nn.Module) -> tuple[Any, Tensor | None, Callable[[], None] | None] | None:
    """The weight, the bias and what unpins them, if the layer's pages still hold what ComfyUI last put there.

    This is the usual case, and ComfyUI's general path takes several times as long to find that out.
    """
    state = layer.__dict__
    weight, filled, pages = state.get("_v_weight"), state.get("_v_signature"), state.get("_v")
    if weight is None or filled is None or pages is None or _pages is None or "_v_bias" not in state:
        return None
    if "_prefetch" in state:  # ComfyUI has pinned the whole block, and will unpin it
        return (weight, state["_v_bias"], None) if state["_prefetch"].get("resident") else None
    signature = _pages.vbar_fault(pages)
    if _pages.vbar_signature_compare(signature, filled):
        return weight, state["_v_bias"], partial(_pages.vbar_unpin, pages)
    if signature is not None:
        _pages.vbar_unpin(pages)
    return None


def filled_ranges(layers: Iterable[torch.nn.Module]) -> list[Any]:
    """The addresses of the layers that dynamic VRAM has filled and not evicted since, with neighbours joined.

    Asking for a long range that does not fit would make it give up the whole model for the rest of the run.
    """
    states = map(vars, layers)
    filled = [state["_v"] for state in states if "_v" in state and state.get("_v_signature") is not None]
    tests = {owner: _residency_test(owner) for owner in {pages[0] for pages in filled}}
    ranges: list[Any] = []
    for owner, start, size in sorted(filled, key=lambda pages: pages[1]):
        if not tests[owner](start, size):
            continue
        if ranges and ranges[-1][0] is owner and start - ranges[-1][1] - ranges[-1][2] < _PAGED_ALIGNMENT:
            start, size = ranges[-1][1], start + size - ranges.pop()[1]
        ranges.append((owner, start, size))
    return ranges


def _residency_test(owner: Any) -> Callable[[int, int], bool]:
    """Whether all the pages under a start and a size are on the card now."""
    present = [flags & 1 for flags in owner.get_residency()]
    if not any(present):
        return lambda start, size: False
    page, base = owner.loaded_size() // sum(present), getattr(owner, "base_addr", None)
    if base is None:  # a range that is left out would not be held during a replay
        return lambda start, size: True
    return lambda start, size: all(present[(start - base) // page : (start - base + size - 1) // page + 1])


@contextmanager
def holding_ranges(ranges: list[Any]) -> Iterator[list[bytes] | None]:
    """Pins them. Gives what stays equal until one of their pages is evicted, or None if there is no room for them."""
    signatures: list[bytes] = []
    try:
        for pages in ranges:
            if (signature := _pages.vbar_fault(pages)) is None:
                break
            signatures.append(bytes(signature))
        yield signatures if len(signatures) == len(ranges) else None
    finally:
        for pages in ranges[: len(signatures)]:
            _pages.vbar_unpin(pages)


def can_follow_weights(is_dynamic: bool) -> bool:
    """Whether `holding_ranges` and `noting_transfers` work on this host."""
    table = getattr(_pages, "ModelVBAR", None)
    return streams is not None and (
        not is_dynamic or (hasattr(table, "get_residency") and hasattr(table, "loaded_size"))
    )


_notes: list[Callable[[torch.device], object]] = []


def note_transfer(device: torch.device) -> None:
    for note in _notes:
        note(device)


@contextmanager
def noting_transfers(note: Callable[[torch.device], object]) -> Iterator[None]:
    """Calls `note` whenever a weight is about to be copied to a GPU, or a copy that was made ahead is used."""
    original = streams.get_offload_stream

    def noting(device: torch.device) -> Any:
        note(device)
        return original(device)

    streams.get_offload_stream = noting
    _notes.append(note)
    try:
        yield
    finally:
        _notes.remove(note)
        streams.get_offload_stream = original


def is_prefetched(layer: torch.nn.Module) -> bool:
    """Whether ComfyUI has fetched the layer's weight before its block began, perhaps into a buffer that it reuses."""
    return "_prefetch" in layer.__dict__


def end_prefetch(layer: torch.nn.Module) -> None:
    """What ComfyUI would have done after the layer's block."""
    if is_prefetched(layer) and layer.__dict__.pop("_prefetch")["signature"] is not None:
        _pages.vbar_unpin(layer._v)


def has_own_graph(module: torch.nn.Module) -> bool:
    return "_comfy_graph" in module.__dict__


def evicted_bytes(layer: torch.nn.Module) -> Tensor | None:
    """The pinned buffer that ComfyUI streams a paged layer from, if it found no pages for it at its last call."""
    state = layer.__dict__
    if None in (_pins, _buffers) or state.get("_v_signature", True) is not None or "_prefetch" in state:
        return None
    if layer.bias is not None and state.get("bias_lowvram_function", True) is not None:
        return None  # the buffer holds the bias without its patch
    return next((pin for pool in _PIN_POOLS if (pin := _pins.get_pin(layer, pool)) is not None), None)


def read_bytes(layer: Any, buffer: Tensor) -> list[Any]:
    """The weight and the bias, as views of a copy of `evicted_bytes(layer)`."""
    return _buffers.interpret_gathered_like([layer.weight, layer.bias], buffer)  # type: ignore[no-any-return]


def can_lend() -> bool:
    return None not in (_pins, _limits, _buffers)


def gathered_size(layer: Any) -> int:
    """Of the buffer that `read_bytes` takes."""
    return int(_buffers.vram_aligned_size([layer.weight, layer.bias]))


def lend_pin(layer: Any, buffer: Tensor) -> bool:
    """Have a paged layer uploaded from `buffer`. It is in none of ComfyUI's lists, so it is never freed or reused."""
    pins = layer.__dict__.setdefault("_pins", {}) if "_v" in layer.__dict__ else None
    if pins is None or any("pin" in pins.get(pool, ()) for pool in _PIN_POOLS):
        return False
    pins[_PIN_POOLS[0]] = {"pin": buffer, "registered": True}
    return True


def make_room_to_pin(nbytes: int) -> bool:
    """Whether RAM and ComfyUI's cap allow that much more pinned memory, once idle models have given theirs up."""
    return bool(_limits.ensure_pin_budget(nbytes) and _limits.ensure_pin_registerable(nbytes, evict_active=False))


def names_loans(subsets: Iterable[str] = _PIN_POOLS, *_: Any, **__: Any) -> bool:
    """Whether a request to free pinned buffers takes in the lent ones. After each node, one is for LoRAs alone."""
    return _PIN_POOLS[0] in subsets


def take_pin_back(layer: Any) -> None:
    del layer.__dict__["_pins"][_PIN_POOLS[0]]


class OrderingPatcher:
    """A mixin that lays layers out in dynamic VRAM's addresses, of which the last are evicted first."""

    def last_in_pages(self) -> Sequence[torch.nn.Module]:
        """The layers that go behind all the others, in this order."""
        return ()

    def _load_list(self, *args: Any, **kwargs: Any) -> Any:
        entries = super()._load_list(*args, **kwargs)  # type: ignore[misc]
        # ComfyUI sorts these tuples, which begin with a flag and end with the module and its parameters.
        if not kwargs.get("for_dynamic") or not all(type(e) is tuple and type(e[0]) is bool for e in entries):
            return entries
        places = {id(layer): place for place, layer in enumerate(self.last_in_pages(), 2)}
        return [(places.get(id(entry[-2]), entry[0]), *entry[1:]) for entry in entries]


def forget_pages(patcher: Any, layer: Any) -> None:
    """Make dynamic VRAM fill the layer's pages again, after its weight has been replaced."""
    state = layer.__dict__
    if "_v_signature" in state:
        state["_v_signature"] = None
    elif is_paged(layer):
        patcher.partially_unload(patcher.offload_device, 1e32)
    if "_v" in state and (_buffers is None or _buffers.vram_aligned_size([layer.weight, layer.bias]) > state["_v"][2]):
        del state["_v"]  # the weight has grown; the next load reserves a larger range


_thread = threading.local()


@contextmanager
def _pause_recording() -> Iterator[None]:
    """Pause ComfyUI's memory compiler. Its own pause does not nest: the end of an inner one would resume it."""
    if _recorder is None or getattr(_thread, "paused", False):
        yield
        return
    _thread.paused = True
    try:
        with _recorder.pause_malloc_graph():
            yield
    finally:
        _thread.paused = False


on_unrecorded(_pause_recording)
