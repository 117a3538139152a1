"""A diagram as a picture. It is built as a tree, so that all text in it is escaped."""

import math
import textwrap
from collections.abc import Iterator, Mapping, Sequence
from xml.etree.ElementTree import Element, SubElement, tostring

from mpiad.diagrams.shapes import Connector, Fold, Mark, Panel, Point, printable

# In pixels.
_ROW = 34  # From one row to the next.
_TOP = 74  # Down to the first row.
_MARGIN = 44  # Across to the first rank.
_LETTER = 6.8  # The width that a letter is taken to have.
_MOST_SPELT_OUT = 6  # With more ranks, labels are short.
_NARROWEST = 300
_HEADINGS = 28, 52  # The top and the bottom of the ranks' headings.
_COLOURS = {
    "paper": "#ffffff",
    "ink": "#1f2937",
    "passive": "#5f6875",
    "forward": "#0b5cad",
    "adjoint": "#a34a08",
    "stuck": "#c81e1e",
    "rule": "#aab1bc",
    "fold": "#f5f7fa",
}
_THEMED = {name: f"var(--{name})" for name in _COLOURS}  # page.css has a light and a dark theme.
_RED = "cycle", "unanswered"  # The kinds of link that show a hang.
# Where on an arrow its label may be.
_ALONG = 0.3, 0.7, 0.4, 0.6, 0.2, 0.8, 0.5, 0.25, 0.75, 0.35, 0.65


def render(ranks: Sequence[int], panels: Sequence[Panel]) -> str:
    """One picture, with the panels side by side."""
    root = _root()
    _add(root, "rect", width="100%", height="100%", fill=_COLOURS["paper"])
    left = bottom = 0.0
    for panel in panels:
        group = _add(root, "g", transform=f"translate({left:g})")
        title = panel.sweep.capitalize()
        _add(group, "text", title, x=12, y=22, font_size=15, fill=_COLOURS[panel.sweep])
        canvas = _Canvas(group, ranks, panel, _COLOURS)
        canvas.draw_headings(group)
        left += canvas.width
        bottom = max(bottom, canvas.draw())
    legend = "\u2003".join(_legend(ranks, panels))
    _add(root, "text", legend, x=12, y=bottom + 16, fill=_COLOURS["passive"])
    return _cropped(root, left, 0, bottom + 28)


def for_page(ranks: Sequence[int], panel: Panel, steps: Mapping[Connector, int]) -> str:
    """One panel as two pictures: the ranks' headings, which stay in view, and the rest.

    `steps` has the page's number for each link that has a story.
    """
    headings, body = _root(), _root()
    headings.set("class", "ranks")
    canvas = _Canvas(body, ranks, panel, _THEMED, steps)
    canvas.draw_headings(headings)
    bottom = canvas.draw()
    top, middle = _HEADINGS
    return _cropped(headings, canvas.width, top, middle) + _cropped(
        body, canvas.width, middle, bottom
    )


def call_name(sweep: str, top: Point) -> str:
    """What a page knows the mark of a call by."""
    rank, row = top
    return f"{sweep}-{rank}-{row}"


def _root() -> Element:
    font = {"font-family": "sans-serif", "font-size": "11"}
    return Element("svg", {"xmlns": "http://www.w3.org/2000/svg", **font})


def _cropped(root: Element, width: float, top: float, bottom: float) -> str:
    root.attrib |= {
        "width": f"{width:g}",
        "height": f"{bottom - top:g}",
        "viewBox": f"0 {top:g} {width:g} {bottom - top:g}",
    }
    return tostring(root, encoding="unicode") + "\n"


