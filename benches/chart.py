"""Draw docs/load.svg from the table of loads in docs/benchmarks.md, so that the two agree."""

import re
import sys
from pathlib import Path

DOCS = Path(__file__).resolve().parent.parent / "docs"
PATTERN = "`mmap`"
# Each with its column of the table.
PANELS = {"First load": 2, "From the disk cache": 4, "Once more": 5}
NAMES_WIDTH, PANEL_WIDTH, LONGEST_BAR, ROW_HEIGHT, TOP = 165, 235, 175, 26, 62


def rows_of(page: str) -> list[list[str]]:
    lines = (line.strip("|").split("|") for line in page.splitlines() if line.startswith("|"))
    rows = ([cell.strip() for cell in line] for line in lines)
    return [row for row in rows if row[0] == PATTERN and len(row) > max(PANELS.values())]


def text(x: float, y: float, words: str, style: str = "") -> str:
    return f'<text x="{x:.0f}" y="{y:.0f}"{style}>{words}</text>'


def draw(rows: list[list[str]]) -> str:
    width, height = NAMES_WIDTH + PANEL_WIDTH * len(PANELS), TOP + ROW_HEIGHT * len(rows) + 8
    bold = ' font-weight="bold"'
    shapes = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}"'
        ' font-family="sans-serif" font-size="13" fill="#222">',
        f'<rect width="{width}" height="{height}" fill="#fff"/>',
        text(10, 22, "Seconds to map and copy a model. Shorter is better.", bold),
    ]
    shapes += (text(10, TOP + ROW_HEIGHT * place + 14, row[1]) for place, row in enumerate(rows))
    times = {
        (panel, place): float(found[0])
        for panel, column in enumerate(PANELS.values())
        for place, row in enumerate(rows)
        if (found := re.match(r"[\d.]+", row[column]))
    }
    shapes += (
        text(NAMES_WIDTH + PANEL_WIDTH * panel, TOP - 10, title, bold)
        for panel, title in enumerate(PANELS)
    )
    for (panel, place), seconds in times.items():
        x, y = NAMES_WIDTH + PANEL_WIDTH * panel, TOP + ROW_HEIGHT * place
        length = LONGEST_BAR * seconds / max(times.values())
        colour = "#1f6feb" if rows[place][1].startswith("tierio") else "#9aa0a6"
        shapes.append(f'<rect x="{x}" y="{y}" width="{length:.1f}" height="18" fill="{colour}"/>')
        shapes.append(text(x + length + 5, y + 14, f"{seconds:.2f}"))
    return "\n".join([*shapes, "</svg>\n"])


def main() -> None:
    chart, path = draw(rows_of((DOCS / "benchmarks.md").read_text())), DOCS / "load.svg"
    if sys.argv[1:] != ["--check"]:
        path.write_text(chart)
    elif path.read_text() != chart:
        sys.exit(f"{path} is out of date; run `python -m benches.chart`")


if __name__ == "__main__":
    main()
