"""The error of INT8 attention: on synthetic inputs, on two trained encoders, and on the demo model.

On a CPU this is the reference, which has the kernels' rounding. Whisper's speech needs the program `espeak-ng`.
"""

from __future__ import annotations

import math
import statistics
import subprocess
import tempfile
import wave
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import real_models
import torch
from real_models import RealModel
from torch import Tensor, nn
from torch.nn.functional import scaled_dot_product_attention

import comfyui_w8a8
from comfyui_w8a8.kernels.attention.ref import attention_ref
from comfyui_w8a8.kernels.runtime.table import noise

WHISPER = "openai/whisper-base"
Attend = Callable[..., Tensor]  # (q, k, v, mask, scale)
RECIPES: dict[str, Attend] = {
    "int8": comfyui_w8a8.attention,
    "int8 on Hopper": partial(attention_ref, tile=128),
    "16-bit P.V": partial(attention_ref, half_pv=True),
}


def synthetic(kind: str, heads: int, queries: int, keys: int, width: int, device: Any = "cpu") -> list[Tensor]:
    """q, k and v in bf16, with tokens outermost as in a model.

    `sharp` triples q. `hard` also offsets a few channels of k and v, which makes the result larger and so the error
    smaller. In `sink`, one key with no value takes half of the weight.
    """
    lengths = queries, keys, keys
    q, k, v = (noise(1, length, heads, width, seed=seed, device=device) for seed, length in enumerate(lengths))
    if kind in ("sharp", "hard"):
        q *= 3
    if kind == "hard":
        k[..., :4] += 8
        v[..., :4] += 4
    elif kind == "sink":
        q[..., 0], k[..., 0], k[:, 0], v[:, 0] = 8, 0, 0, 0
        k[:, 0, :, 0] = (math.log(keys) + 0.5) * width**0.5 / 8
    return [x.bfloat16().transpose(1, 2) for x in (q, k, v)]


def relative_error(value: Tensor, exact: Tensor) -> float:
    return float((value.float() - exact).norm() / exact.norm())


def _synthetic_rows() -> Iterator[dict[str, Any]]:
    for kind in ("gaussian", "sharp", "hard", "sink"):
        for keys, width in ((4608, 128), (32760, 128)):
            q, k, v = synthetic(kind, 2, 512, keys, width)
            exact = scaled_dot_product_attention(q.float(), k.float(), v.float())
            errors = {name: relative_error(f(q, k, v, None, width**-0.5), exact) for name, f in RECIPES.items()}
            for name, error in errors.items():
                yield {"input": f"{kind}, {keys} keys of {width}", "recipe": name, "error_%": round(100 * error, 2)}


def load_dino(side: int = 518, photos: int = 4) -> RealModel:
    """dinov2-small on square crops of photographs. 518 pixels are 1,370 tokens."""
    return real_models.load_dino(held_out=photos, calibration=1, side=side)


def load_whisper(clips: int = 2) -> RealModel:
    """whisper-base's encoder on clips of 30 s, 1,500 tokens each: image prompts, read out by espeak-ng."""
    from scipy.signal import resample_poly
    from transformers import WhisperFeatureExtractor, WhisperModel

    sounds, prompts = [], real_models.prompts(8 * clips)
    with tempfile.TemporaryDirectory() as folder:
        for clip, voice in zip(range(clips), ("en-us", "en-gb+f3") * clips, strict=False):
            path = Path(folder) / f"{clip}.wav"
            subprocess.run(["espeak-ng", "-v", voice, "-w", path, ". ".join(prompts[clip::clips])], check=True)
            with wave.open(str(path)) as file:
                samples = np.frombuffer(file.readframes(file.getnframes()), np.int16) / 32768
                sounds.append(resample_poly(samples, 16000, file.getframerate()))
    features = WhisperFeatureExtractor.from_pretrained(WHISPER)(sounds, sampling_rate=16000, return_tensors="pt")
    encoder = WhisperModel.from_pretrained(WHISPER).encoder.float().eval().requires_grad_(False)
    return RealModel(WHISPER, encoder, {}, {"input_features": features["input_features"]})


