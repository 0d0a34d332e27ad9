"""Sampling two models with one seed, and measuring how they differ. Only one is loaded at a time."""

from __future__ import annotations

import gc
import math
import time
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from itertools import pairwise
from statistics import median
from typing import Any, NamedTuple

import comfy.model_management
import torch
from comfy.patcher_extension import WrappersMP
from torch import Tensor

from ...ops.attention.guard import Level
from ...ops.attention.run import Router
from ..comparison.result import Comparison, LayerDifference, Sample
from .attention_state import last_run
from .layer import QLinear
from .linears import linears
from .sampling import Sampling, observable

# Enough tokens that a layer takes the kernel that it takes in sampling, and not the one for a few.
_TOKENS = 160
_COLUMNS = 512


class _Example(NamedTuple):
    shape: tuple[int, int]
    x: Tensor
    y: Tensor


def _empty_card() -> None:
    """So that neither model is timed with less VRAM than the other."""
    gc.collect()  # a model that is collected while ComfyUI goes through its list makes that raise an IndexError
    comfy.model_management.unload_all_models()


def compare(reference: Any, candidate: Any, sampling: Sampling, vae: Any = None) -> Comparison:
    formats = [model.get_model_object("latent_format") for model in (reference, candidate)]
    if type(formats[0]) is not type(formats[1]):
        names = " and ".join(type(fmt).__name__ for fmt in formats)
        raise ValueError(f"W8A8: reference and candidate make different kinds of latent ({names}).")
    _empty_card()
    examples = _record_layers(reference, sampling)
    first, notes = _timed(reference, sampling), _attention_lines("Reference", last_run(reference))
    _empty_card()
    layers = _layer_errors(candidate, sampling, examples)
    second, attention = _timed(candidate, sampling), last_run(candidate)
    layers = _in_running_order([*_attention_errors(attention), *layers], list(examples))
    notes += _attention_lines("Candidate", attention)

    # Other VAEs make sound or 3D shapes.
    decoded = vae is not None and vae.latent_dim > 1 and vae.output_channels >= 3
    runs = []
    for samples, figures in (first, second):
        parts = samples.unbind() if samples.is_nested else [samples]
        # Without the format's offset, which would count as signal.
        inner = [formats[0].process_in(parts[0]), *parts[1:]]
        pictures = vae.decode(parts[0]).flatten(0, -4)[..., :3] if decoded else _preview(inner[0], formats[0])
        runs.append(
            Sample(torch.cat([part.flatten() for part in inner]).float().cpu(), pictures.float().cpu(), *figures)
        )
    return Comparison(runs[0], runs[1], layers, decoded, sampling.ends_early, notes)


def _attention_lines(side: str, run: Router | None) -> list[str]:
    return [] if run is None else [f"{side}'s attention:", *(f"  {line}" for line in run.lines())]


def _attention_errors(run: Router | None) -> list[LayerDifference]:
    """What the guard measured, which is on the candidate's own q, k and v."""
    kinds = {Level.INT8: "INT8 attention", Level.HALF_PV: "16-bit P.V"}
    errors = {} if run is None else run.errors()
    return [LayerDifference(f"{block}.attention", kinds[level], error) for block, (error, level) in errors.items()]


def _in_running_order(errors: list[LayerDifference], layers: list[str]) -> list[LayerDifference]:
    """A block's attention goes before its first layer."""
    places = {name: place for place, name in enumerate(layers)}

    def place(error: LayerDifference) -> int:
        if error.name in places:
            return places[error.name]
        block = error.name.removesuffix("attention")
        return next((places[name] for name in layers if name.startswith(block)), len(layers))

    return sorted(errors, key=place)


def _preview(latent: Tensor, latent_format: Any) -> Tensor:
    """[count, height, width, 3] by the format's own colour table, or else from the first channels."""
    latent = latent.float().cpu()
    if latent.ndim == 3:  # no height or width: channels down, tokens across
        return (latent[..., None].expand(-1, -1, -1, 3) / 6 + 0.5).clamp(0, 1)
    if latent_format.latent_rgb_factors_reshape is not None:
        latent = latent_format.latent_rgb_factors_reshape(latent)
    cells = latent.movedim(1, -1).flatten(0, -4)
    if latent_format.latent_rgb_factors is None:
        return (cells[..., torch.arange(3) % cells.shape[-1]] / 6 + 0.5).clamp(0, 1)
    bias = torch.tensor(latent_format.latent_rgb_factors_bias or 0.0)
    return ((cells @ torch.tensor(latent_format.latent_rgb_factors).float() + bias + 1) / 2).clamp(0, 1)


