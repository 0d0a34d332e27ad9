"""The one conversion behind the nodes, the command and the Python API: plan, quantize, report."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace

import torch

from ..device_types import device_holds
from ..engines import Route
from ..runner import Runner
from ..schemes.fp8 import E4M3, FP8_SCHEMES
from ..versions import require_torch
from ..weights import QuantWeight
from .layers import LayerPlan, LayerSource
from .losses import Loss, describe
from .options import FLOAT, Options
from .policy import plan_layers
from .report import LayerRecord, Report
from .stored import Keep, settle
from .weight import offloaded, quantize_layer, workspace_bytes

_NO_ROUTE = Route("", (), {}, ())


class Conversion:
    """Plans all the linear layers of one model when it is made, without reading a weight.

    The caller then takes `weight` for each plan that has a format, puts it where it belongs, and calls `finish`.
    `error` makes the exception for a fault in the model, so that a file can add its name.
    """

    def __init__(
        self,
        sources: Iterable[LayerSource],
        options: Options,
        keep: Keep = Keep.UNLESS_ASKED,
        error: Callable[[str], Exception] = ValueError,
    ) -> None:
        require_torch()
        self.sources = {source.info.name: source for source in sources}
        self.options, self._error = options, error
        try:
            plans, warnings = plan_layers([source.info for source in self.sources.values()], options)
        except ValueError as fault:  # such as another model's calibration
            raise error(str(fault)) from fault
        self.plans = {plan.name: settle(self.sources[plan.name], plan, options, keep) for plan in plans}
        self.report = Report(warnings=warnings)
        self.ready: dict[str, tuple[QuantWeight, Loss | None]] = {}  # results of `quantize` that a cache has kept
        self._records: dict[str, LayerRecord] = {}
        for plan in plans:
            self._avoid_missing_fp8(plan)

    def _avoid_missing_fp8(self, wanted: LayerPlan) -> None:
        """Stored FP8 codes cannot stay on a device that lacks the type, so the layer gets what the options give."""
        source, fmt = self.sources[wanted.name], self.plans[wanted.name].format
        runs = source.placement.runs
        if fmt is None or fmt.scheme not in FP8_SCHEMES or runs is None or device_holds(runs[0], E4M3):
            return
        lacks = f"{runs[0].type} has no FP8 type"
        if wanted.format is not None and wanted.format.scheme in FP8_SCHEMES:
            raise self._error(f"{lacks}, so it cannot run {wanted.format.scheme}. Choose another scheme.")
        self.plans[wanted.name] = wanted.because("decoded from FP8")
        self.report.warn(f"{lacks}, so the FP8 layers were decoded and quantized as the options say.")

    @property
    def pending(self) -> list[str]:
        """The layers that `weight` has to quantize."""
        new = (name for name, plan in self.plans.items() if plan.format is not None and not plan.as_stored)
        return [name for name in new if name not in self.ready]

    @property
    def workspace_bytes(self) -> int:
        """About the most memory that `weight` takes on its device."""
        return max((workspace_bytes(self.plans[name], self.options) for name in self.pending), default=0)

    def reading_ahead(self, device: torch.device, pinned: bool = True) -> AbstractContextManager[None]:
        """The context in which to quantize the `pending` layers on `device`, in order. Only files gain from it."""
        return nullcontext()

    def _read(self, name: str, device: torch.device) -> torch.Tensor:
        return self.sources[name].read(device)

    def weight(self, name: str, device: torch.device | None = None, stay: bool = False) -> QuantWeight:
        """The layer's weight at its home, with its kernels warmed up. New codes are made on `device`, or at home.

        With `stay`, or if they are bound for a file, they stay where they were made.
        """
        source, plan = self.sources[name], self.plans[name]
        (home, runs), fmt = source.placement, plan.format
        assert fmt is not None
        if plan.as_stored and source.stored is not None:
            weight = replace(source.stored.load(), format=fmt).to(home)
        else:
            weight, loss = self.ready.get(name) or self.quantize(name, device or home)
            weight = offloaded(weight, home) if runs and not stay else weight
            if loss is not None:
                self.report.losses.append(loss)
        route = Runner(name, fmt, plan.backend, self.options.situ).warm_up(*runs) if runs else _NO_ROUTE
        for warning in route.warnings:
            self.report.warn(warning, logged=True)
        reason = plan.because(route.why).reason
        sizes = fmt.out_features, fmt.in_features, source.nbytes, weight.nbytes
        self._records[name] = LayerRecord(name, fmt.scheme, route.backend, reason, *sizes, fmt.sparse, route.kernels)
        return weight

    def quantize(self, name: str, device: torch.device) -> tuple[QuantWeight, Loss | None]:
        """New codes on `device`, and what they lost. The report is not told."""
        w = self._read(name, device)
        if not device_holds(device, w.dtype):
            w = w.bfloat16()
        try:
            return quantize_layer(w, self.plans[name], self.options, device)
        except ValueError as fault:
            raise self._error(str(fault)) from fault

    def finish(self, float_bytes: Callable[[str], int] | None = None) -> Report:
        """The report. `float_bytes(name)` is the size of a layer that was not quantized, if that has changed."""
        report = self.report
        for name, plan in self.plans.items():
            if plan.format is None:
                size = float_bytes(name) if float_bytes else self.sources[name].nbytes
                shape = plan.out_features, plan.in_features
                self._records[name] = LayerRecord(name, FLOAT, "", plan.reason, *shape, size, size)
        report.layers = [self._records[name] for name in self.plans]
        warnings, notes = describe(report.losses)
        report.warnings += warnings
        report.notes += notes
        return report
