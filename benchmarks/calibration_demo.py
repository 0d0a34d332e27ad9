"""Pruning and calibration on the trained demo model, through the nodes. Draws the pictures in docs/calibration.md."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any

import comfy.sd
import torch
from comfy_extras.nodes_model_advanced import ModelSamplingAuraFlow
from PIL import Image
from step_models import patched

from comfyui_w8a8.demo.custom_node import ONE_OF_EACH, DemoPrompt, DemoVAE
from comfyui_w8a8.nodes.calibrate import W8A8Calibrate
from comfyui_w8a8.nodes.comparison.sheet import draw
from comfyui_w8a8.nodes.host.comparing import compare
from comfyui_w8a8.nodes.host.sampling import Sampling

ROOT = Path(__file__).resolve().parents[1]
_SPARSE = {"backend": "sparse", "sparse_min_k": 0}  # the model is only 128 wide
# (whether it gets the calibration, options, the picture to write)
CASES: tuple[tuple[bool, dict[str, Any], str | None], ...] = (
    (False, {}, None),
    (True, {}, None),
    (False, _SPARSE, "sparse-magnitude.webp"),
    (True, _SPARSE, "sparse-calibrated.webp"),
    (False, _SPARSE | {"sparse_fraction": 0.5}, None),
    (True, _SPARSE | {"sparse_fraction": 0.5}, None),
)


def demo_setup() -> tuple[Any, Any, dict[str, Any], int]:
    """The demo's model, its VAE, its sampler's inputs and its seed."""
    model = comfy.sd.load_diffusion_model(str(ROOT / "demo" / "tiny_flux.safetensors"))
    workflow = json.loads((ROOT / "demo" / "workflow.json").read_text(encoding="utf-8"))
    widgets = {node["class_type"]: node["inputs"] for node in workflow.values()}
    (model,) = ModelSamplingAuraFlow().patch_aura(model, widgets["ModelSamplingAuraFlow"]["shift"])
    (prompt,), (vae,) = DemoPrompt.execute(ONE_OF_EACH).result, DemoVAE.execute().result
    inputs = {"positive": prompt, "negative": prompt, "latent_image": {"samples": torch.zeros(4, 16, 32, 32)}}
    inputs |= {name: widgets["KSampler"][name] for name in ("steps", "sampler_name", "scheduler")}
    return model, vae, inputs, widgets["KSampler"]["seed"]


@torch.inference_mode()
def run(pictures: Path = ROOT / "docs" / "images") -> list[dict[str, Any]]:
    model, vae, inputs, seed = demo_setup()
    calibration = W8A8Calibrate.execute(model, **inputs, seed=seed + 100).result[0]
    rows = []
    for calibrated, options, name in CASES:
        candidate = patched(model, calibration=calibration if calibrated else None, **options)
        result = compare(model, candidate, Sampling(**inputs, seed=seed), vae)
        figures = {"latent_snr_db": round(result.latent_snr, 1), "psnr_db": round(result.psnr, 1)}
        rows.append({"calibrated": calibrated, **options, **figures})
        if name is not None:
            Image.fromarray(draw(result)[0].mul(255).round().byte().numpy()).save(pictures / name, quality=88)
    return rows