def _timed(model: Any, sampling: Sampling) -> tuple[Any, tuple[float, int, int, int | None]]:
    """The samples, and the fields of `Sample` from `step_seconds` on."""
    model, device = model.clone(), model.load_device
    marks: list[float] = []
    resident = 0

    def mark() -> None:
        comfy.model_management.synchronize()
        marks.append(time.perf_counter())

    def once_loaded(executor: Any, *args: Any, **kwargs: Any) -> Any:
        nonlocal resident
        if device.type == "cuda":
            torch.cuda.reset_peak_memory_stats(device)
            resident = torch.cuda.memory_allocated(device)
        marks.clear()
        mark()
        return executor(*args, **kwargs)

    model.add_wrapper_with_key(WrappersMP.SAMPLER_SAMPLE, "w8a8_compare", once_loaded)
    samples = sampling.run(model, mark)
    if len(marks) > 2:
        del marks[0]  # the first step compiles kernels and pages weights in
    else:
        sampling.run(model, mark)  # that was the only step, so time it again
    working = torch.cuda.max_memory_allocated(device) - resident if device.type == "cuda" else None
    size = model.model_size()
    offloaded = size - model.loaded_size() if model.loaded_size() < 0.98 * size else 0
    return samples, (median(b - a for a, b in pairwise(marks)), size, offloaded, working)


def _some_columns(y: Tensor) -> Tensor:
    return y[:, :: math.ceil(y.shape[1] / _COLUMNS)].to("cpu", torch.float32, copy=True)


def _briefly(sampling: Sampling, steps: int) -> Sampling:
    if sampling.sigmas is not None:  # the model may be an expert that knows no other part of the schedule
        picks = torch.linspace(0, sampling.step_count, min(steps, sampling.step_count) + 1).long()
        sampling = replace(sampling, sigmas=sampling.sigmas[picks])
    # Most other schedulers put the second of two steps at the very end of the schedule.
    return replace(sampling, steps=steps, sampler=None, sampler_name="euler", scheduler="simple")


def _record_layers(model: Any, sampling: Sampling) -> dict[str, _Example]:
    """Some inputs and outputs of every linear layer, from the middle of the noise schedule."""
    examples = {}

    def record(name: str, layer: Any, args: tuple[Any, ...], kwargs: dict[str, Any], y: Tensor) -> None:
        if len(args) == 1 and not kwargs and y.numel():  # not a call with its activation fused in
            x, y = args[0].reshape(-1, layer.in_features), y.reshape(-1, layer.out_features)
            rows = torch.linspace(0, len(x) - 1, min(len(x), _TOKENS), device=x.device).long()
            examples[name] = _Example((layer.out_features, layer.in_features), x[rows].cpu(), _some_columns(y[rows]))

    with ExitStack() as hooks:
        for name, layer in linears(model.model.diffusion_model).items():
            hooks.enter_context(layer.register_forward_hook(partial(record, name), with_kwargs=True))
        _briefly(sampling, steps=2).run(observable(model))
    return examples


def _layer_errors(model: Any, sampling: Sampling, examples: dict[str, _Example]) -> list[LayerDifference]:
    errors = []

    # During a step, since only then are the weights loaded and the LoRAs applied.
    def measure() -> None:
        layers = linears(model.model.diffusion_model)
        for name, (shape, x, expected) in examples.items():
            layer = layers.get(name)
            if layer is None or (layer.out_features, layer.in_features) != shape:
                continue
            dtype = x.dtype if getattr(layer, "comfy_cast_weights", False) else layer.weight.dtype
            y = _some_columns(layer(x.to(model.load_device, dtype)))
            error = float(((y - expected).norm() / expected.norm().clamp_min(1e-30)).nan_to_num(math.inf, math.inf))
            if isinstance(layer, QLinear) and error:
                errors.append(LayerDifference(name, layer.format.scheme + " 2:4" * layer.format.sparse, error))
            elif error > max(torch.finfo(x.dtype).eps / 2, 1e-5):  # more than another order of summing would give
                errors.append(LayerDifference(name, "not W8A8", error))

    _briefly(sampling, steps=1).run(observable(model), measure)
    return errors