def _with_attention(model: RealModel, attend: Attend) -> nn.Module:
    from transformers import AttentionInterface

    def forward(module: Any, q: Tensor, k: Tensor, v: Tensor, mask: Any, scaling: float, **_: Any) -> Any:
        return attend(q, k, v, mask, scaling).transpose(1, 2).contiguous(), None

    AttentionInterface.register("measured", forward)
    module = model.fresh()
    module.set_attn_implementation("measured")
    return module


def _end_to_end(model: RealModel, module: nn.Module) -> dict[str, float]:
    """The whole hidden state's SQNR is ruled by a few huge tokens, so the median token's is given too."""
    exact = model.reference
    off = model.run(module, model.held_out) - exact
    ratios = {"sqnr_db": exact.norm() / off.norm(), "median_token_db": (exact.norm(dim=1) / off.norm(dim=1)).median()}
    return {name: round(float(20 * ratio.log10()), 1) for name, ratio in ratios.items()}


def measure_attention(model: RealModel, attend: Attend) -> dict[str, float]:
    """Each layer's error is on the q, k and v that it gets in this run."""
    errors = []

    def measured(q: Tensor, k: Tensor, v: Tensor, mask: Any, scale: float) -> Tensor:
        out = attend(q, k, v, mask, scale)
        errors.append(100 * relative_error(out, scaled_dot_product_attention(q, k, v, mask, scale=scale)))
        return out

    whole = _end_to_end(model, _with_attention(model, measured))
    return {"error_%": round(statistics.fmean(errors), 2), "worst_layer_%": round(max(errors), 2), **whole}


def measure_linears(model: RealModel) -> dict[str, float]:
    module = model.fresh()
    comfyui_w8a8.quantize_model(module)
    return _end_to_end(model, module)


def _trained_rows(model: RealModel) -> Iterator[dict[str, Any]]:
    for name, attend in RECIPES.items():
        yield {"input": model.name, "recipe": name, **measure_attention(model, attend)}
    yield {"input": model.name, "recipe": "INT8 linear layers", **measure_linears(model)}


@torch.inference_mode()
def _demo_rows(seeds: int = 4) -> Iterator[dict[str, Any]]:
    """Through the nodes. A sampler can turn a small error into another detail, so the median of some seeds is given."""
    from calibration_demo import demo_setup
    from step_models import patched

    from comfyui_w8a8.nodes.attention import W8A8Attention
    from comfyui_w8a8.nodes.host.attention_state import last_run
    from comfyui_w8a8.nodes.host.sampling import Sampling

    model, _, inputs, _ = demo_setup()
    linears = patched(model)
    alone, both = (W8A8Attention.execute(base, precision="int8").result[0] for base in (model, linears))

    def latents(patcher: Any) -> list[Tensor]:
        inner = model.get_model_object("latent_format").process_in
        return [inner(Sampling(**inputs, seed=seed).run(patcher)) for seed in range(seeds)]

    exact = latents(model)
    for name, patcher in {"int8": alone, "INT8 linear layers": linears, "both": both}.items():
        off = statistics.median(map(relative_error, latents(patcher), exact))
        row = {"input": "demo model", "recipe": name, "sqnr_db": round(-20 * math.log10(off), 1)}
        if (account := last_run(patcher)) is not None:
            errors = [100 * error for error, _ in account.errors().values()]
            row |= {"error_%": round(statistics.fmean(errors), 2), "worst_layer_%": round(max(errors), 2)}
        yield row


def run() -> list[dict[str, Any]]:
    return [*_synthetic_rows(), *_trained_rows(load_dino()), *_trained_rows(load_whisper()), *_demo_rows()]
