"""A bar chart of speed ratios, as a small SVG file that reads well in a diff."""

from collections.abc import Mapping
from xml.sax.saxutils import escape

_COLOURS = ("#1f6feb", "#9aa4b2", "#0b3d91", "#5c6570")
_WIDTH, _LEFT, _RIGHT, _TOP = 720, 110, 50, 64
_BAR, _GAP = 10, 10


def bars(title: str, series: Mapping[str, Mapping[str, float]]) -> str:
    """One group of bars for each key of the inner mappings, and a line at 1."""
    groups = list(dict.fromkeys(group for values in series.values() for group in values))
    largest = max(1.0, *(value for values in series.values() for value in values.values()))
    scale = (_WIDTH - _LEFT - _RIGHT) / largest
    pitch = len(series) * _BAR + _GAP
    bottom = _TOP + len(groups) * pitch
    parts = [_text(10, 22, title, size=15)]
    for row, group in enumerate(groups):
        parts.append(_text(_LEFT - 8, _TOP + (row + 0.5) * pitch, group, anchor="end"))
    for index, (label, values) in enumerate(series.items()):
        colour, legend = _COLOURS[index % len(_COLOURS)], _LEFT + 150 * index
        parts += [_rect(legend, 37, _BAR, _BAR, colour), _text(legend + 15, 46, label)]
        for group, value in values.items():
            top = _TOP + groups.index(group) * pitch + index * _BAR
            parts.append(_rect(_LEFT, top, value * scale, _BAR - 1, colour))
            parts.append(_text(_LEFT + value * scale + 4, top + 8, f"{value:.2f}", size=9))
    parts.append(_rect(_LEFT + scale, _TOP - 6, 1, bottom - _TOP + 6, "#d1242f"))
    parts.append(_text(_LEFT + scale, bottom + 14, "ORT = 1", anchor="middle"))
    size = f'width="{_WIDTH}" height="{bottom + 24}"'
    opening = f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif">'
    return "\n".join([opening, f'<rect {size} fill="white"/>', *parts, "</svg>\n"])


def _rect(x: float, y: float, width: float, height: float, colour: str) -> str:
    return f'<rect x="{x:.0f}" y="{y:.0f}" width="{width:.0f}" height="{height}" fill="{colour}"/>'


def _text(x: float, y: float, text: str, size: int = 12, anchor: str = "start") -> str:
    style = f'font-size="{size}" text-anchor="{anchor}"'
    return f'<text x="{x:.0f}" y="{y:.0f}" {style}>{escape(text)}</text>'
