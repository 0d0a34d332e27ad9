"""Draws the demo model's training pictures: four subjects, in random places, sizes and colours."""

import math

import torch

SIZE = 64

Colour = tuple[float, float, float]


class Canvas:
    """A batch of pictures. Coordinates run from -1 to 1 with y down, about a random centre and scale.

    A shape is a signed distance [B, 1, SIZE, SIZE], negative inside, which gives smooth edges.
    """

    def __init__(self, count: int, device: torch.device) -> None:
        self.count, self.device = count, device
        axis = torch.linspace(-1, 1, SIZE, device=device)
        self.scale = self.between(0.8, 1.1)
        self.x = (axis.view(1, SIZE) - self.between(-0.25, 0.25)) / self.scale
        self.y = (axis.view(SIZE, 1) - self.between(-0.12, 0.12)) / self.scale
        self.pixels = torch.zeros(count, 3, SIZE, SIZE, device=device)

    def between(self, low: float, high: float) -> torch.Tensor:
        return low + (high - low) * torch.rand(self.count, 1, 1, 1, device=self.device)

    def colour(self, rgb: Colour) -> torch.Tensor:
        return torch.tensor(rgb, device=self.device).view(1, 3, 1, 1)

    def blend(self, first: Colour, second: Colour) -> torch.Tensor:
        """A random colour between two, for each picture."""
        return torch.lerp(self.colour(first), self.colour(second), self.between(0, 1))

    def disc(self, x: float, y: float, radius: float) -> torch.Tensor:
        return torch.hypot(self.x - x, self.y - y) - radius

    def polygon(self, *corners: tuple[float, float]) -> torch.Tensor:
        """A convex polygon, its corners clockwise on the screen."""
        distance = torch.tensor(-math.inf, device=self.device)
        for (x0, y0), (x1, y1) in zip(corners, corners[1:] + corners[:1], strict=True):
            outside = ((self.x - x0) * (y1 - y0) - (self.y - y0) * (x1 - x0)) / math.hypot(x1 - x0, y1 - y0)
            distance = torch.maximum(distance, outside)
        return distance

    def box(self, left: float, top: float, right: float, bottom: float) -> torch.Tensor:
        return self.polygon((left, top), (right, top), (right, bottom), (left, bottom))

    def fill(self, shape: torch.Tensor, colour: Colour | torch.Tensor) -> None:
        cover = (0.5 - shape * self.scale * SIZE / 2).clamp(0, 1)
        paint = self.colour(colour) if isinstance(colour, tuple) else colour
        self.pixels = self.pixels + cover * (paint - self.pixels)


def draw(subject: str, count: int, device: torch.device) -> torch.Tensor:
    """RGB pictures in -1..1, [count, 3, SIZE, SIZE]."""
    canvas = Canvas(count, device)
    {"house": _house, "sailboat": _sailboat, "tree": _tree, "face": _face}[subject](canvas)
    return canvas.pixels * 2 - 1


def _sky(c: Canvas) -> None:
    high, low = c.blend((0.2, 0.5, 0.95), (0.4, 0.35, 0.75)), c.blend((0.8, 0.92, 1.0), (1.0, 0.72, 0.5))
    c.pixels = c.pixels + high + (low - high) * ((c.y + 1) / 1.4).clamp(0, 1)


def _meadow(c: Canvas) -> None:
    _sky(c)
    c.fill(c.disc(0.62, -0.62, 0.16), (1.0, 0.9, 0.3))
    c.fill(0.4 + 0.1 * c.x**2 - c.y, c.blend((0.25, 0.62, 0.22), (0.6, 0.72, 0.25)))


def _house(c: Canvas) -> None:
    _meadow(c)
    c.fill(c.box(-0.45, -0.05, 0.45, 0.6), c.blend((1.0, 0.97, 0.9), (0.98, 0.8, 0.45)))
    c.fill(c.polygon((0, -0.58), (0.62, -0.03), (-0.62, -0.03)), c.blend((0.85, 0.18, 0.12), (0.35, 0.2, 0.2)))
    c.fill(c.box(-0.3, 0.18, -0.07, 0.6), (0.4, 0.22, 0.1))
    c.fill(c.box(0.08, 0.13, 0.33, 0.38), (0.2, 0.45, 0.8))


def _sailboat(c: Canvas) -> None:
    _sky(c)
    c.fill(0.3 - c.y, c.blend((0.05, 0.25, 0.6), (0.05, 0.52, 0.6)))
    c.fill(c.box(-0.025, -0.75, 0.025, 0.35), (0.25, 0.15, 0.1))
    c.fill(c.polygon((0.06, -0.72), (0.58, 0.2), (0.06, 0.2)), (1.0, 1.0, 1.0))
    c.fill(c.polygon((-0.06, -0.52), (-0.06, 0.2), (-0.5, 0.2)), c.blend((0.9, 0.15, 0.15), (1.0, 0.8, 0.15)))
    c.fill(c.polygon((-0.62, 0.3), (0.62, 0.3), (0.4, 0.58), (-0.4, 0.58)), (0.5, 0.25, 0.1))


def _tree(c: Canvas) -> None:
    _meadow(c)
    c.fill(c.box(-0.09, 0.0, 0.09, 0.68), (0.4, 0.24, 0.12))
    leaves = c.blend((0.05, 0.42, 0.15), (0.3, 0.55, 0.08))
    for x, y in ((0.0, -0.42), (-0.26, -0.1), (0.26, -0.1)):
        c.fill(c.disc(x, y, 0.33), leaves)
    for x, y in ((0.04, -0.48), (-0.3, -0.1), (0.27, -0.04)):
        c.fill(c.disc(x, y, 0.08), (0.92, 0.15, 0.12))


def _face(c: Canvas) -> None:
    c.pixels = c.pixels + c.blend((0.1, 0.55, 0.6), (0.55, 0.2, 0.6))
    c.fill(c.disc(0, 0, 0.68), c.blend((1.0, 0.88, 0.2), (1.0, 0.68, 0.2)))
    ink = (0.2, 0.1, 0.05)
    for x in (-0.24, 0.24):
        c.fill(c.disc(x, -0.2, 0.1), ink)
    c.fill(torch.maximum(c.disc(0, 0.06, 0.42), 0.14 - c.y), ink)
