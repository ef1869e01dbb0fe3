"""Draws the chart of docs/reference/performance.md from its table of peers: `python -m benchmarks.chart`."""

from __future__ import annotations

import math
import re
from html import escape

from benchmarks.stack import ROOT

PAGE, CHART = ROOT / "docs/reference/performance.md", ROOT / "docs/reference/performance.svg"
# The rows to draw, by how they begin.
_PANELS = {
    "lock or suspend": "Time to suspend a job, ms (less is better)",
    "submit to": "Submit to start, ms (less is better)",
    "an array": "Jobs a second (more is better)",
}
_WIDTH, _LABELS, _BARS, _ROW = 640, 140, 430, 20


def _rows(page: str) -> dict[str, dict[str, str]]:
    table = page.partition("## Beside the peers")[2].partition("\n## ")[0]
    head, _, *rows = (
        [cell.strip() for cell in line.split("|")[2:-1]] for line in re.findall(r"(?m)^\|.*", table)
    )
    return {
        row[0]: {name: cell.split()[0] for name, cell in zip(head[1:], row[1:], strict=True) if cell}
        for row in rows
    }


def _panel(title: str, figures: dict[str, str], top: int) -> list[str]:
    values = {name: float(text.replace(",", "")) for name, text in figures.items()}
    low, high = math.ceil(math.log10(min(values.values()))) - 1, math.ceil(math.log10(max(values.values())))
    bottom = top + _ROW * (len(values) + 1)

    def length(value: float) -> int:
        return round(_BARS * (math.log10(value) - low) / (high - low))

    shapes = [f'<text x="10" y="{top + 8}" font-weight="bold">{escape(title)}</text>']
    for power in range(low, high + 1):
        x = _LABELS + length(10.0**power)
        shapes.append(f'<path d="M{x} {top + _ROW - 4}V{bottom}" stroke="#ddd"/>')
        shapes.append(
            f'<text x="{x}" y="{bottom + 13}" text-anchor="middle" fill="#666">{10.0**power:,g}</text>'
        )
    for row, (name, value) in enumerate(values.items(), 1):
        y, colour = top + _ROW * row, "#1f6feb" if name == "rmgr" else "#9aa4af"
        shapes.append(f'<text x="{_LABELS - 8}" y="{y + 11}" text-anchor="end">{escape(name)}</text>')
        shapes.append(f'<rect x="{_LABELS}" y="{y}" width="{length(value)}" height="14" fill="{colour}"/>')
        shapes.append(f'<text x="{_LABELS + length(value) + 5}" y="{y + 11}">{figures[name]}</text>')
    return shapes


def draw(page: str) -> str:
    rows, shapes, top = _rows(page), [], 16
    for start, title in _PANELS.items():
        figures = next(found for name, found in rows.items() if name.startswith(start))
        shapes += _panel(title, figures, top)
        top += _ROW * (len(figures) + 3)
    size = f'width="{_WIDTH}" height="{top - 10}"'
    head = f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="12">'
    return "\n".join([head, '<rect width="100%" height="100%" fill="#fff"/>', *shapes, "</svg>\n"])


if __name__ == "__main__":
    CHART.write_text(draw(PAGE.read_text()))
