"""A diagram as a picture. It is built as a tree, so that all text in it is escaped."""

import math
import textwrap
from collections.abc import Mapping, Sequence
from xml.etree.ElementTree import Element, SubElement, tostring

from mpiad.diagrams.shapes import UNPAIRED, Connector, Fold, Mark, Panel, Point, printable
from mpiad.errors import Site

# In pixels.
_ROW = 34  # From one row to the next.
_TOP = 74  # Down to the first row.
_MARGIN = 44  # Across to the first rank.
_LETTER = 6.8  # The width that a letter is taken to have.
_MOST_SPELT_OUT = 6  # With more ranks, labels are short.
_NARROWEST = 300
_COLOURS = {
    "forward": "#0b5cad",
    "adjoint": "#b45309",
    "passive": "#8a919c",
    "stuck": "#c81e1e",
    "ink": "#1f2937",
}
_HALO = {
    "stroke": "white",
    "stroke-width": "3",
    "stroke-linejoin": "round",
    "paint-order": "stroke",
}
_LEGEND = "○ post", "● wait or blocking call", "grey: no adjoint"
# Where on an arrow its label may be.
_ALONG = 0.3, 0.7, 0.4, 0.6, 0.2, 0.8, 0.5, 0.25, 0.75, 0.35, 0.65


def render(
    ranks: Sequence[int], panels: Sequence[Panel], anchors: Mapping[Site, int] | None = None
) -> str:
    """The panels side by side. `anchors` are a page's numbers for the lines of the source."""
    font = {"font-family": "sans-serif", "font-size": "11"}
    root = Element("svg", {"xmlns": "http://www.w3.org/2000/svg", **font})
    _add(root, "rect", width="100%", height="100%", fill="white")
    left = bottom = 0.0
    for panel in panels:
        canvas = _Canvas(_add(root, "g", transform=f"translate({left:g})"), ranks, panel, anchors)
        left += canvas.width
        bottom = max(bottom, canvas.draw())
    legend = "\u2003".join([*_LEGEND, *["*: wildcard"] * (len(ranks) > _MOST_SPELT_OUT)])
    _add(root, "text", legend, x=12, y=bottom + 16, fill=_COLOURS["passive"])
    root.attrib |= {
        "width": f"{left:g}",
        "height": f"{bottom + 28:g}",
        "viewBox": f"0 0 {left:g} {bottom + 28:g}",
    }
    return tostring(root, encoding="unicode") + "\n"


def _add(parent: Element, tag: str, text: str = "", **attributes: object) -> Element:
    values = {
        k.replace("_", "-"): f"{v:g}" if isinstance(v, float) else str(v)
        for k, v in attributes.items()
    }
    element = SubElement(parent, tag, values)
    element.text = text
    return element


def _path(*points: tuple[float, float]) -> str:
    return " ".join(f"{x:.1f},{y:.1f}" for x, y in points)


