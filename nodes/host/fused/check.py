"""Testing a fused forward against the stock one.

The test runs on a replica: the block's own classes around small random float layers. Rounding to INT8 would hide
anything under a few percent, trained gates near zero would hide whole branches, and a user's patches must not be
called twice.
"""

from __future__ import annotations

import ast
import inspect
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import comfy.ldm.modules.attention
import comfy.model_management
import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from ....kernels.runtime.device import is_out_of_memory
from ....kernels.runtime.log import log
from ....ops.linear_layers import is_linear
from .fusion import Fusion, Samples, StepAside
from .guard import attributes, stock_class, syntax

EXACT = 3e-5  # float32 on the CPU; the two GELUs are 2e-4 apart
ROUNDED = 0.05  # a GPU or 16 bits, where the stock block rounds after every step
PATCH_TABLES = ("patches", "patches_replace")
_POSITION = {"block": ("input", 1), "block_index": 0}  # always given, and read only to look patches up
_RANK = 16


class Verdict(NamedTuple):
    fault: str | None
    # Keys that the stock forward looks for and the fused one does not, by table ("" is transformer_options itself).
    unread: dict[str, frozenset[Any]]


class _LowRankLinear(nn.Module):
    comfy_force_forward = True

    def __init__(self, original: Any, samples: Samples) -> None:
        super().__init__()
        self.in_features, self.out_features = original.in_features, original.out_features
        self.weight = samples.normal(_RANK, self.in_features) / self.in_features**0.5
        self.up = samples.normal(self.out_features, _RANK) / _RANK**0.5
        self.offset = samples.normal(self.out_features) * 0.3

    def forward(self, x: Tensor) -> Tensor:
        # Float64 is out of reach of set_float32_matmul_precision.
        wide = torch.float64 if x.is_cpu else torch.float32
        return (x.to(wide) @ self.weight.to(wide).T @ self.up.to(wide).T + self.offset).to(x.dtype)


def replica(module: nn.Module, samples: Samples) -> nn.Module:
    """A copy with stock classes and new weights, and without hooks or ties to ComfyUI's memory manager."""
    if is_linear(module):
        return _LowRankLinear(module, samples)
    copy = object.__new__(stock_class(module))
    nn.Module.__init__(copy)
    vars(copy).update({name: value for name, value in attributes(module).items() if not inspect.ismethod(value)})
    copy.training = False
    for name, weight in module._parameters.items():
        fresh = None if weight is None else nn.Parameter(samples.normal(*weight.shape) * 0.3 + 0.8, False)
        copy._parameters[name] = fresh
    copy._buffers.update({name: b if b is None else b.to(samples.device) for name, b in module._buffers.items()})
    copy._modules.update({name: m if m is None else replica(m, samples) for name, m in module._modules.items()})
    return copy


def keys_in_source(functions: list[Any]) -> frozenset[str]:
    """The names that the code looks up in any dict, also on paths that no example takes, such as for long sequences."""
    keys: list[Any] = []
    for node in (node for function in functions for node in syntax(function)):
        if isinstance(node, ast.Subscript) and isinstance(node.ctx, ast.Load):
            keys.append(node.slice)
        elif isinstance(node, ast.Compare) and isinstance(node.ops[0], ast.In | ast.NotIn):
            keys.append(node.left)
        elif isinstance(node, ast.Call) and getattr(node.func, "attr", None) in ("get", "pop"):
            keys += node.args[:1]
    return frozenset(key.value for key in keys if isinstance(key, ast.Constant) and isinstance(key.value, str))


class _Watched(dict[Any, Any]):
    """A dict that remembers which keys were asked for."""

    def __init__(self, *items: Any) -> None:
        super().__init__(*items)
        self.asked: set[Any] = set()

    def __contains__(self, key: object) -> bool:
        self.asked.add(key)
        return super().__contains__(key)

    def __getitem__(self, key: Any) -> Any:
        self.asked.add(key)
        return super().__getitem__(key)

    def copy(self) -> _Watched:
        other = _Watched(self)
        other.asked = self.asked
        return other

    def get(self, key: Any, default: Any = None) -> Any:
        return self[key] if key in self else default  # noqa: SIM401


