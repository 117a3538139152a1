"""What about a value can matter to a later call of MPI.

A `Need` is a path into a value and an aspect of what is there: all of it, only its length, only
whether it is true, only how it compares with a constant, or only which rank it names. A `Demand` is
a need on a variable.
"""

from collections.abc import Iterable
from typing import NamedTuple

from mpiad.verifier.farms.outline import (
    LONGEST_PATH,
    Path,
    PathLink,
    Place,
    ScopedName,
    ScriptOutline,
)


class Need(NamedTuple):
    path: Path
    aspect: str  # "value", "length", "truth", "peer", or the name of a comparison, such as "Eq".
    constant: object = None  # For a comparison.

    def behind(self, *links: PathLink) -> "Need":
        """The same need, on a value from which these links lead to the present one."""
        return self._replace(path=(*links, *self.path))


class Demand(NamedTuple):
    variable: ScopedName
    need: Need


Needs = frozenset[Need]
Demands = frozenset[Demand]

NOTHING: Demands = frozenset()
NONE: Needs = frozenset()
VALUE: Needs = frozenset({Need((), "value")})
LENGTH: Needs = frozenset({Need((), "length")})
TRUTH: Needs = frozenset({Need((), "truth")})
PEER: Needs = frozenset({Need((), "peer")})

# Variables that stand for a property of the code to come. The constant of a need on NAMES is the
# number of a rank that the code names outright, or None if it computes one or looks at a sender's.
# That of a need on UNFOLLOWED says what this analysis cannot follow.
NAMES = ScopedName(None, "<names>")
UNFOLLOWED = ScopedName(None, "<unfollowed>")


def naming(rank: object = None) -> Demands:
    return frozenset({Demand(NAMES, Need((), "value", rank))})


def unfollowed(line: int, what: str) -> Demands:
    return frozenset({Demand(UNFOLLOWED, Need((), "value", f"line {line} has {what}"))})


def naming_for(needs: Iterable[Need]) -> Demands:
    """What else is demanded if a rank's number among these needs is computed, and not passed on."""
    return naming() if any(need.aspect == "peer" for need in needs) else frozenset()


def behind(needs: Needs, link: PathLink) -> Needs:
    return frozenset(need.behind(link) for need in needs)


def on(variable: ScopedName, needs: Iterable[Need]) -> Demands:
    found: set[Demand] = set()
    for need in needs:
        if len(need.path) > LONGEST_PATH:
            found |= naming_for([need])
            need = Need(need.path[:LONGEST_PATH], "value")
        found.add(Demand(variable, need))
    return frozenset(found)


def taken(demands: Demands, variable: ScopedName) -> tuple[Needs, Demands]:
    """The needs on one variable, and the other demands."""
    needs = frozenset(demand.need for demand in demands if demand.variable == variable)
    return needs, frozenset(demand for demand in demands if demand.variable != variable)


def of_item(needs: Iterable[Need], key: object) -> Needs:
    """The needs on one item of a tuple, a list or a dict. An ellipsis stands for any item."""
    found = set()
    for need in needs:
        if need.path and not need.path[0].is_attribute:
            if key is ... or need.path[0].key in (..., key):
                found.add(need._replace(path=need.path[1:]))
        elif need.path or need.aspect in ("value", "peer"):
            found |= VALUE
    return frozenset(found)


class Effect(NamedTuple):
    """What a store means for the demands that follow it."""

    needs: Needs = NONE  # On what is stored.
    changes_a_length: bool = False

    def __bool__(self) -> bool:
        return bool(self.needs) or self.changes_a_length


def effect_of_store(outline: ScriptOutline, slots: Iterable[Place], after: Demands) -> Effect:
    """The effect of a store into an attribute or an item, which any alias of its object sees."""
    needs: set[Need] = set()
    changes_a_length = False
    for slot in slots:
        for stored in outline.origins(slot.variable):
            written = (*stored.path, *slot.path)
            for variable, need in after:
                for held in outline.origins(variable):
                    # A variable keeps its object when the slot that it came from gets another.
                    if held.variable != stored.variable or len(written) <= len(held.path):
                        continue
                    read = (*held.path, *need.path)
                    if not _may_coincide(written, read, is_exact=variable == slot.variable):
                        continue
                    if len(read) >= len(written):
                        needs.add(need._replace(path=read[len(written) :]))
                    elif need.aspect not in ("length", "truth"):
                        needs |= VALUE
                    elif len(written) == len(read) + 1 and not written[-1].is_attribute:
                        changes_a_length = True
    return Effect(frozenset(needs), changes_a_length)


def _may_coincide(first: Path, second: Path, is_exact: bool) -> bool:
    """Indices tell items apart only behind one variable, since another may hold a slice."""
    for a, b in zip(first, second):
        if ... in (a.key, b.key):
            continue
        if a.is_attribute != b.is_attribute or (a.key != b.key and (a.is_attribute or is_exact)):
            return False
    return True
