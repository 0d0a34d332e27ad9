"""Comparing a rule with the model's own operation, on the values of a block's first call.

The block's code runs only once, so no patch is called twice. Each step agreeing makes the whole chain agree.
"""

from __future__ import annotations

from typing import Any

import comfy.model_management
import torch
from torch import Tensor

from .....kernels.runtime.log import warn_once
from .heads import Heads
from .pending import Deferrer, Pending, computed, kind_of, peeked, tensors_in
from .rules import Rule
from .terms import Product
from .writes import effect_of, written

EXACT = 1e-4  # float32; the two GELUs are 2e-4 apart
ROUNDED = 0.05  # 16 bits, or a layer, which may take other kernels for a few tokens
_COPIES = 12  # of the largest operand. A test that needs more memory than is free is left out.


def _peek(x: Any) -> Any:
    """The value, leaving a pending tensor pending."""
    if type(x) in (tuple, list):
        return type(x)(map(_peek, x))
    if kind_of(x) is None:
        return computed(x)
    return peeked(x)


def _distance(got: Any, expected: Any) -> float:
    if not isinstance(got, Tensor):
        return max(map(_distance, got, expected))
    if (got.shape, got.dtype) != (expected.shape, expected.dtype):
        return float("inf")
    if got is expected or not expected.isfinite().all():  # fused work overflows later than float16 does
        return 0.0
    off, size = (float(torch.linalg.vector_norm(x, dtype=torch.float32)) for x in (got - expected, expected))
    return off / max(size, 1e-20)


def _waits_for_layer(x: Any) -> bool:
    terms = x.cell.terms if kind_of(x) else ()
    return any(type(term) is Product or (type(term) is Heads and not isinstance(term.source, Tensor)) for term in terms)


def verified(session: Deferrer, rule: Rule, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """What `rule` gives, or what `function` does if they differ. Then the rule is not used for it again."""
    operands = list(tensors_in((args, kwargs)))
    largest = max(x.numel() * x.dtype.itemsize for x in operands)
    if _COPIES * largest > comfy.model_management.get_free_memory(operands[0].device):
        return rule(session, *args, **kwargs)
    rounded = any(x.dtype.itemsize < 4 or _waits_for_layer(x) for x in operands)
    target = next(iter(written(effect_of(function), args, kwargs)), None)
    if target is None and not any(type(x) is Pending for x in operands):
        result = rule(session, *args, **kwargs)  # first, because most such calls are unfit
        expected = function(*args, **kwargs)
    else:
        copy = None if target is None else _peek(target).clone()
        own = [copy if x is target and x is not None else _peek(x) for x in (*args, *kwargs.values())]
        expected = function(*own[: len(args)], **dict(zip(kwargs, own[len(args) :], strict=True)))
        expected = expected if copy is None else copy
        del own
        result = rule(session, *args, **kwargs)
    off = _distance(_peek(result if target is None else target), expected)
    if off <= (ROUNDED if rounded or any(x.dtype.itemsize < 4 for x in tensors_in((expected,))) else EXACT):
        return result
    session.distrusted[function] = fault = f"{getattr(function, '__name__', function)} is {off:.2%} away when fused"
    warn_once(f"{fault}, so it runs as ComfyUI wrote it.")
    if target is None:
        for x in operands:
            computed(x)
        return function(*args, **kwargs)  # again, since it may be a view
    session.before_write(computed(target))
    target.copy_(expected)
    return result
