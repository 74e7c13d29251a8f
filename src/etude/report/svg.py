"""Line charts with bands, as one SVG file that needs no script and no style sheet."""

import itertools
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple
from xml.etree.ElementTree import Element, SubElement, tostring

from etude.core.sequences import batched
from etude.report.tabular import one_line

COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#000000", "#999999")
"""Okabe and Ito's, which colour-blind readers can tell apart, with grey for their yellow."""
_ACROSS = 3
_WIDTH, _HEIGHT, _LINE = 340, 240, 18
_LEFT, _RIGHT, _TOP, _BOTTOM = 52, 18, 28, 44


class Point(NamedTuple):
    step: float
    mean: float
    low: float
    high: float


class Chart(NamedTuple):
    title: str
    lines: Mapping[str, Sequence[Point]]


class Section(NamedTuple):
    """Charts that share a legend."""

    title: str
    names: Sequence[str]
    """The lines' names, one for each of `COLOURS` at most."""
    charts: Sequence[Chart]


def draw(sections: Sequence[Section], note: str) -> str:
    root = Element("svg", {"xmlns": "http://www.w3.org/2000/svg", "font-family": "sans-serif", "font-size": "12"})
    _add(root, "rect", width="100%", height="100%", fill="white")
    top = 0
    for section in sections:
        colours = dict(zip(section.names, COLOURS, strict=False))
        if section.title:
            _text(root, section.title, 8, top := top + _LINE + 6, font_size=14, font_weight="bold")
        for row in batched(section.charts, _ACROSS):
            for place, chart in enumerate(row):
                _chart(_add(root, "g", transform=f"translate({place * _WIDTH} {top})"), chart, colours)
            top += _HEIGHT
        for name, colour in colours.items():
            _add(root, "rect", x=_LEFT, y=top + 6, width=18, height=4, fill=colour)
            _text(root, name, _LEFT + 24, (top := top + _LINE) - 6)
    _text(root, note, _LEFT, top + _LINE, fill="#555")
    width, height = _WIDTH * max(2, min(_ACROSS, max(len(section.charts) for section in sections))), top + 2 * _LINE
    root.attrib |= {"width": str(width), "height": str(height), "viewBox": f"0 0 {width} {height}"}
    return tostring(root, encoding="unicode") + "\n"


def _chart(parent: Element, chart: Chart, colours: Mapping[str, str]) -> None:
    points = list(itertools.chain(*chart.lines.values()))
    steps = _ticks(0, max(point.step for point in points), least_gap=1)
    values = _ticks(min(point.low for point in points), max(point.high for point in points))
    right, bottom = _WIDTH - _RIGHT, _HEIGHT - _BOTTOM

    def x(step: float) -> float:
        return round(_LEFT + (right - _LEFT) * step / steps[-1], 1)

    def y(value: float) -> float:
        return round(bottom - (bottom - _TOP) * (value - values[0]) / (values[-1] - values[0]), 1)

    def path(pairs: Iterable[tuple[float, float]]) -> str:
        return " ".join(f"{x(step)},{y(value)}" for step, value in pairs)

    _text(parent, chart.title, _LEFT, _TOP - 10, font_weight="bold")
    _text(parent, "step", (_LEFT + right) / 2, bottom + 32, text_anchor="middle")
    for step in steps:
        _text(parent, f"{step:g}", x(step), bottom + 16, text_anchor="middle")
    for value in values:
        _add(parent, "line", x1=_LEFT, x2=right, y1=y(value), y2=y(value), stroke="#ddd")
        _text(parent, f"{value:g}", _LEFT - 6, y(value) + 4, text_anchor="end")
    for name, line in chart.lines.items():
        colour = colours[name]
        band = [*((point.step, point.high) for point in line), *((point.step, point.low) for point in line[::-1])]
        _add(parent, "polygon", points=path(band), fill=colour, fill_opacity=0.15)
        _add(parent, "polyline", points=path(point[:2] for point in line), fill="none", stroke=colour, stroke_width=1.5)
        if len(line) == 1:
            _add(parent, "circle", cx=x(line[0].step), cy=y(line[0].mean), r=3, fill=colour)


def _ticks(low: float, high: float, least_gap: float = 0) -> list[float]:
    """Two to seven round values that span `low` to `high`."""
    wanted = max((high - low) / 5, abs(high) / 1e4, least_gap) or 1
    power = 10.0 ** math.floor(math.log10(wanted))
    gap = next(power * factor for factor in (1, 2, 5, 10, 20) if power * factor >= wanted)
    first = math.floor(low / gap)
    return [number * gap for number in range(first, max(math.ceil(high / gap), first + 1) + 1)]


def _add(parent: Element, tag: str, **attributes: str | float) -> Element:
    return SubElement(parent, tag, {key.replace("_", "-"): str(value) for key, value in attributes.items()})


def _text(parent: Element, text: str, x: float, y: float, **style: str | float) -> None:
    _add(parent, "text", x=x, y=y, **style).text = one_line(text)
