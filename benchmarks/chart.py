"""Draws `docs/images/flux-step.svg` from the rows that `run.py step_flux` kept."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any
from xml.sax.saxutils import escape

HERE = Path(__file__).resolve().parent
LABELS = {
    "w8a8": "W8A8",
    "w8a8+lora32": "W8A8 with a rank-32 LoRA",
    "bf16": "bf16",
    "bf16+compile": "bf16, compiled",
    "stock_int8": "ComfyUI's INT8",
    "stock_int8+compile": "ComfyUI's INT8, compiled",
    "stock_fp8": "ComfyUI's FP8",
    "stock_fp8+compile": "ComfyUI's FP8, compiled",
}
WIDTH, LEFT, BARS, TOP, PITCH = 720, 200, 400, 56, 30


def draw(result: dict[str, Any]) -> str:
    rows = sorted((row for row in result["rows"] if row["variant"] in LABELS), key=lambda row: row["step_ms"])
    height = TOP + PITCH * len(rows) + 8
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{WIDTH}" height="{height}" font-family="sans-serif" '
        'font-size="13" fill="#222">',
        '<rect width="100%" height="100%" fill="#fff"/>',
        '<text x="12" y="22" font-size="15" font-weight="bold">One Flux.1 step at 1024x1024</text>',
        f'<text x="12" y="41" fill="#666">{escape(result["device"])}, random weights. Shorter is faster.</text>',
    ]
    for index, row in enumerate(rows):
        y, length = TOP + index * PITCH, round(BARS * row["step_ms"] / rows[-1]["step_ms"])
        colour = "#1f6feb" if row["variant"].startswith("w8a8") else "#a8b0b9"
        parts += [
            f'<text x="{LEFT - 8}" y="{y + 15}" text-anchor="end">{escape(LABELS[row["variant"]])}</text>',
            f'<rect x="{LEFT}" y="{y}" width="{length}" height="21" fill="{colour}"/>',
            f'<text x="{LEFT + length + 8}" y="{y + 15}">{row["step_ms"]:.0f} ms, {row["speedup"]:.2f}x</text>',
        ]
    return "\n".join([*parts, "</svg>\n"])


if __name__ == "__main__":
    chart = draw(json.loads((HERE / "results" / "step_flux.json").read_text("utf-8")))
    (HERE.parent / "docs" / "images" / "flux-step.svg").write_text(chart, "utf-8")
