"""Curves, laid out as coordinates for the page's SVG."""

import math
from dataclasses import dataclass, field
from statistics import fmean
from typing import NamedTuple

WIDTH, HEIGHT = 560, 300
LEFT, RIGHT, TOP, BOTTOM = 62, 535, 14, 268
MOST_POINTS = 400
Point = tuple[float, float]


class Curve(NamedTuple):
    points: list[Point]
    run: int
    style: str  # A class in the page.


class Marker(NamedTuple):
    step: float
    value: float | None  # With none, the mark is a line across the chart.
    run: int
    style: str
    title: str


@dataclass
class Chart:
    title: str
    curves: list[Curve] = field(default_factory=list)
    marks: list[Marker] = field(default_factory=list)

    def add(self, points: list[Point], run: int, style: str = "line") -> None:
        """A long curve is drawn through the means of its neighbouring points."""
        size = math.ceil(len(points) / MOST_POINTS)
        if points:
            groups = (points[start : start + size] for start in range(0, len(points), size))
            means = [(fmean(x for x, _ in group), fmean(y for _, y in group)) for group in groups]
            self.curves.append(Curve(means, run, style))

    def axes(self) -> tuple["Axis", "Axis"]:
        points = [point for curve in self.curves for point in curve.points]
        steps = [x for x, _ in points] + [mark.step for mark in self.marks]
        values = [y for _, y in points]
        return Axis(0, max(*steps, 1), LEFT, RIGHT, 1), Axis(min(values), max(values), BOTTOM, TOP)


class Axis:
    def __init__(self, low: float, high: float, start: int, end: int, least: float = 0) -> None:
        flat = math.isclose(low, high)  # The means of a constant differ by rounding.
        rough = max((abs(high) if flat else high - low) / 5 or 1, least)
        power = 10 ** math.floor(math.log10(rough))
        gap = next(factor * power for factor in (1, 2, 5, 10) if factor * power >= rough)
        first = math.floor(low / gap)
        self.ticks = [gap * i for i in range(first, max(math.ceil(high / gap), first + 1) + 1)]
        self.start, self.end = start, end

    def __call__(self, value: float) -> float:
        share = (value - self.ticks[0]) / (self.ticks[-1] - self.ticks[0])
        return round(self.start + share * (self.end - self.start), 1)


def label(value: float) -> str:
    for size, suffix in ((1e6, "M"), (1e3, "k")):
        if abs(value) >= size:
            return f"{value / size:g}{suffix}"
    return f"{value:.5g}"
