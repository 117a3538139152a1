"""Whether two lineages are the same function of the arguments, and not merely equal here.

They are if the same operations made them from the same values. Both are unfolded side by side, from
the results back, until they meet or differ. So `2 * nu` is the same each time that it is computed,
while `x[0]` is never `x[1]`. Two different ways to one quantity count as different.
"""

from collections.abc import Hashable, Sequence

from mpiad.capture.memory.derived import Lineage, Slot
from mpiad.capture.memory.lineage import OnTape
from mpiad.capture.session import Session
from mpiad.trace import tape_ops
from mpiad.trace.stretches import Stretch, stretch_of
from mpiad.trace.tape import Node, Value

_Term = Lineage | Value | Slot
# An operation and its operands. None for what has no equal.
_Definition = tuple[Hashable, Sequence[_Term]] | None


class _Origins:
    """Where values come from. It is filled only as far as questions need it."""

    def __init__(self) -> None:
        self.producers: dict[Value, Node] = {}
        self.entries = 0  # How many of the tape's entries `producers` covers.
        self.slots: dict[Value, Slot] = {}
        self.definitions: dict[Slot, tuple[int, int, int] | tuple[Value, int] | float] = {}


def are_same(session: Session, first: Lineage, second: Lineage) -> bool:
    origins = session.kept(_Origins)
    pending: list[tuple[_Term, _Term]] = [(first, second)]
    seen: set[tuple[_Term, _Term]] = set()
    stretches: set[Stretch] = set()
    while pending:
        pair = pending.pop()
        for stretch in {term[0] for term in pair if isinstance(term, tuple)} - stretches:
            stretches.add(stretch)
            origins.slots |= {value: (stretch, slot) for value, slot in stretch.results().items()}
        a, b = (_unwrapped(session, origins, term) for term in pair)
        if a == b or (a, b) in seen:
            continue
        seen.add((a, b))
        one, other = _definition(session, origins, a), _definition(session, origins, b)
        if one is None or other is None or one[0] != other[0] or len(one[1]) != len(other[1]):
            return False
        pending += zip(one[1], other[1])
    return True


def _unwrapped(session: Session, origins: _Origins, term: _Term) -> _Term:
    """One name for a number that may pass from a stretch to the tape, and into another stretch."""
    while True:
        found: _Term | None = None
        if isinstance(term, Value):
            found = session.kept(OnTape).get(term) or origins.slots.get(term)
            if isinstance(found, tuple) and _loaded(origins, found) is term:
                return term
        elif isinstance(term, tuple):
            found = _loaded(origins, term)
        if not found:
            return term
        term = found


def _loaded(origins: _Origins, slot: Slot) -> Value | None:
    """The single number that a slot only stands for, if it does."""
    if slot not in origins.definitions:
        origins.definitions[slot] = slot[0].definition(slot[1])
    definition = origins.definitions[slot]
    source = definition[0] if isinstance(definition, tuple) else None
    return source if isinstance(source, Value) and not source.type[0] else None


def _definition(session: Session, origins: _Origins, term: _Term) -> _Definition:
    if isinstance(term, Lineage):
        return (("lineage", term.label), term.parts) if term.parts else None
    if isinstance(term, tuple):
        definition = origins.definitions[term]
        if not isinstance(definition, tuple):
            return ("number", definition), []
        if len(definition) == 2:
            return ("element", definition[1]), [definition[0]]
        return ("operation", definition[0]), [(term[0], slot) for slot in definition[1:]]
    if term.data is not None:
        return ("constant", term.type, term.data.tobytes()), []
    for entry in session.tape.entries[origins.entries :]:
        if isinstance(entry, Node):
            origins.producers |= dict.fromkeys(entry.outputs, entry)
    origins.entries = len(session.tape.entries)
    node = origins.producers.get(term)
    if node is None or stretch_of(node) or not node.inputs:
        return None
    if node.real is None:
        return (node.op, list(node.outputs).index(term)), node.inputs
    if node.op.function is tape_ops.lost:
        return (node.op, node.real.tobytes()), node.inputs
    return None  # Any other node that keeps its real result stands for what another rank sent.
