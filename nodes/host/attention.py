"""ComfyUI's attention override for one MODEL. Importing this module registers an op, so the node does it late."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import comfy.ldm.modules.attention as host
import torch
from comfy.patcher_extension import WrappersMP
from torch import Tensor

from ...kernels.runtime.log import log
from ...ops.attention.call import Operands, Rival
from ...ops.attention.run import NO_CALL, Settings
from ...ops.library.attention import as_promised, promise
from . import after_run
from .attention_state import KEY, SLOT, UNWRITTEN, Tracker, current_pass

_KNOWN = frozenset({"transformer_options", "_inside_attn_wrapper", "preferred_attention"})
_Function = Callable[..., Tensor]


def _exact_function(function: Any) -> _Function:
    """ComfyUI's own choice, unless a command-line flag has made that an 8-bit one."""
    function = function or host.optimized_attention
    name = getattr(function, "__name__", "")
    exact: _Function = host.attention_pytorch if "sage" in name or "int8" in name else function
    return exact


def _title(function: _Function) -> str:
    return f"ComfyUI's {getattr(function, '__name__', 'attention')}"


def _as_rival(function: _Function, upcast: bool) -> Rival:
    def attend(call: Operands) -> Tensor:
        extras: dict[str, Any] = {"skip_reshape": True, "skip_output_reshape": True}
        if call.scale is not None:
            extras["scale"] = call.scale
        if call.grouped:
            extras["enable_gqa"] = True
        if upcast:
            extras["attn_precision"] = torch.float32
        heads = call.q.shape[1]
        out = function(call.q, call.k, call.v, heads, mask=call.mask, **extras)
        # Where it splits a large batch, ComfyUI's function joins the heads whatever it is told.
        return out if out.dim() == 4 else out.unflatten(2, (heads, -1)).transpose(1, 2)

    return Rival(_title(function), attend)


@torch.compiler.disable  # dynamo runs a frame that it has given up on eagerly, and would trace the launches below it
def _route(tracker: Tracker | None, function: Any, call: Operands, low_precision: bool, upcast: bool) -> Tensor:
    now = current_pass(tracker)
    if now is None:  # a model without the node, which has been given this compiled graph
        function = host.optimized_attention if low_precision else _exact_function(None)
        return _as_rival(function, upcast).attend(call.written())
    default, (block, turn) = _as_rival(_exact_function(function), upcast), now.place()
    if upcast:
        now.run.count_exact("the model asks for float32 attention", default.name, block)
        return default.attend(call.written())
    reason = "the model asks for full precision" if not low_precision else now.reason
    return now.run.attend(call, default, block, turn, reason)


# A CUDA graph would repeat the choices of the call that it recorded, and count nothing.
_TAGS = {"tags": (torch.Tag.cudagraph_unsafe,)} if hasattr(torch.Tag, "cudagraph_unsafe") else {}


@torch.library.custom_op("w8a8::model_attention", mutates_args=(), **_TAGS)  # type: ignore[call-overload,untyped-decorator]
def _model_attention(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, scale: float | None, low_precision: bool, upcast: bool
) -> Tensor:
    """It holds no setting, since ComfyUI reuses a compiled graph whatever a model's transformer_options are."""
    return as_promised(_route(None, None, Operands(q, k, v, mask, scale), low_precision, upcast))


@_model_attention.register_fake  # type: ignore[untyped-decorator]
def _(q: Tensor, k: Tensor, v: Tensor, *options: object) -> Tensor:
    return promise(q, v)


def _read(operands: list[Any], heads: int, mask: Any, split: bool, grouped: bool, scale: Any) -> Operands | None:
    """The call as [batch, heads, tokens, head dim], or None if its operands are not the usual ones."""
    q, k, v = operands
    alike = q.dtype == k.dtype == v.dtype and q.device == k.device == v.device and k.shape == v.shape
    if not (alike and q.dim() == k.dim() == (4 if split else 3) and q.numel() and k.numel()):
        return None
    if not split:
        width = q.shape[2] // heads
        if q.shape[2] % heads or k.shape[2] % width:
            return None
        q, k, v = (x.unflatten(2, (-1, width)).transpose(1, 2) for x in (q, k, v))
    fits = q.shape[0] == k.shape[0] and q.shape[1] == heads and q.shape[3] == k.shape[3]
    if not fits or (heads % k.shape[1] if grouped else heads != k.shape[1]) or isinstance(scale, Tensor):
        return None
    if mask is not None:
        if not (isinstance(mask, Tensor) and 1 <= mask.dim() <= 4 and mask.device == q.device):
            return None
        mask = mask[:, None] if mask.dim() == 3 else mask[(None,) * (4 - mask.dim())]
        sizes = zip(mask.shape, (*q.shape[:3], k.shape[2]), strict=True)
        if any(size != 1 and size != full for size, full in sizes):
            return None
        if not (mask.dtype == torch.bool or mask.is_floating_point()):
            return None
    return Operands(q, k, v, mask, None if scale is None else float(scale))


