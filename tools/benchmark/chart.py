"""A bar chart, as SVG."""

from collections.abc import Sequence
from typing import NamedTuple
from xml.sax.saxutils import escape

_WIDTH, _LABELS, _BARS = 820, 370, 390
_TOP, _ROW = 62, 26
_MET, _MISSED = "#2166ac", "#e08214"


class Bar(NamedTuple):
    title: str
    ratio: float
    target: float


def draw(bars: Sequence[Bar]) -> str:
    scale = _BARS / max((max(bar.ratio, bar.target) for bar in bars), default=1)
    height = _TOP + _ROW * len(bars) + 10
    lines = [
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {_WIDTH} {height}" width="{_WIDTH}"'
        ' font-family="sans-serif" font-size="13" fill="#222">',
        f'<rect width="{_WIDTH}" height="{height}" fill="#fff"/>',
        '<text x="12" y="24" font-size="16" font-weight="bold">Times faster than the stock agent</text>',
        '<text x="12" y="44">Ratio of the medians. A black mark is the target; orange bars miss it.</text>',
    ]
    for number, bar in enumerate(bars):
        top, mark = _TOP + _ROW * number, _LABELS + bar.target * scale
        colour = _MET if bar.ratio >= bar.target else _MISSED
        end = _LABELS + max(bar.ratio, bar.target) * scale
        lines += [
            f'<text x="{_LABELS - 8}" y="{top + 14}" text-anchor="end">{escape(bar.title)}</text>',
            f'<rect x="{_LABELS}" y="{top + 1}" width="{bar.ratio * scale:.1f}" height="18"'
            f' fill="{colour}"/>',
            f'<rect x="{mark - 1:.1f}" y="{top - 1}" width="2" height="22"/>',
            f'<text x="{end + 7:.1f}" y="{top + 14}">{bar.ratio:.{int(bar.ratio < 100)}f}</text>',
        ]
    return "\n".join([*lines, "</svg>\n"])
