"""What a diagram consists of.

Positions are a rank of the world and a row, and time runs down the rows.
"""

from typing import Literal, NamedTuple

from mpiad.errors import Site

Point = tuple[int, int]
HEADINGS = "Line", "Forward", "Adjoint", "Reason"
UNPAIRED = -1  # As the twin of a message that is not known to be passive.


class Mark(NamedTuple):
    """A call on a lifeline. It posts at the top and returns at the bottom."""

    rank: int
    top: int
    bottom: int
    name: str
    site: Site
    sends: list[str]  # The envelopes of what it posts, such as "-> 1 tag 7".
    receives: list[str]
    wildcards: list[str]  # Such as "ANY_TAG=7".
    waits: bool
    state: Literal["active", "passive", "stuck"]


class Connector(NamedTuple):
    """A message, a collective, the life of a request, or an edge of a deadlock's cycle."""

    kind: Literal["message", "collective", "request", "cycle"]
    points: list[Point]  # A message that is never received has only one.
    label: str = ""
    story: str = ""
    sites: tuple[Site, ...] = ()
    twin: int | None = None  # Equal for a message and its adjoint. None if it has no adjoint.
    heads_left: bool = False  # For a message, whether it is for a lower rank.


class Fold(NamedTuple):
    """Rows that are repeated. The top one holds only the heading."""

    top: int
    bottom: int
    times: int
    depth: int

    @property
    def heading(self) -> str:
        return f"{self.times:,} times"


class Panel(NamedTuple):
    """All that is drawn of one sweep."""

    sweep: str
    rows: int
    marks: list[Mark]
    links: list[Connector]
    folds: list[Fold]
    notes: list[str]


class Reason(NamedTuple):
    """A row of the table."""

    site: Site
    forward: str
    adjoint: str
    text: str


def printable(text: str) -> str:
    """The text with control characters escaped: they command a terminal, and XML forbids them."""
    return "".join(
        letter if letter.isprintable() else ascii(letter)[1:-1] for letter in text.expandtabs()
    )
