"""The contenders in the step benchmarks, by name, and the loop that times them one after another."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import step_models as models
import step_timing as timing
import torch
from step_models import Architecture

from comfyui_w8a8.nodes.host import replay

# A name is one of these, "bf16", "stock_int8" or "stock_fp8", then any of "+lora<rank>",
# "+compile", "+cudnn", "+replay" for a stock model, and "+attention" or "+exact" for W8A8Attention.
NODE_OPTIONS: dict[str, dict[str, Any]] = {
    "w8a8": {},
    "w8a8_no_replay": {"replay": False},
    "w8a8_unfused": {"fuse_blocks": False},
    "w8a8_sparse": {"backend": "sparse"},
    "w8a8_int4_modulation": {"overrides": "*_mod.lin = int4_weight\n*.modulation.lin = int4_weight"},
}


class Contenders:
    """Builds each variant when it is first asked for. A GPU has room for the float model and one other."""

    def __init__(self, architecture: Architecture, home: torch.device) -> None:
        self.architecture, self.home = architecture, home
        self.float = models.load_float(architecture, home)
        self.convert_s: dict[str, float] = {}
        self._layers: dict[str, int] = {}
        self._built: dict[str, Any] = {}

    def base(self, name: str) -> Any:
        if name == "stock_int8" and not self._layers:
            self.base("w8a8")
        if name not in self._built:
            if self.home.type != "cpu":
                self.forget()
            self._built[name] = self._build(name)
        return self._built[name]

    def forget(self) -> None:
        self._built.clear()
        timing.release()

    def _build(self, name: str) -> Any:
        if name == "bf16":
            return self.float
        if name == "stock_fp8":
            return models.load_stock_fp8(self.architecture, self.home)
        if name == "stock_int8":
            return models.load_stock_int8(self.architecture, self.home, self._layers)
        start = timing.now()
        model = models.patched(self.float, **NODE_OPTIONS[name])
        self.convert_s[name] = timing.now() - start
        if name == "w8a8":
            self._layers = models.rotations(model)
        return model

    def get(self, variant: str) -> Any:
        base, *extras = variant.split("+")
        model = self.architecture.workflow(self.base(base))
        for extra in extras:
            if extra == "compile":
                model = models.compiled(model)
            elif extra == "replay":
                replay.install(model := model.clone())
            elif extra == "cudnn":
                model = models.with_cudnn(model)
            elif extra in ("attention", "exact"):
                model = models.with_attention(model, "int8" if extra == "attention" else "exact")
            else:
                model = models.with_lora(model, int(extra.removeprefix("lora")))
        return model


def warm_up(architecture: Architecture, variants: Sequence[str], home: torch.device) -> dict[str, dict[str, float]]:
    """Compile every kernel on a shallow model of full width. Says what that cost each variant after the others."""
    shallow = Contenders(architecture.cut(), home)
    costs = {}
    for variant in variants:
        sampled = timing.sample(shallow.get(variant), architecture, 1)
        costs[variant] = {"first_step_extra_s": round(sampled.first_s - sampled.step_ms / 1e3, 1)}
        if variant in shallow.convert_s:  # kernels are checked, and so compiled, during the conversion
            costs[variant]["shallow_convert_s"] = round(shallow.convert_s[variant], 1)
    return costs


def _rows(contenders: Contenders, variants: Sequence[str], steps: int, profiled: Sequence[str]) -> list[dict[str, Any]]:
    rows, baseline = {}, None
    for variant in variants:
        model = contenders.get(variant)
        sampled = timing.sample(model, contenders.architecture, steps)
        baseline = baseline or sampled
        rows[variant] = timing.row(variant, model, sampled, baseline)
        if "+lora" in variant:
            rows[variant]["error"] = None  # the baseline has no LoRA
        del model
    # Last, because launches stay slower once the profiler has been attached.
    for variant in filter(rows.__contains__, profiled):
        rows[variant] |= timing.profile(contenders.get(variant), contenders.architecture)
    return list(rows.values())


@torch.inference_mode()
def compare(
    architecture: Architecture, variants: Sequence[str], steps: int, profiled: Sequence[str]
) -> list[dict[str, Any]]:
    """A row for each variant, all resident on the GPU. Speed-up and error are against the first."""
    home = timing.keep_models_on_gpu()
    costs = warm_up(architecture, variants, home)
    timing.release()
    rows = _rows(Contenders(architecture, home), variants, steps, profiled)
    timing.release()
    return [row | costs[row["variant"]] for row in rows]