class _Attend:
    """Stands where ComfyUI's attention function would. `function` is that one, or None if the host gave none."""

    def __init__(self, tracker: Tracker, function: Any) -> None:
        self.tracker, self.function = tracker, function

    def __call__(self, q: Tensor, k: Tensor, v: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        return self.consume([q, k, v], *args, **kwargs)

    def consume(
        self,
        operands: list[Tensor],
        heads: int,
        mask: Any = None,
        attn_precision: Any = None,
        skip_reshape: bool = False,
        skip_output_reshape: bool = False,
        **kwargs: Any,
    ) -> Tensor:
        """Empties `operands`, so that q, k and v are freed early if nothing else holds them."""
        unwritten = kwargs.pop(UNWRITTEN, None)
        others = {name: value for name, value in kwargs.items() if name not in _KNOWN}
        scale, grouped = others.pop("scale", None), others.pop("enable_gqa", False)
        low_precision = others.pop("low_precision_attention", True) is not False
        call, reason = None, "the shapes or types are unusual"
        if unknown := [name for name, value in others.items() if value is not None and value is not False]:
            reason = f"the model passes {unknown[0]}"
        elif torch.is_grad_enabled() and any(getattr(x, "requires_grad", False) for x in (*operands, mask)):
            reason = "gradients are needed"
        else:
            call = _read(operands, heads, mask, skip_reshape, grouped, scale)
        if call is None:
            if unwritten is not None:
                unwritten.write()
            function = _exact_function(self.function)
            if not torch.compiler.is_compiling() and (now := current_pass(self.tracker)) is not None:
                now.run.count_exact(reason, _title(function), now.calling_block())
            layout = {"skip_reshape": skip_reshape, "skip_output_reshape": skip_output_reshape}
            return function(*operands, heads, mask=mask, attn_precision=attn_precision, **layout, **kwargs)
        operands.clear()
        upcast = host.get_attn_precision(attn_precision, call.q.dtype) == torch.float32
        out: Tensor
        if torch.compiler.is_compiling():
            out = _model_attention(call.q, call.k, call.v, call.mask, call.scale, low_precision, upcast)
        else:
            call.unwritten = unwritten
            out = _route(self.tracker, self.function, call, low_precision, upcast)
        return out if skip_output_reshape else out.transpose(1, 2).flatten(2)


class Override:
    """An earlier node's override sees each call first, and is given ours in place of ComfyUI's function.

    The other way round, one that edits q, k or v would be left out in silence.
    """

    def __init__(self, tracker: Tracker, earlier: Any) -> None:
        self.tracker, self.earlier = tracker, earlier

    def __call__(self, function: Any, *args: Any, **kwargs: Any) -> Any:
        ours = function if isinstance(function, _Attend) else _Attend(self.tracker, function)  # a later node like this
        return ours(*args, **kwargs) if self.earlier is None else self.earlier(ours, *args, **kwargs)


class _OnlyOverride(Override):
    w8a8_replayable = True  # through a `Rehearsal`
    w8a8_folds = True  # no other pack's code reads q or k before `consume` does

    def container_function(self, q: Any, k: Any, v: Any, *args: Any, **kwargs: Any) -> Tensor:
        """Later hosts hand q, k and v over in containers, and keep no hold on them."""
        return _Attend(self.tracker, None).consume([q.take(), k.take(), v.take()], *args, **kwargs)


def _why_no_call(patcher: Any, override: Override) -> str:
    if patcher.model_options.get("transformer_options", {}).get(SLOT) is not override:
        return "A later node has replaced the model's attention. Remove one of the two."
    if override.earlier is not None:
        return "An earlier node has replaced the model's attention and passes no call on. Remove one of the two."
    return "This model, or a node that patches it, does not use ComfyUI's attention override."


def with_attention(patcher: Any, settings: Settings) -> tuple[Any, Override]:
    """A clone whose attention follows `settings`. They replace those of an earlier node like this one."""
    clone, tracker = patcher.clone(), Tracker(settings)
    options = clone.model_options.setdefault("transformer_options", {})
    earlier = options.get(SLOT)
    if isinstance(earlier, Override):
        earlier = earlier.earlier
    override = options[SLOT] = (_OnlyOverride if earlier is None else Override)(tracker, earlier)

    def watch(sampled: Any) -> Callable[[after_run.SamplerRun], list[str]]:
        tracker.start()

        def finish(_: after_run.SamplerRun) -> list[str]:
            run = tracker.finish()
            if run.calls:
                return run.lines()
            warning = f"{NO_CALL} {_why_no_call(sampled, override)}"
            log.warning("W8A8: %s", warning)
            return [f"Warning: {warning}"]

        return finish

    for kind in (WrappersMP.APPLY_MODEL, WrappersMP.SAMPLER_SAMPLE):
        clone.remove_wrappers_with_key(kind, KEY)
    clone.add_wrapper_with_key(WrappersMP.APPLY_MODEL, KEY, tracker)
    after_run.follow(clone, KEY, watch)
    return clone, override