class _Trace(TorchFunctionMode):
    """Everything that an outsider can see of one forward over all the examples."""

    def __init__(self) -> None:
        super().__init__()
        self.tables = {name: _Watched() for name in PATCH_TABLES}
        self.options = _Watched(_POSITION | self.tables | {"optimized_attention_override": self._attend})
        self.attention_calls: list[dict[str, Any]] = []
        self.clamps = 0  # they act only on extreme values, so they are counted
        self.tensors: list[Tensor] = []  # the results, and the arguments as they were left
        self.aliases: list[bool] = []

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.clamps += getattr(function, "__name__", "").startswith(("clamp", "clip", "nan_to_num"))
        return function(*args, **(kwargs or {}))

    def _attend(self, _: Any, q: Tensor, k: Tensor, v: Tensor, heads: int, mask: Any = None, **settings: Any) -> Tensor:
        plain = {name: value for name, value in settings.items() if isinstance(value, bool | int | float | str)}
        self.attention_calls.append(plain | {"shapes": (q.shape, k.shape, v.shape)})
        return comfy.ldm.modules.attention.attention_pytorch(q, k, v, heads, mask=mask, **settings)

    def run(self, call: Callable[..., Any], arguments: tuple[Any, ...], with_options: bool) -> None:
        with self:
            result = call(*arguments, **({"transformer_options": self.options} if with_options else {}))
        given, returned = list(_tensors(arguments)), list(_tensors(result))
        self.tensors += returned + given
        self.aliases += [out.data_ptr() == tensor.data_ptr() for out in returned for tensor in given]


def _tensors(value: Any) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, tuple | list):
        for item in value:
            yield from _tensors(item)


def _difference(stock: _Trace, fused: _Trace, tolerance: float) -> str | None:
    forms = [[(tensor.shape, tensor.dtype) for tensor in trace.tensors] for trace in (stock, fused)]
    if forms[0] != forms[1] or stock.aliases != fused.aliases or stock.options.keys() != fused.options.keys():
        return "it returns or changes other things"
    if len(stock.attention_calls) != len(fused.attention_calls) or any(
        theirs.items() - ours.items() for theirs, ours in zip(stock.attention_calls, fused.attention_calls, strict=True)
    ):
        return "it calls attention in another way"
    if stock.clamps > fused.clamps:
        return "it clamps its values"
    for expected, got in zip(stock.tensors, fused.tensors, strict=True):
        off = float((got.float() - expected.float()).norm() / expected.float().norm())
        if not off <= tolerance:
            return f"its result is {off:.2%} away"
    return None


@torch.no_grad()
def check(
    fusion: Fusion, module: nn.Module, forward: Any, keys: frozenset[str], device: torch.device, dtype: torch.dtype
) -> Verdict:
    """Compare `forward(block, *arguments)` with the stock forward of `module`, which is only read.

    `keys` are options and patches that the stock forward may look for, besides those that it is seen to.
    """

    def traced(call: Callable[..., Any]) -> _Trace:
        trace = _Trace()
        for arguments in fusion.examples(block, Samples(device, dtype)):
            trace.run(call, arguments, with_options)
        return trace

    try:
        block = replica(module, Samples(device, dtype))
        with_options = "transformer_options" in inspect.signature(block.forward).parameters
        stock, fused = traced(block.forward), traced(partial(forward, block))
        if stock.clamps:  # a kernel checks itself on first use, with clamps that are no part of the block
            fused = traced(partial(forward, block))
        fault = _difference(stock, fused, EXACT if (device.type, dtype) == ("cpu", torch.float32) else ROUNDED)
    except StepAside as reason:
        return Verdict(f"They step aside: {reason}", {})
    except Exception as error:  # a changed host can fail in any way
        if is_out_of_memory(error) or isinstance(error, comfy.model_management.InterruptProcessingException):
            raise  # neither says anything about the block
        log.debug("W8A8: testing %s failed", fusion.title, exc_info=True)
        fault = f"the test raised {type(error).__name__}: {str(error)[:120]}"
    if fault is not None:
        return Verdict(f"ComfyUI's version differs from ours: {fault}", {})
    if not with_options:
        return Verdict(None, {})
    unread = {name: (keys | stock.tables[name].asked) - fused.tables[name].asked for name in PATCH_TABLES}
    unread[""] = (keys | stock.options.asked) - fused.options.asked - frozenset(fused.options)
    return Verdict(None, {table: names for table, names in unread.items() if names})
