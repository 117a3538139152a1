"""What a diagram consists of.

Positions are a rank of the world and a row, and time runs down the rows.
"""

from dataclasses import dataclass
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


class Story(NamedTuple):
    """What a page says at one step."""

    forward: str  # The calls.
    adjoint: str
    reason: str  # With the program's expressions between backticks.


@dataclass(frozen=True, eq=False)
class Connector:
    """A line between calls. Each but the life of a request has a story, and is a step of a page.

    It is a message, a collective, a receive that no send answers, or an edge of a cycle of waits.
    """

    kind: Literal["message", "collective", "unanswered", "cycle", "request"]
    points: list[Point]  # A message that lacks one of its ends has only one.
    label: str = ""
    story: Story | None = None
    sites: tuple[Site, ...] = ()
    calls: tuple[Point, ...] = ()  # The tops of the marks that post it or wait for it.
    twin: int | None = None  # Equal for a message and its adjoint. None if it has no adjoint.
    peer_is_left: bool = False  # For a message, whether it names a lower rank.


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
