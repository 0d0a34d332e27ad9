"""What a calibration gains on the flan-t5-base encoder. Takes about ten minutes on one CPU core, and downloads it."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from real_models import T5, RealModel, load_t5

from comfyui_w8a8 import calibrate, quantize_model

# The held-out prompts have new subjects but the calibration's places and styles. These share nothing with it.
UNRELATED = (
    "Portrait of a tired nurse after a double shift, harsh fluorescent corridor, documentary style, candid expression",
    "cyberpunk alley, neon kanji signs reflected in puddles, volumetric haze, trending concept art, 8k",
    "A hand-drawn map of an imaginary archipelago with sea monsters, compass rose and coffee stains",
    "macro shot of a jumping spider wearing a dew drop as a hat, focus stacked, black background",
    "Minimalist poster for a jazz festival: one yellow trumpet, navy backdrop, large sans-serif title",
    "anime girl with silver hair waiting at a rural train station, cicadas, summer evening, cel shading",
    "Aerial view of terraced rice fields after rain, farmers as tiny dots, early sun breaking through clouds",
    "product photo of a titanium wristwatch on wet slate, rim light, advertising, extremely sharp",
    "A medieval banquet where every guest is a different breed of dog, tapestries, candles, comic mood",
    "claymation wizard burning his toast in a cramped kitchen, fingerprints visible in the plasticine",
)
# (whether it gets the calibration, options)
CASES: tuple[tuple[bool, dict[str, Any]], ...] = (
    (True, {"backend": "sparse", "sparse_rank": 64}),
    (True, {"backend": "sparse", "sparse_rank": 64, "sparse_fraction": 0.25}),
    (False, {}),
    (True, {}),
    (True, {"quality_target": 38}),
    (True, {"quality_target": 42}),
    (False, {"backend": "sparse"}),
    (False, {"backend": "sparse", "sparse_fraction": 0.25}),
    (True, {"backend": "sparse", "quality_target": 25}),
    (True, {"backend": "sparse"}),
    (True, {"backend": "sparse", "sparse_fraction": 0.25}),
)


def _with_unrelated_prompts(model: RealModel) -> RealModel:
    from transformers import AutoTokenizer

    tokens = AutoTokenizer.from_pretrained(T5)(list(UNRELATED), padding=True, return_tensors="pt")
    return replace(model, held_out={name: tokens[name] for name in ("input_ids", "attention_mask")})


def rows() -> Iterator[dict[str, Any]]:
    model = load_t5(held_out=16, calibration=96)
    unrelated = _with_unrelated_prompts(model)

    def passes() -> None:
        for part in (slice(4), slice(4, None)):  # a small first call, since the probes repeat it
            model.run(model.module, {name: values[part] for name, values in model.calibration.items()})

    calibration = calibrate(model.module, passes)
    for calibrated, options in CASES:
        module = model.fresh()
        layers = quantize_model(module, calibration=calibration if calibrated else None, **options).layers
        weights = sum(layer.out_features * layer.in_features for layer in layers)
        yield {
            "calibration_tokens": int(model.calibration["attention_mask"].sum()) if calibrated else 0,
            **options,
            "layers": dict(Counter("2:4" if layer.sparse else layer.scheme for layer in layers)),
            "pruned_flops": round(sum(r.out_features * r.in_features for r in layers if r.sparse) / weights, 2),
            "bits": round(8 * sum(layer.bytes_after for layer in layers) / weights, 2),
            "held_out_db": round(model.sqnr(module), 1),
            "unrelated_db": round(unrelated.sqnr(module), 1),
        }


def run() -> list[dict[str, Any]]:
    return list(rows())
