#!/usr/bin/env python3
"""Draw the README's chart from the first table of docs/performance.md."""

from __future__ import annotations

from html import escape
from pathlib import Path

DOCS = Path(__file__).parent.parent / "docs"
LABELS, PER_LEAD, ROW, TOP = 400, 80, 22, 30


def leads() -> list[tuple[str, float]]:
    """Each row's job and peer, and its lead."""
    page = (DOCS / "performance.md").read_text(encoding="utf-8")
    table = next(block for block in page.split("\n\n") if block.startswith("|"))
    rows = ([cell.strip() for cell in line.split("|")[1:-1]] for line in table.splitlines()[2:])
    return [(f"{job} ({peer})", float(lead)) for job, peer, *_, lead in rows]


def chart(rows: list[tuple[str, float]]) -> str:
    width = round(LABELS + PER_LEAD * max(lead for _, lead in rows) + 50)
    height, tie = TOP + ROW * len(rows) + 8, LABELS + PER_LEAD
    shapes = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}" '
        'font-family="sans-serif" font-size="13">',
        '<rect width="100%" height="100%" fill="white"/>',
        f'<text x="{tie}" y="18" text-anchor="middle">the fastest peer</text>',
    ]
    for index, (label, lead) in enumerate(rows):
        top, length = TOP + ROW * index, round(PER_LEAD * lead)
        shapes += [
            f'<text x="{LABELS - 8}" y="{top + 13}" text-anchor="end">{escape(label)}</text>',
            f'<rect x="{LABELS}" y="{top}" width="{length}" height="16" fill="#2a7ab0"/>',
            f'<text x="{LABELS + length + 6}" y="{top + 13}">{lead:.1f}&#215;</text>',
        ]
    shapes.append(f'<path d="M{tie} {TOP - 6}V{height - 6}" stroke="black"/>')
    return "\n".join([*shapes, "</svg>", ""])


if __name__ == "__main__":
    (DOCS / "leads.svg").write_text(chart(leads()), encoding="utf-8")
