"""What the shadow notes about a text or an integer that was made from tracked data.

`lineage` has the reasons for it, and the functions that make it and hand it on.
"""

from collections.abc import Hashable

from mpiad.trace.stretches import Stretch
from mpiad.trace.tape import Node, Value

Slot = tuple[Stretch, int]  # A number in a stretch, which may have no value on the tape yet.


class Lineage:
    """The parts that a text or an integer was made from: values, slots and other lineages.

    `label` tells apart things that are made from the same parts, such as two slices of one array.
    """

    __slots__ = ("is_coarse", "is_digest", "label", "node", "parts")

    def __init__(self, parts: "list[Lineage | Value | Slot]", label: Hashable = None) -> None:
        self.parts = parts
        self.label = label
        self.node: Node | None = None  # Made only if something on the tape comes to depend on it.
        # Whether it shows so few digits that it stays the same for all arguments nearby.
        self.is_coarse: bool = parts != []
        # Whether it is a hash or a checksum, from which no number can be had back.
        self.is_digest: bool = parts != []
        for part in parts:
            self.is_coarse = self.is_coarse and type(part) is Lineage and part.is_coarse
            self.is_digest = self.is_digest and type(part) is Lineage and part.is_digest
