"""A diagram for the terminal."""

import itertools
import shutil
import textwrap
from collections.abc import Iterator, Sequence

from mpiad.diagrams.shapes import HEADINGS, Mark, Panel, Reason, printable

_GAP = "  "
_BETWEEN = "  ||  "
_NARROWEST_REASON = 40


def render(ranks: Sequence[int], panels: Sequence[Panel], reasons: Sequence[Reason]) -> str:
    """The panels, side by side if they fit, and then the table."""
    width = shutil.get_terminal_size((120, 0)).columns
    paragraphs = [_panel(ranks, panel, width) for panel in panels]
    widths = [max(map(len, paragraph)) for paragraph in paragraphs]
    if sum(widths) + len(_BETWEEN) <= width:
        rows = itertools.zip_longest(*paragraphs, fillvalue="")
        paragraphs = [[_BETWEEN.join(map(str.ljust, row, widths)) for row in rows]]
    if reasons:
        paragraphs.append(list(_table(reasons, width)))
    return "\n\n".join("\n".join(line.rstrip() for line in paragraph) for paragraph in paragraphs)


def _panel(ranks: Sequence[int], panel: Panel, width: int) -> list[str]:
    """The lines of one sweep. Ranks from the middle are left out until the rest fit."""
    if not panel.marks:
        return [panel.sweep.capitalize(), *panel.notes]
    columns = {rank: [f"rank {rank}", *["|"] * panel.rows] for rank in ranks}
    for mark in panel.marks:
        for row, cell in _cells(mark).items():
            columns[mark.rank][1 + row] = cell
    widths = {rank: max(map(len, column)) for rank, column in columns.items()}
    margin = max((fold.depth + 1 for fold in panel.folds), default=0)
    shown = list(ranks)
    notes = list(panel.notes)
    while len(shown) > 2 and 2 * margin + sum(widths[rank] + len(_GAP) for rank in shown) > width:
        del shown[(len(shown) + 1) // 2]
    if len(shown) < len(ranks):
        notes.append(f"{len(ranks) - len(shown)} more ranks do not fit. A picture has them all.")
    lines = [
        _GAP.join(columns[rank][row].ljust(widths[rank]) for rank in shown)
        for row in range(1 + panel.rows)
    ]
    edges = [["  "] * margin for _ in lines]
    for fold in panel.folds:
        lines[1 + fold.top] = fold.heading
        for row in range(fold.top, fold.bottom + 1):
            edges[1 + row][fold.depth] = {fold.bottom: "\\ ", fold.top: "/ "}.get(row, "| ")
    return [
        panel.sweep.capitalize(),
        *("".join(edge) + line for edge, line in zip(edges, lines)),
        *notes,
    ]


def _cells(mark: Mark) -> dict[int, str]:
    """The text of a call by row: what it posts at its top, and what arrives at its bottom."""
    rows = {mark.top: [f"{mark.site.line}:", mark.name, *filter(None, mark.sends)]}
    receives = mark.receives if len(mark.receives) < 2 else [f"<- {len(mark.receives)} messages"]
    rows.setdefault(mark.bottom, ["|"]).extend([*receives, *["STUCK"] * (mark.state == "stuck")])
    return {row: printable(" ".join(words)) for row, words in rows.items()}


def _table(reasons: Sequence[Reason], width: int) -> Iterator[str]:
    rows = [list(HEADINGS), *([printable(str(cell)) for cell in row] for row in reasons)]
    widths = [max(len(row[column]) for row in rows) + len(_GAP) for column in range(3)]
    for *cells, reason in rows:
        start = "".join(map(str.ljust, cells, widths))
        room = max(width, len(start) + _NARROWEST_REASON)
        yield from textwrap.wrap(
            reason, room, initial_indent=start, subsequent_indent=" " * len(start)
        )
