"""Line and bar charts as inline SVG. Colours and fonts come from the page's style sheet."""

import math
from collections.abc import Sequence
from html import escape

import numpy as np

from serrate.objectives.base import Bars, Line

_WIDTH, _HEIGHT = 340, 260
_LEFT, _RIGHT, _TOP, _BOTTOM = 50, 322, 10, 216
_MOST_POINTS = 400
_MOST_DOTS = 30
_NAMES, _NAME_LETTERS, _ROW = 140, 20, 20  # a bar chart's left margin, what fits in it, and a row


class _Axis:
    """Maps values to pixels, over a range that starts and ends on round ticks."""

    def __init__(
        self, values: Sequence[float], start: int, end: int, whole: bool = False, ticks: int = 5
    ) -> None:
        low, high = min(values), max(values)
        if high - low <= 1e-9 * abs(high):
            margin = abs(high) / 100 or 1
            low, high = low - margin, high + margin
        rough = max((high - low) / ticks, 1 if whole else 0)
        power = 10.0 ** math.floor(math.log10(rough))
        gap = next(power * size for size in (1, 2, 5, 10) if power * size >= rough)
        self.ticks = [gap * n for n in range(math.floor(low / gap), math.ceil(high / gap) + 1)]
        self.decimals = max(0, -math.floor(math.log10(gap)))
        self.start, self.end = start, end

    def __call__(self, value: float) -> float:
        share = (value - self.ticks[0]) / (self.ticks[-1] - self.ticks[0])
        return round(self.start + share * (self.end - self.start), 1)

    def label(self, tick: float) -> str:
        text = f"{tick:,.{self.decimals}f}"
        return text if len(text) <= 7 else f"{tick:.3g}"


def chart(
    title: str,
    x_title: str,
    lines: Sequence[Line],
    diagonal: bool = False,
    *,
    best_step: int | None = None,
) -> str:
    """A figure, or nothing if there is no point to draw. Without `diagonal`, x counts steps."""
    lines = [line for line in map(_drawable, lines) if line.x]
    if not lines:
        return ""
    xs, ys = [x for line in lines for x in line.x], [y for line in lines for y in line.y]
    across = _Axis([0, *xs, *ys] if diagonal else [0, *xs], _LEFT, _RIGHT, whole=not diagonal)
    up = _Axis([0, *xs, *ys] if diagonal else ys, _BOTTOM, _TOP)
    parts = [_text((_LEFT + _RIGHT) / 2, _HEIGHT - 6, x_title)]
    for tick in up.ticks:
        parts.append(_segment("grid", _LEFT, up(tick), _RIGHT, up(tick)))
        parts.append(_text(_LEFT - 8, up(tick) + 4, up.label(tick), "end"))
    parts += [_text(across(tick), _BOTTOM + 18, across.label(tick)) for tick in across.ticks]
    if diagonal:
        parts.append(_segment("guide", _LEFT, _BOTTOM, _RIGHT, _TOP))
    if best_step is not None:
        parts.append(_segment("guide", across(best_step), _BOTTOM, across(best_step), _TOP))
        parts.append(_text(across(best_step) - 5, _BOTTOM - 6, "kept", "end"))
    legend = []
    for number, line in enumerate(lines):
        colour = f"series{number % 6}"
        parts.append(f'<g class="{colour} {line.style}">{_marks(line, across, up)}</g>')
        legend.append(f'<span><i class="{colour} {line.style}"></i>{escape(line.name)}</span>')
    return _figure(title, "".join(legend), _HEIGHT, parts)


def bar_chart(figure: Bars) -> str:
    """A figure, or nothing if no bar has a value. A line over a bar is its 95% interval."""
    bars, origin = [bar for bar in figure.bars if math.isfinite(bar.value)], figure.origin
    if not bars:
        return ""
    spans = [[end for end in bar.interval or () if math.isfinite(end)] for bar in bars]
    # An interval far wider than most runs to the chart's edge, lest it flatten all the bars.
    widest = 3 * np.median([np.ptp(span) for span in spans if span] or [0])
    ends = [max(end, 0) for span in spans if span and np.ptp(span) <= widest for end in span]
    across = _Axis([origin, *(bar.value for bar in bars), *ends], _NAMES, _RIGHT, ticks=3)
    spans = [np.clip(span, across.ticks[0], across.ticks[-1]).tolist() for span in spans]
    bottom, parts = _ROW * len(bars) + 4, []
    for tick in across.ticks:
        parts.append(_segment("grid", across(tick), 0, across(tick), bottom))
        parts.append(_text(across(tick), bottom + 16, across.label(tick)))
    for row, ((name, value, _), span) in enumerate(zip(bars, spans, strict=True)):
        (left, right), y = sorted(map(across, (origin, value))), _ROW * row + 12
        short = name if len(name) <= _NAME_LETTERS else f"{name[:11]}…{name[-8:]}"
        parts += [
            f"<g><title>{escape(name)}: {value:.4g}</title>",
            _text(_NAMES - 8, y + 4, short, "end"),
            f'<rect class="series{int(value < origin)}" x="{left}" y="{y - 6}" height="12"',
            f' width="{max(right - left, 1):.1f}"/>',
            _segment("interval", across(span[0]), y, across(span[1]), y) if span else "",
            "</g>",
        ]
    return _figure(figure.title, escape(figure.x_title), bottom + 22, parts)


def _figure(title: str, legend: str, height: int, parts: Sequence[str]) -> str:
    return (
        f'<figure><figcaption>{escape(title)}</figcaption><p class="legend">{legend}</p>'
        f'<svg viewBox="0 0 {_WIDTH} {height}" role="img" aria-label="{escape(title)}">'
        f"{''.join(parts)}</svg></figure>"
    )


def _drawable(line: Line) -> Line:
    """Without gaps, and with neighbours averaged where a screen could not tell them apart."""
    points = np.array([line.x, line.y], dtype=np.float64)
    points = points[:, np.isfinite(points).all(axis=0)]
    if points.shape[1] > _MOST_POINTS:
        runs = np.array_split(points, _MOST_POINTS, axis=1)
        points = np.stack([run.mean(axis=1) for run in runs], axis=1)
    return line._replace(x=points[0].tolist(), y=points[1].tolist())


def _marks(line: Line, across: _Axis, up: _Axis) -> str:
    points = list(zip(line.x, line.y, strict=True))
    path = " ".join(f"{across(x)},{up(y)}" for x, y in points)
    dotted = line.style == "dotted" and len(points) <= _MOST_DOTS
    dots = [
        f'<circle cx="{across(x)}" cy="{up(y)}" r="3.5"><title>{x:,.6g}: {y:.5g}</title></circle>'
        for x, y in (points if dotted or len(points) == 1 else ())
    ]
    return f'<polyline points="{path}"/>{"".join(dots)}'


def _segment(kind: str, x1: float, y1: float, x2: float, y2: float) -> str:
    return f'<line class="{kind}" x1="{x1}" y1="{y1}" x2="{x2}" y2="{y2}"/>'


def _text(x: float, y: float, text: str, anchor: str = "middle") -> str:
    return f'<text x="{x}" y="{y:.1f}" text-anchor="{anchor}">{escape(text)}</text>'