def _legend(ranks: Sequence[int], panels: Sequence[Panel]) -> Iterator[str]:
    yield from ("○ post", "● wait or blocking call", "grey: no adjoint")
    if len(ranks) > _MOST_SPELT_OUT:
        yield "*: wildcard"
    is_stuck = any(mark.state == "stuck" for panel in panels for mark in panel.marks)
    if is_stuck or any(link.kind in _RED for panel in panels for link in panel.links):
        yield "red: may never return"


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
    """Draws one panel into a group of a picture. With `steps`, it marks what a page may pick."""

    def __init__(
        self,
        group: Element,
        ranks: Sequence[int],
        panel: Panel,
        colours: Mapping[str, str],
        steps: Mapping[Connector, int] | None = None,
    ) -> None:
        self._group = group
        self._panel = panel
        self._colours = colours
        self._steps = steps
        self._targets = Element("g")  # Wide, unseen lines below the links, which catch clicks.
        self._halo = {
            "stroke": colours["paper"],
            "stroke-width": "3",
            "stroke-linejoin": "round",
            "paint-order": "stroke",
        }
        self._is_short = len(ranks) > _MOST_SPELT_OUT
        self._taken: set[tuple[int, int]] = set()  # Small squares that hold text.
        self._places = {rank: place for place, rank in enumerate(ranks if panel.marks else ())}
        longest = max((len("".join(self._label(mark))) for mark in panel.marks), default=0)
        self._column = max(56 if self._is_short else 140, round(longest * _LETTER) + 16)
        self.width = max(_NARROWEST, _MARGIN + self._column * len(self._places) + 12)

    def draw_headings(self, group: Element) -> None:
        ink = self._colours["ink"]
        for rank in self._places:
            x, _ = self._at((rank, 0))
            _add(group, "text", f"rank {rank}", x=x, y=46, text_anchor="middle", fill=ink)

    def draw(self) -> float:
        """Draw all but the headings, and return how far down it reaches."""
        group, panel, ink = self._group, self._panel, self._colours["ink"]
        is_red = any(link.kind in _RED for link in panel.links)  # Those arrows reach further down.
        bottom = _TOP + _ROW * (panel.rows - 0.4 + 0.5 * is_red)
        for fold in sorted(panel.folds, key=lambda fold: fold.depth):
            self._fold(fold)
        for rank in self._places:
            x, _ = self._at((rank, 0))
            _add(group, "line", x1=x, y1=52, x2=x, y2=bottom, stroke=self._colours["rule"])
        for mark in panel.marks:
            self._taken |= _covered(*self._label_at(mark), "".join(self._label(mark)))
        if self._steps is not None:
            group.append(self._targets)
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
        _add(
            self._group,
            "rect",
            "",
            x=x,
            y=y,
            rx=6,
            fill=self._colours["fold"],
            stroke=self._colours["rule"],
            **size,
        )
        style = {"font_weight": "bold", "fill": self._colours["ink"]}
        _add(self._group, "text", fold.heading, x=_MARGIN + 6, y=y + 16, **style)

    def _mark(self, mark: Mark) -> None:
        colour = self._colours[self._panel.sweep if mark.state == "active" else mark.state]
        x, top = self._at((mark.rank, mark.top))
        _, bottom = self._at((mark.rank, mark.bottom))
        group = _add(self._group, "g")
        if self._steps is not None:
            group.set("data-call", call_name(self._panel.sweep, (mark.rank, mark.top)))
        title = " ".join([f"{mark.site}:", mark.name, *mark.sends, *mark.receives])
        _add(group, "title", printable(title))
        box = {"x": x - 4, "y": top - 4, "width": 8, "height": bottom - top + 8, "rx": 4}
        _add(
            group,
            "rect",
            "",
            **box,
            fill=colour if mark.waits else self._colours["paper"],
            stroke=colour,
        )
        name, line, envelope = self._label(mark)
        ink = self._colours["ink"] if mark.state == "active" else colour
        x, y = self._label_at(mark)
        text = _add(group, "text", printable(name), x=x, y=y, fill=ink, **self._halo)
        _add(text, "tspan", line, fill=self._colours["passive"]).tail = envelope

    def _link(self, link: Connector) -> None:
        points = [self._at(point) for point in link.points]
        if link.story is None:  # The life of a request.
            (x, top), (_, bottom) = points
            bow = _path((x - 8 - min(14, (bottom - top) / 12), (top + bottom) / 2), (x, bottom))
            curve = f"M{x},{top} Q{bow}"
            _add(self._group, "path", d=curve, fill="none", stroke=self._colours["rule"])
            return
        is_passive = link.twin is None and link.kind not in _RED
        state = "stuck" if link.kind in _RED else "passive" if is_passive else self._panel.sweep
        group = _add(self._group, "g", fill=self._colours[state], stroke=self._colours[state])
        _add(group, "title", printable(link.story.reason))
        dashes = {"stroke-dasharray": "4 3"} if is_passive else {}
        if link.kind == "collective":
            style = {"fill": "none", "stroke_width": "3", "opacity": "0.55", **dashes}
            _add(group, "polyline", "", points=_path(*points), **style)
            x, y = points[0]
            self._caption(group, printable(link.label), [(x + 36, y + 9), (x + 96, y + 9)])
            course = f"M{_path(*points, points[-1])}"
        else:
            course = self._arrow(group, link, self._ends(link, points), dashes)
        if self._steps is not None:
            step = {"data-step": str(self._steps[link])}
            group.attrib |= {"class": "link", **step}
            SubElement(self._targets, "path", {"class": "target", "d": course, **step})

    def _ends(self, link: Connector, points: Sequence[tuple[int, int]]) -> list[tuple[int, int]]:
        """Where an arrow starts and ends. A missing end is in the air, short of the next rank."""
        if len(points) > 1:
            return list(points)
        x, y = points[0]
        aside = x + self._column * 2 // 5 * (-1 if link.peer_is_left else 1)
        if link.kind == "unanswered":
            return [(aside, y + _ROW // 2), (x, y)]
        return [(x, y), (aside, y + _ROW // 2)]

    def _arrow(
        self,
        group: Element,
        link: Connector,
        ends: Sequence[tuple[int, int]],
        dashes: dict[str, str],
    ) -> str:
        """Draw a quadratic curve with a head and a label, and return its whole course.

        A message to oneself bows out.
        """
        (x0, y0), (x1, y1) = ends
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
        along = [0.5] if link.kind == "cycle" or len(link.points) == 1 else _ALONG
        places = [
            [(1 - t) ** 2 * a + 2 * t * (1 - t) * b + t**2 * c for a, b, c in controls]
            for t in ([0.0] if link.kind == "unanswered" else along)
        ]
        label = link.label.removeprefix("tag ") if self._is_short else link.label
        self._caption(group, label, places)
        return f"{curve} L{_path(tip)}"

    def _caption(self, group: Element, text: str, places: Sequence[Sequence[float]]) -> None:
        """Write a text at the first of the places where it covers the least of other text."""
        options = [
            (x, y + 4, _covered(x - len(text) * _LETTER / 2, y + 4, text)) for x, y in places
        ]
        x, y, covered = min(options, key=lambda option: len(option[2] & self._taken))
        self._taken |= covered
        x, y = round(x), round(y)
        _add(group, "text", text, x=x, y=y, text_anchor="middle", font_size=10, **self._halo)
