"""The call that a tape is made from: the block's own forward runs, and its work is fused as it goes."""

from __future__ import annotations

import sys
import weakref
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import suppress
from types import CodeType
from typing import Any

import comfy.ops
import torch
from torch import Tensor, nn
from torch.nn import functional

from .....kernels.quantize.prologue import ACTIVATIONS
from .....ops.feed import as_rows
from ...layer import QLinear
from ...recording import recording
from ..origin import frame_origin, origin, toucher
from .heads import Heads, compute_together
from .pending import FLOATS, PLAIN_TYPES, Cell, Pending, computed, kind_of, tensors_in, terms_of, value_of
from .premises import is_ours, is_stock, is_touched, is_transparent, is_trusted
from .recorder import OwnMode, Recorder, name_of, step, unwatched
from .rules import FOLLOWERS, OPENERS, OPENERS_BY_NAME, Rule, normed
from .signature import WatchedOptions, is_alias
from .tape import Log, Step
from .terms import Input, Product, Unfit
from .verify import verified
from .writes import effect_of, written


class Session(OwnMode):
    """Puts off norms, activations and layers until it is known what takes their results.

    A pending tensor is computed when an operation without a rule reads it, before anything writes to what it is made
    from, before another node's code runs, and when the block returns. What is computed in vain is left off the tape.
    """

    def __init__(
        self,
        recorder: Recorder,
        layers: list[QLinear],
        inputs: list[Tensor],
        distrusted: dict[Any, str],
        verifying: bool,
        answers: Log,
    ) -> None:
        """`answers` are those of the foreign calls that a tape has made already, before it diverged."""
        self.recorder, self.distrusted, self.verifying = recorder, distrusted, verifying
        self.widths = frozenset(layer.in_features for layer in layers)
        # An MLP's share of a layer that also takes attention's result.
        self.hidden_widths = self.widths | {layer.in_features - layer.out_features for layer in layers}
        self.cells: list[weakref.ref[Cell]] = []
        self.options: list[WatchedOptions] = []
        self.gains: Counter[str] = Counter()
        self.visitors: set[str] = set()  # the other nodes whose code runs inside the block
        self.codes: dict[CodeType, dict[str, Any]] = {}  # all that has been recorded, with its globals
        self.written: set[int] = set()  # the inputs that have been changed in place
        self.last_patch: Step | None = None
        self.relies_on_visitors = False  # to answer in one form, which those of the next workflow may not
        self._inputs, self._answers = inputs, answers
        self._reversible = True  # whether the block could still start again
        self._last: tuple[Tensor, Input] | None = None  # the last layer's input, which the next may share
        self._bulky: weakref.ref[Cell] | None = None  # a pending layer whose input is larger than its result

    def run(self, forward: Callable[..., Any], block: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        recording.recorder, recording.session = self.recorder, self
        try:
            with self.recorder:
                with self:
                    result = forward(block, *args, **kwargs)
                self._compute_all()
            return result
        except BaseException:
            recording.recorder = None
            for cell in self._living():  # a cache may have kept one
                with suppress(Exception):
                    self.compute(cell)
                cell.terms = ()
            raise
        finally:
            recording.recorder = recording.session = self._last = None

    def close(self) -> None:
        """Stand-ins and the session refer to each other, and must not keep the block's tensors until a collection."""
        self._inputs, self._answers = [], []
        self.options.clear()
        self.recorder.close()

    # Torch's operations.

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        self._note_callers()
        tensors = list(tensors_in((args, kwargs)))
        rule = OPENERS.get(function) or OPENERS_BY_NAME.get(str(function).removesuffix(".default"))
        if rule is None and any(type(x) is Pending for x in tensors):
            rule = FOLLOWERS.get(function)
        if rule is not None and (result := self._attempt(rule, function, args, kwargs)) is not NotImplemented:
            return result
        for x in tensors:
            computed(x)
        for x in written(effect_of(function), args, kwargs):
            self.before_write(x)
        self.recorder.from_model = True
        try:
            return function(*args, **kwargs)
        finally:
            self.recorder.from_model = False

    def _attempt(self, rule: Rule, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """The rule's result, or NotImplemented."""
        if _is_unusual() or function in self.distrusted:
            return NotImplemented
        try:
            return verified(self, rule, function, args, kwargs) if self.verifying else rule(self, *args, **kwargs)
        except Unfit:
            return NotImplemented
        except TypeError as error:
            if not _lacks_argument(error):
                raise
            return NotImplemented

    def _note_callers(self) -> None:
        """Only code that does nothing but compute can be left out when the tape runs."""
        if _is_unusual():
            self.recorder.spoil("they turn autocast or gradients on")
        frame: Any = sys._getframe(1)
        while frame is not None and frame.f_code is not Session.run.__code__:
            home, code = frame.f_globals.get("__name__", ""), frame.f_code
            if is_ours(home):
                if ".fused." not in home and not home.endswith(".input_act"):
                    self.recorder.spoil("they go around a layer's hooks")
            elif not is_trusted(home):
                self.recorder.spoil(f"{frame_origin(frame)} runs inside them")
            elif home == "comfy.ldm.modules.attention" and code.co_name == "wrapper":
                self.recorder.spoil("they choose their attention themselves")
            elif home.partition(".")[0] not in ("torch", "einops", "comfy_kitchen"):
                self.codes[code] = frame.f_globals
            frame = frame.f_back

    def _own(self, work: Callable[..., Any], *args: Any) -> Any:
        """Do something with the mode off, as it is inside `__torch_function__`."""
        self._note_callers()
        modes = [torch._C._pop_torch_function_stack()]
        while modes[-1] is not self:
            self.recorder.spoil("they set a default device or another mode")
            modes.append(torch._C._pop_torch_function_stack())
        try:
            return work(*args)
        finally:
            for mode in reversed(modes):
                torch._C._push_on_torch_function_stack(mode)

    # Calls that stay calls. `interception` and the stand-ins for patches send them here.

    def call_module(self, call: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        module, given = args[0], args[1:]
        if not self.recorder.holds(module):
            self.recorder.spoil(f"they call a {type(module).__name__} from outside")
            return self._own(self._call_out, module, given, kwargs, True)
        if is_transparent(module):
            return call(*args, **kwargs)
        if is_touched(module) or not (type(module) is QLinear or type(module).forward.__module__ == "comfy.ops"):
            if not is_stock(module):
                self.visitors.add(toucher(module))
            return self._own(self._call_out, module, given, kwargs, True)
        if not kwargs and given and isinstance(given[0], Tensor) and not _is_unusual():
            if type(module) is QLinear:
                return self._own(self._linear, module, *given)
            if _is_norm(module):
                return self._own(self._norm, module, *given)
        return self._own(self._call_out, module, given, kwargs, False)

    def call_host(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return self._own(self._call_out, function, args, kwargs, False)

    def call_patch(self, patch: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if recording.session is not self:  # the stand-in has been kept
            return patch(*args, **kwargs)
        if not is_trusted(getattr(patch, "__globals__", {}).get("__name__", "")):
            self.visitors.add(origin(patch))
        return self._own(self._call_out, patch, args, kwargs, True, True)

    def fetch(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """ComfyUI's loans of weights, which depend on what is in memory at that moment."""

        def fetched() -> Any:
            if self._is_loan_of_norm(function, args, kwargs):
                return *step(_affine, args[0], args[1].dtype, args[1].device), None
            if name_of(function) == "uncast_bias_weight" and len(args) == 4 and args[3] is None:
                return None
            for x in tensors_in((args, kwargs)):
                computed(x)
            result = step(function, *args, writes=True, **kwargs)
            weights, loans = (result[:2], result[2:]) if isinstance(result, tuple) else ([result], ())
            if None in loans or any(x is not None and type(x) not in PLAIN_TYPES for x in weights):
                self.recorder.spoil("they fetch a weight in an unusual form")
            return result

        return self._own(fetched)

    def _is_loan_of_norm(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
        """As models make for comfy-kitchen's kernels. `_affine` is faster, and leaves their input pending."""
        if name_of(function) != "cast_bias_weight" or len(args) != 2 or kwargs != {"offloadable": True}:
            return False
        norm, x = args
        return _is_norm(norm) and self.recorder.holds(norm) and norm.weight is not None and isinstance(x, Tensor)

    def _call_out(self, function: Any, args: Any, kwargs: dict[str, Any], foreign: bool, patch: bool = False) -> Any:
        watcher = self.recorder.watcher
        watcher.write_back()
        args, kwargs = [watcher.real(x) for x in args], {key: watcher.real(x) for key, x in kwargs.items()}
        values = [x for x in (*args, *kwargs.values()) if not isinstance(x, dict)]
        self._compute_heads(values, not foreign and _merges_heads(function, args, kwargs))
        if foreign:
            self._last = None
            self._compute_all()
        else:
            self._hand_over(values, function)
        given = list(self._loose([*args, *kwargs.values()])) if foreign else []
        with unwatched():
            finish = self.recorder.call_out(function, args, kwargs, given)
            watcher.watching = False
            try:
                result = self._answer(given) if foreign and self._answers else function(*args, **kwargs)
            finally:
                watcher.watching = True
            known = any(self.recorder.knows(x) for x in tensors_in((result,)))
            made = finish(result, foreign, self._reversible)
        for options in self.options:
            options.refresh()
        # A patch's answer may take another form at any step. Then the block has to be able to start again.
        if patch and self._reversible:
            self.last_patch = made
            return result
        self.relies_on_visitors |= foreign
        if (foreign and known) or (patch and not isinstance(result, Tensor)):
            self.recorder.spoil(f"the answer of {toucher(function) if not patch else origin(function)} may change")
        return result

    def _loose(self, value: Any) -> Iterator[Tensor]:
        """Its tensors, but for those in containers, which must be free to go, and those that came with the options."""
        if isinstance(value, Tensor):
            if not self.recorder.is_copied_option(value):
                yield value
        elif isinstance(value, tuple | list) or (type(value) is dict and not self.recorder.is_given(value)):
            for item in value.values() if type(value) is dict else value:
                yield from self._loose(item)

    def _compute_heads(self, values: list[Any], for_attention: bool) -> None:
        """Attention takes any strides, and with tokens outermost its result needs no transposing copy."""
        cells = list(dict.fromkeys(x.cell for x in tensors_in(values) if kind_of(x) is Heads))  # type: ignore[attr-defined]
        for cell in cells:
            cell.heads_first &= not for_attention
        for cell, value in zip(cells, compute_together([cell.wanted() for cell in cells]), strict=True):
            cell.settle(value)

    def _hand_over(self, values: list[Any], function: Any) -> None:
        for x in tensors_in(values):
            computed(x)
            if not isinstance(function, nn.Module):  # an attention override may work in place
                self._settle_readers(x)

    def _answer(self, given: list[Tensor]) -> Any:
        """What the call gave the tape. It may have changed its arguments too."""
        earlier, result = self._answers.pop(0)
        for new, old in zip(given, earlier, strict=True):
            if not is_alias(new, old) and 0 not in new.stride():
                new.copy_(old)
        return _with_tensors(result, {id(old): new for new, old in zip(given, earlier, strict=True)})

    def _norm(self, norm: Any, x: Tensor) -> Tensor:
        """ComfyUI's own norms. Their weight is at hand nearly always, and `_affine` finds that out faster."""
        weight, bias = (None, None) if norm.weight is None else step(_affine, norm, x.dtype, x.device)
        layer, shape = isinstance(norm, nn.LayerNorm), norm.normalized_shape

        def rule(session: Any, x: Tensor, *_: Any) -> Tensor:
            return normed(session, x, "layer" if layer else "rms", shape, weight, bias, norm.eps, is_steady=True)

        function: Any = functional.layer_norm if layer else functional.rms_norm
        args = (shape, weight, bias, norm.eps) if layer else (shape, weight, norm.eps)
        result = self._attempt(rule, function, (x, *args), {})
        return step(function, computed(x), *args) if result is NotImplemented else result  # type: ignore[no-any-return]

    def _linear(self, layer: QLinear, x: Any, act: str | None = None) -> Tensor:
        last, self._last = self._last, None
        bulky, self._bulky = None if self._bulky is None else self._bulky(), None
        if bulky is not None and bulky.terms and not bulky.spent:
            self.compute(bulky)
        if act is None and kind_of(x) is Input and _feeds(layer, x):
            sources, again = terms_of(x), x.cell.spent
            x.cell.spent = True
        elif type(computed(x)) is not Tensor or not _takes(layer, x, act):
            return self._call_out(layer, (x, act), {}, False)  # type: ignore[no-any-return]
        else:
            again = last is not None and last[0] is x and act is None
            sources = [last[1] if last and again else Input(as_rows(x), act)]
            self._last = (x, sources[0]) if act is None else None
        first = sources[0]
        self.gains.update(
            ["shared inputs"] if again else ["norms"] * bool(first.norm) + ["activations"] * bool(first.act)
        )
        cell = Cell(self, [Product(layer, source) for source in sources], x.dtype, x.device)
        if layer.in_features > layer.out_features:
            self._bulky = self.cells[-1]
        return cell.view(torch.Size((*x.shape[:-1], layer.out_features)))

    # Computing what is pending.

    def _living(self) -> list[Cell]:
        return [cell for reference in self.cells if (cell := reference()) is not None and cell.terms]

    def _compute_all(self) -> None:
        for cell in self._living():
            self.compute(cell)

    def compute(self, cell: Cell) -> None:
        if not cell.terms:
            raise RuntimeError("W8A8: this value comes from inside a block that failed before computing it.")
        cell.settle(value_of(cell, cell.terms))

    def before_write(self, target: Tensor) -> None:
        self.written.update(index for index, x in enumerate(self._inputs) if is_alias(x, target))
        self._reversible = self._reversible and not self.recorder.outlives(target)
        self._settle_readers(target)

    def _settle_readers(self, target: Tensor) -> None:
        """Compute all that is still to be made from the memory of `target`."""
        if self._last is not None and is_alias(self._last[0], target):
            self._last = None
        for cell in self._living():
            if any(x is not None and is_alias(x, target) for term in cell.terms for x in term.reads()):
                self.compute(cell)


def _merges_heads(function: Any, args: Any, kwargs: dict[str, Any]) -> bool:
    """Whether it is attention with a result of [B, L, width], whose strides do not follow those of q."""
    if isinstance(function, nn.Module) or name_of(function) == "scaled_dot_product_attention":
        return False
    return len(args) < 8 and not kwargs.get("skip_output_reshape")


def _is_norm(module: Any) -> bool:
    return isinstance(module, nn.LayerNorm | nn.RMSNorm) and type(module).__module__ == "comfy.ops"


def _affine(norm: Any, dtype: torch.dtype, device: torch.device) -> tuple[Tensor, Tensor | None]:
    """A norm's weight and bias, patched and on the device."""
    state = norm._parameters
    weight, bias = state["weight"], state.get("bias")
    resident = weight.device == device and (bias is None or bias.device == device)
    if resident and weight.dtype is dtype and not (norm.weight_function or norm.bias_function):
        return weight, bias
    weight, bias, loan = comfy.ops.cast_bias_weight(
        norm, None, dtype=dtype, device=device, bias_dtype=dtype, offloadable=True
    )
    # The next layer that is streamed in reuses the buffer.
    kept = (weight, bias) if resident else (weight.clone(), None if bias is None else bias.clone())
    comfy.ops.uncast_bias_weight(norm, weight, bias, loan)
    return kept


def _with_tensors(value: Any, new: dict[int, Tensor]) -> Any:
    if type(value) in (tuple, list):
        return type(value)(_with_tensors(item, new) for item in value)
    if type(value) is dict:
        return {key: _with_tensors(item, new) for key, item in value.items()}
    return new.get(id(value), value)


def _is_unusual() -> bool:
    return torch.is_grad_enabled() or torch._C._is_any_autocast_enabled()


def _feeds(layer: QLinear, x: Pending) -> bool:
    cell = x.cell
    if x.shape[-1] != layer.in_features or any(term.x.dtype is not cell.dtype for term in cell.terms):
        return False
    try:
        return bool(terms_of(x))
    except Unfit:
        return False


def _takes(layer: QLinear, x: Tensor, act: str | None) -> bool:
    """Whether the call is a usual one. The layer itself deals with the others, and names what is wrong with them."""
    if x.dim() < 2 or not x.numel() or x.dtype not in FLOATS:
        return False
    if act is None:
        return x.shape[-1] == layer.in_features
    known = act in ACTIVATIONS and (act != "situ" or layer.runner.situ == "fused")
    return known and x.shape[-1] == layer.in_features * (1 + ACTIVATIONS[act].gated)


def _lacks_argument(error: TypeError) -> bool:
    """Whether a rule was refused its arguments, such as an `alpha`, before it began."""
    trace = error.__traceback__
    while trace is not None and trace.tb_next is not None:
        trace = trace.tb_next
    return trace is not None and trace.tb_frame.f_code in (Session._attempt.__code__, verified.__code__)
