"""A small SVG with one panel of bars for each comparison."""

from html import escape

from ..contenders import Ckpt
from ..results import Outcome, Row
from .text import number

_PANEL, _LABELS, _BARS = 450, 135, 240
_MARGIN, _HEADING, _LINE = 16, 42, 20
_STYLE = (
    "text{font:12px sans-serif;fill:#222}.title{font-weight:bold;font-size:13px}"
    ".note{fill:#666;font-size:11px}.name{text-anchor:end}path{stroke:#222}"
)


def svg(outcomes: list[Outcome]) -> str:
    rows = [row for outcome in outcomes for row in outcome.rows if row.charted]
    parts, top = [], _MARGIN
    for first in range(0, len(rows), 2):
        pair = rows[first : first + 2]
        for column, row in enumerate(pair):
            place = f"translate({_MARGIN + column * _PANEL} {top})"
            parts += [f'<g transform="{place}">', *_panel(row), "</g>"]
        top += _HEADING + _LINE * max(len(row.samples) + len(row.skipped) for row in pair) + _MARGIN
    width, height = 2 * (_PANEL + _MARGIN), top + _MARGIN
    return "\n".join(
        [
            f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}" '
            f'viewBox="0 0 {width} {height}"><style>{_STYLE}</style>',
            '<rect width="100%" height="100%" fill="#fff"/>',
            *parts,
            _text(_MARGIN, top + 4, "Bars are medians. Lines span all the rounds.", "note"),
            "</svg>\n",
        ]
    )


def _panel(row: Row) -> list[str]:
    note = "seconds; shorter is better" if row.unit == "s" else f"{row.unit}; longer is better"
    parts = [_text(0, 13, row.title, "title"), _text(0, 29, note, "note")]
    scale = _BARS / (max(map(max, row.samples.values())) or 1)
    for line, name in enumerate([*row.samples, *row.skipped]):
        middle = _HEADING + line * _LINE + 4
        parts.append(_text(_LABELS - 8, middle + 4, name, "name"))
        if name in row.skipped:
            parts.append(_text(_LABELS, middle + 4, "skipped", "note"))
            continue
        median, samples = row.median(name), row.samples[name]
        low, high = (_LABELS + round(pick(samples) * scale) for pick in (min, max))
        colour = "#2b7bd0" if name.startswith(Ckpt.name) else "#bcc2c9"
        parts += [
            f'<rect x="{_LABELS}" y="{middle - 7}" width="{median * scale:.0f}" height="14" '
            f'fill="{colour}"/><path d="M{low} {middle}H{high}"/>',
            _text(high + 6, middle + 4, number(median), "value"),
        ]
    return parts


def _text(x: int, y: int, text: str, kind: str) -> str:
    return f'<text x="{x}" y="{y}" class="{kind}">{escape(text)}</text>'
