"""A comparison as one picture: both results, their difference, and a chart of error by layer."""

from __future__ import annotations

import math

import numpy as np
import torch
from PIL import Image, ImageDraw, ImageFont
from torch import Tensor

from .result import Comparison

_SHOWN = 4  # of a batch or a video
_PANEL, _MARGIN, _CAPTION, _CHART, _AXIS = 512, 24, 62, 220, 64
_WIDTH = 3 * _PANEL + 4 * _MARGIN
_INK, _FAINT, _GRID = "#1a1a1a", "#5f6368", "#dadce0"
_COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9")  # told apart with any colour vision


def _panel(pictures: Tensor, labels: list[str]) -> Image.Image:
    """[count, height, width, 3] as a grid, `_PANEL` wide and at most twice as high."""
    columns = math.ceil(math.sqrt(len(pictures)))
    rows, width = math.ceil(len(pictures) / columns), _PANEL // columns
    height = min(max(width * pictures.shape[1] // pictures.shape[2], width // 4), 2 * width)
    resample = Image.Resampling.NEAREST if pictures.shape[2] * 4 <= width else Image.Resampling.LANCZOS
    panel = Image.new("RGB", (_PANEL, rows * height), "white")
    for index, picture in enumerate(pictures.nan_to_num().clamp(0, 1).mul(255).round().byte()):
        tile = Image.fromarray(picture.numpy()).resize((width, height), resample)
        if len(pictures) > 1:
            font = ImageFont.load_default(14)
            ImageDraw.Draw(tile).text((6, 4), labels[index], "white", font, stroke_width=2, stroke_fill=_INK)
        panel.paste(tile, (index % columns * width, index // columns * height))
    return panel


def _gain(difference: Tensor) -> int:
    """A power of two that brings all but the brightest thousandth of the difference into view."""
    values = difference.nan_to_num().flatten()
    bright = float(values.kthvalue(max(int(len(values) * 0.999), 1)).values)
    return 2 ** min(max(int(-math.log2(bright)), 0), 6) if bright else 1


def _text(pen: ImageDraw.ImageDraw, x: float, y: float, text: str, size: int, colour: str, anchor: str = "la") -> float:
    """Returns the width that the text took."""
    font = ImageFont.load_default(size)
    pen.text((x, y), text, colour, font, anchor)
    return pen.textlength(text, font)


def _chart(pen: ImageDraw.ImageDraw, result: Comparison, top: int) -> None:
    _text(pen, _MARGIN, top, "Error by layer", 22, _INK)
    if not result.layers:
        _text(pen, _MARGIN, top + 30, "No linear layer that the models have in common differs.", 16, _FAINT)
        return
    worst = result.worst_layers[0]
    note = f"Each layer's own error, in running order. Worst: {worst.name}, {worst.error:.1%}"
    _text(pen, _MARGIN, top + 30, note, 16, _FAINT)
    left, right, bottom = _MARGIN + _AXIS, _WIDTH - _MARGIN, top + _CAPTION + 8 + _CHART

    def height(error: float) -> float:  # a fixed scale, 0.1% to 100%, so that two sheets can be compared
        return bottom - max(_CHART * (math.log10(min(max(error, 1e-3), 1)) + 3) / 3, 1)

    for error in (1e-3, 1e-2, 1e-1, 1.0):
        pen.line((left, height(error), right, height(error)), _GRID)
        _text(pen, left - 10, height(error), f"{error * 100:g}%", 16, _FAINT, "rm")
    kinds = sorted({layer.kind for layer in result.layers})
    colours = {kind: _COLOURS[index % len(_COLOURS)] for index, kind in enumerate(kinds)}
    pitch = (right - left) / len(result.layers)
    for index, layer in enumerate(result.layers):
        x = left + index * pitch
        pen.rectangle((x, height(layer.error), x + max(pitch * 0.8 - 1, 0), bottom), colours[layer.kind])
    _text(pen, left, bottom + 6, result.layers[0].name, 14, _FAINT)
    _text(pen, right, bottom + 6, result.layers[-1].name, 14, _FAINT, "ra")
    x = right
    for kind in reversed(kinds):
        x -= _text(pen, x, top + 14, kind, 16, _INK, "rm") + 22
        pen.rectangle((x, top + 7, x + 14, top + 21), colours[kind])
        x -= 20


def draw(result: Comparison) -> Tensor:
    """A ComfyUI IMAGE: float32 [1, height, width, 3]."""
    count = len(result.reference.pictures)
    shown = torch.linspace(0, count - 1, min(count, _SHOWN)).round().long()
    reference, candidate = result.reference.pictures[shown], result.candidate.pictures[shown]
    difference = (candidate - reference).abs()
    gain, preview = _gain(difference), "" if result.decoded else " (latent preview)"
    labels = [f"{index + 1} of {count}" for index in shown.tolist()]
    times = f" (times {gain})" if gain > 1 else ""
    closeness = result.closeness if math.isfinite(result.latent_snr) else ""
    columns = (
        (f"Reference{preview}", result.reference.figures, _panel(reference, labels)),
        (f"Candidate{preview}", result.candidate.figures, _panel(candidate, labels)),
        (f"Difference{times}: {result.verdict[0]}", closeness, _panel(difference * gain, labels)),
    )
    chart_top = 2 * _MARGIN + _CAPTION + columns[0][2].height
    height = chart_top + _CAPTION + (_CHART + 32 if result.layers else 0) + _MARGIN
    sheet = Image.new("RGB", (_WIDTH, height), "white")
    pen = ImageDraw.Draw(sheet)
    for index, (title, figures, panel) in enumerate(columns):
        left = _MARGIN + index * (_PANEL + _MARGIN)
        _text(pen, left, _MARGIN, title, 22, _INK)
        _text(pen, left, _MARGIN + 30, figures, 16, _FAINT)
        sheet.paste(panel, (left, _MARGIN + _CAPTION))
    _chart(pen, result, chart_top)
    return torch.from_numpy(np.array(sheet))[None].float() / 255
