"""The demo's picture: both runs side by side, under their figures."""

import math
from dataclasses import dataclass

import numpy as np
from PIL import Image, ImageDraw, ImageFont

SHOWN = 4  # pictures a run; a video has many more
PANEL_WIDTH, MARGIN, LINE = 512, 20, 30


@dataclass(frozen=True)
class Run:
    title: str
    pictures: list[Image.Image]
    weight_bytes: int
    seconds: float

    @property
    def caption(self) -> str:
        size = self.weight_bytes
        weights = f"{size / 1e9:.2f} GB" if size >= 1e9 else f"{size / 1e6:.2f} MB"
        return f"{self.title}: {weights} of weights, {self.seconds:.2f} s"


def psnr(reference: Run, candidate: Run) -> float:
    """In dB, over every pixel of every picture."""
    squared = count = 0.0
    for first, second in zip(reference.pictures, candidate.pictures, strict=True):
        difference = np.asarray(first, np.float32) - np.asarray(second, np.float32)
        squared += float(np.square(difference).sum(dtype=np.float64))
        count += difference.size
    return 10 * math.log10(255**2 * count / squared) if squared else math.inf


def draw(runs: list[Run], footer: str) -> Image.Image:
    panels = [_panel(run.pictures) for run in runs]
    size = (MARGIN + len(runs) * (PANEL_WIDTH + MARGIN), panels[0].height + 2 * (LINE + MARGIN))
    sheet = Image.new("RGB", size, "white")
    pen, font = ImageDraw.Draw(sheet), ImageFont.load_default(20)
    for column, (run, panel) in enumerate(zip(runs, panels, strict=True)):
        left = MARGIN + column * (PANEL_WIDTH + MARGIN)
        pen.text((left, MARGIN), run.caption, "black", font)
        sheet.paste(panel, (left, MARGIN + LINE))
    pen.text((MARGIN, sheet.height - LINE - MARGIN // 4), footer, "black", font)
    return sheet


def _panel(pictures: list[Image.Image]) -> Image.Image:
    shown = pictures[:: math.ceil(len(pictures) / SHOWN)]
    columns = math.ceil(math.sqrt(len(shown)))
    width = PANEL_WIDTH // columns
    height = max(1, width * shown[0].height // shown[0].width)
    panel = Image.new("RGB", (PANEL_WIDTH, height * math.ceil(len(shown) / columns)), "white")
    for index, picture in enumerate(shown):
        panel.paste(picture.resize((width, height)), (index % columns * width, index // columns * height))
    return panel
