"""The ways to run a layer, and the plan that the first usable one makes for a call."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from ...kernels.runtime.log import warn_once
from ...kernels.runtime.reasons import Reason
from ..schemes.block import BLOCK_SCHEMES
from ..schemes.fp8 import FLOAT_INPUT, FP8_SCHEMES
from ..schemes.int8 import W8A8_SCHEMES
from ..schemes.weight_only import BITS
from ..select import NoKernelError
from ..weights import WeightFormat
from .base import Call, Direct, Engine, Planner, Run
from .float_input import plan_dequant, plan_sparse_weight_only, plan_unpacking, plan_weight_only
from .quantized_input import plan_block, plan_fp8, plan_int8, plan_sparse


def _is_w8a8(fmt: WeightFormat) -> bool:
    return fmt.scheme in W8A8_SCHEMES


ENGINES = (
    Engine("sparse", lambda fmt: fmt.sparse and _is_w8a8(fmt), plan_sparse),
    Engine("sparse", lambda fmt: fmt.sparse and fmt.scheme in BITS, plan_sparse_weight_only),
    Engine("tc", _is_w8a8, plan_int8),
    Engine("tc", lambda fmt: fmt.scheme in BITS, plan_weight_only),
    Engine("tc", lambda fmt: fmt.scheme in BLOCK_SCHEMES, plan_block),
    Engine("tc", lambda fmt: fmt.scheme in FP8_SCHEMES and fmt.variant != FLOAT_INPUT, plan_fp8),
    Engine("int_mm", _is_w8a8, partial(plan_int8, backend="int_mm")),
    Engine("bnb", _is_w8a8, partial(plan_unpacking, backend="bnb")),
    Engine("dequant", lambda fmt: True, plan_dequant),
)
_FALLBACKS = {
    "auto": ("sparse", "tc", "int_mm", "dequant"),  # weights that are 2:4 already lose nothing on the sparse kernels
    "sparse": ("sparse", "tc", "int_mm", "dequant"),
    "tc": ("tc", "int_mm", "dequant"),
    "int_mm": ("int_mm", "dequant"),
    "bnb": ("bnb", "dequant"),
    "dequant": ("dequant",),
}


class Route(NamedTuple):
    """What runs a layer on a device."""

    backend: str
    kernels: tuple[str, ...]  # by name, in the order of launching
    passed_over: dict[str, Reason]  # why each better backend is not used
    warnings: tuple[str, ...]  # sentences for the report. They have been logged.

    @property
    def why(self) -> str:
        return "; ".join(f"not {backend}: {reason}" for backend, reason in self.passed_over.items())


class Plan(NamedTuple):
    run: Run
    route: Route
    direct: Callable[[tuple[int, ...]], Direct] | None


def plan_call(fmt: WeightFormat, backend: str, call: Call) -> Plan:
    """Select, compile and check all that a call needs, from `backend` down. A fallback is logged once."""
    passed_over: dict[str, Reason] = {}
    for engine in ENGINES:
        if engine.backend not in _FALLBACKS[backend] or not engine.accepts(fmt):
            continue
        planner = Planner(fmt, call)
        try:
            run = engine.plan(planner)
        except NoKernelError as error:
            passed_over[engine.backend] = error.reason
            continue
        warnings = [f"{text[0].upper()}{text[1:]}." for selection in planner.selections for text in selection.warnings]
        route = Route(engine.backend, tuple(selection.name for selection in planner.selections), passed_over, ())
        if passed_over:
            warn_once(f"using {engine.backend}, {route.why}")
            warnings.insert(0, f"Fell back to {engine.backend} ({route.why}).")
        return Plan(run, route._replace(warnings=tuple(warnings)), planner.direct)
    raise AssertionError("dequant runs everything")