def _covered(x: float, y: float, text: str) -> set[tuple[int, int]]:
    """The squares of 4 by 4 pixels that a text at this place covers."""
    columns = range(int(x // 4), int((x + len(text) * _LETTER) // 4))
    return {(column, row) for column in columns for row in range(int(y // 4) - 2, int(y // 4) + 1)}


class _Canvas:
    """Draws one panel into a group of the picture."""

    def __init__(
        self, group: Element, ranks: Sequence[int], panel: Panel, anchors: Mapping[Site, int] | None
    ) -> None:
        self._group = group
        self._panel = panel
        self._anchors = anchors
        self._is_short = len(ranks) > _MOST_SPELT_OUT
        self._taken: set[tuple[int, int]] = set()  # Small squares that hold text.
        self._places = {rank: place for place, rank in enumerate(ranks if panel.marks else ())}
        longest = max((len("".join(self._label(mark))) for mark in panel.marks), default=0)
        self._column = max(56 if self._is_short else 140, round(longest * _LETTER) + 16)
        self.width = max(_NARROWEST, _MARGIN + self._column * len(self._places) + 12)

    def draw(self) -> float:
        """Draw everything, and return how far down it reaches."""
        group, panel, ink = self._group, self._panel, _COLOURS["ink"]
        title = panel.sweep.capitalize()
        _add(group, "text", title, x=12, y=22, font_size=15, fill=_COLOURS[panel.sweep])
        has_cycle = any(link.kind == "cycle" for link in panel.links)  # Its arrows bend down.
        bottom = _TOP + _ROW * (panel.rows - 0.4 + 0.5 * has_cycle)
        for fold in sorted(panel.folds, key=lambda fold: fold.depth):
            self._fold(fold)
        for rank in self._places:
            x, _ = self._at((rank, 0))
            _add(group, "text", f"rank {rank}", x=x, y=46, text_anchor="middle", fill=ink)
            _add(group, "line", x1=x, y1=52, x2=x, y2=bottom, stroke="#c4c9d1")
        for mark in panel.marks:
            self._taken |= _covered(*self._label_at(mark), "".join(self._label(mark)))
        for link in panel.links:
            self._link(link)
        for mark in panel.marks:
            self._mark(mark)
        for note in panel.notes:
            for line in textwrap.wrap(note, int((self.width - 24) / _LETTER)):
                bottom += 16
                _add(group, "text", line, x=12, y=bottom, fill=ink)
        return bottom + 6

    def _at(self, point: Point) -> tuple[int, int]:
        return _MARGIN + self._column * self._places[point[0]], _TOP + _ROW * point[1]

    def _label(self, mark: Mark) -> tuple[str, str, str]:
        """The call, its line and its envelope."""
        if self._is_short:
            return mark.name + "*" * bool(mark.wildcards), "", ""
        envelope = mark.receives[:1] if mark.state == "stuck" else mark.wildcards
        return mark.name, f":{mark.site.line}", "".join(f" {words}" for words in envelope)

    def _label_at(self, mark: Mark) -> tuple[int, int]:
        """Where a call's label starts: clear of arrows, which leave and arrive going down."""
        x, y = self._at((mark.rank, mark.top))
        return x + 7, y + 12 if mark.waits and not mark.sends and mark.state != "stuck" else y - 5

    def _fold(self, fold: Fold) -> None:
        x, y = 8 + 6 * fold.depth, _TOP + _ROW * fold.top - 10
        size = {
            "width": self.width - 2 * x,
            "height": _ROW * (fold.bottom - fold.top) + 26 - 3 * fold.depth,
        }
        _add(self._group, "rect", "", x=x, y=y, rx=6, fill="#f5f7fa", stroke="#aab1bc", **size)
        style = {"font_weight": "bold", "fill": _COLOURS["ink"]}
        _add(self._group, "text", fold.heading, x=_MARGIN + 6, y=y + 16, **style)

    def _mark(self, mark: Mark) -> None:
        colour = _COLOURS[self._panel.sweep if mark.state == "active" else mark.state]
        x, top = self._at((mark.rank, mark.top))
        _, bottom = self._at((mark.rank, mark.bottom))
        group = _add(self._group, "g")
        title = " ".join([f"{mark.site}:", mark.name, *mark.sends, *mark.receives])
        _add(group, "title", printable(title))
        box = {"x": x - 4, "y": top - 4, "width": 8, "height": bottom - top + 8, "rx": 4}
        _add(group, "rect", "", **box, fill=colour if mark.waits else "white", stroke=colour)
        name, line, envelope = self._label(mark)
        ink = _COLOURS["ink"] if mark.state == "active" else colour
        x, y = self._label_at(mark)
        text = _add(group, "text", printable(name), x=x, y=y, fill=ink, **_HALO)
        _add(text, "tspan", line, fill=_COLOURS["passive"]).tail = envelope

    def _link(self, link: Connector) -> None:
        points = [self._at(point) for point in link.points]
        if link.kind == "request":
            (x, top), (_, bottom) = points
            bow = _path((x - 8 - min(14, (bottom - top) / 12), (top + bottom) / 2), (x, bottom))
            _add(self._group, "path", d=f"M{x},{top} Q{bow}", fill="none", stroke="#aab1bc")
            return
        is_passive = link.twin is None and link.kind != "cycle"
        if link.kind == "cycle":
            colour = _COLOURS["stuck"]
        else:
            colour = _COLOURS["passive" if is_passive else self._panel.sweep]
        group = _add(self._group, "g", fill=colour, stroke=colour)
        if self._anchors is not None:
            lines = [self._anchors[site] for site in link.sites if site in self._anchors]
            group.set("data-lines", " ".join(map(str, lines)))
            group.set("data-sweep", self._panel.sweep)
            if link.twin not in (None, UNPAIRED):
                group.set("data-twin", str(link.twin))
        _add(group, "title", printable(link.story))
        dashes = {"stroke-dasharray": "4 3"} if is_passive else {}
        if link.kind == "collective":
            style = {"fill": "none", "stroke_width": "3", "opacity": "0.55", **dashes}
            _add(group, "polyline", "", points=_path(*points), **style)
            x, y = points[0]
            self._caption(group, printable(link.label), [(x + 36, y + 9), (x + 96, y + 9)])
        else:
            self._arrow(group, link, points, dashes)

    def _arrow(
        self,
        group: Element,
        link: Connector,
        points: Sequence[tuple[int, int]],
        dashes: dict[str, str],
    ) -> None:
        """Draw a quadratic curve with a head and a label. A message to oneself bows out."""
        x0, y0 = points[0]
        if len(points) > 1:
            x1, y1 = points[1]
        else:  # No receive takes it, so it ends short of the next rank.
            x1 = x0 + self._column * 2 // 5 * (-1 if link.heads_left else 1)
            y1 = y0 + _ROW // 2
        bend_x = (x0 + x1) / 2 + (40 if x0 == x1 else 0)
        bend_y = (y0 + y1) / 2
        if link.kind == "cycle":  # The way back must not lie on the way there.
            bend_y = max(y0, y1) + (14 if x1 > x0 else 46)
        length = math.hypot(x1 - bend_x, y1 - bend_y)
        dx, dy = (x1 - bend_x) / length, (y1 - bend_y) / length
        tip = x1 - 5 * dx, y1 - 5 * dy
        x, y = x1 - 13 * dx, y1 - 13 * dy  # The base of the head.
        curve = f"M{x0},{y0} Q{_path((bend_x, bend_y), (x, y))}"
        _add(group, "path", "", d=curve, fill="none", **dashes)
        head = _path(tip, (x - 3 * dy, y + 3 * dx), (x + 3 * dy, y - 3 * dx))
        _add(group, "polygon", points=head)
        controls = (x0, bend_x, x1), (y0, bend_y, y1)
        along = [0.5] if link.kind == "cycle" or len(points) == 1 else _ALONG
        places = [
            [(1 - t) ** 2 * a + 2 * t * (1 - t) * b + t**2 * c for a, b, c in controls]
            for t in along
        ]
        label = link.label.removeprefix("tag ") if self._is_short else link.label
        self._caption(group, label, places)

    def _caption(self, group: Element, text: str, places: Sequence[Sequence[float]]) -> None:
        """Write a text at the first of the places where it covers the least of other text."""
        options = [
            (x, y + 4, _covered(x - len(text) * _LETTER / 2, y + 4, text)) for x, y in places
        ]
        x, y, covered = min(options, key=lambda option: len(option[2] & self._taken))
        self._taken |= covered
        x, y = round(x), round(y)
        _add(group, "text", text, x=x, y=y, text_anchor="middle", font_size=10, **_HALO)
