"""A bar chart of speed ratios, as a small SVG file that reads well in a diff."""

from collections.abc import Mapping, Sequence
from xml.sax.saxutils import escape

_COLOURS = ("#1f6feb", "#0b3d91", "#9aa4b2")
_WIDTH, _LEFT, _RIGHT, _TOP = 720, 120, 50, 58
_BAR, _GAP, _HEADING = 9, 7, 22

Speeds = Mapping[str, float]  # by series


def bars(title: str, series: Sequence[str], sections: Mapping[str, Mapping[str, Speeds]]) -> str:
    """Under each section's heading, a cluster of bars for each of its models. A line marks 1."""
    clusters = [speeds for models in sections.values() for speeds in models.values()]
    scale = (_WIDTH - _LEFT - _RIGHT) / max([1.0, *(max(each.values()) for each in clusters)])
    colours = dict(zip(series, _COLOURS, strict=True))
    parts, left, top = [_text(10, 22, title, size=15)], _LEFT, _TOP
    for label, colour in colours.items():
        parts += [_rect(left, 37, _BAR, _BAR, colour), _text(left + 15, 46, label)]
        left += 45 + 6 * len(label)
    for heading, models in sections.items():
        if models:
            parts.append(_text(10, top + 14, heading, size=14))
            top += _HEADING
        for model, speeds in models.items():
            parts.append(_text(_LEFT - 8, top + len(speeds) * _BAR / 2 + 3, model, 11, "end"))
            for label, speed in speeds.items():
                parts.append(_rect(_LEFT, top, speed * scale, _BAR - 1, colours[label]))
                parts.append(_text(_LEFT + speed * scale + 4, top + 8, f"{speed:.2f}", size=9))
                top += _BAR
            top += _GAP
    parts.append(_rect(_LEFT + scale, _TOP, 1, top - _TOP, "#d1242f"))
    parts.append(_text(_LEFT + scale, top + 14, "ORT = 1", anchor="middle"))
    size = f'width="{_WIDTH}" height="{top + 24}"'
    opening = f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif">'
    return "\n".join([opening, f'<rect {size} fill="white"/>', *parts, "</svg>\n"])


def _rect(x: float, y: float, width: float, height: float, colour: str) -> str:
    return f'<rect x="{x:.0f}" y="{y:.0f}" width="{width:.0f}" height="{height}" fill="{colour}"/>'


def _text(x: float, y: float, text: str, size: int = 12, anchor: str = "start") -> str:
    style = f'font-size="{size}" text-anchor="{anchor}"'
    return f'<text x="{x:.0f}" y="{y:.0f}" {style}>{escape(text)}</text>'
