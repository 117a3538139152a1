"""The fields of a jitclass, as variables that every frame of a call has.

A callee hands them back as it leaves them.
"""

from collections.abc import Sequence
from types import SimpleNamespace
from typing import NamedTuple

from mpiad.kernels.form import Var
from mpiad.kernels.read.building import Names

_PREFIX = "$field_"


class Assigning(NamedTuple):
    """The result of a kernel that assigns to fields."""

    result: object
    # For each argument. None for a field that is as it was.
    fields: tuple[tuple[Var | None, ...], ...]


def key(instance: object, name: str) -> str:
    """The name of the variable for a field of an instance."""
    return f"{_PREFIX}{getattr(instance, '__place__', '')}_{name}"


def among(names: Names) -> Names:
    """The variables that are fields."""
    return {name: x for name, x in names.items() if name.startswith(_PREFIX)}


def _names(thing: object) -> Sequence[str]:
    return list(thing.__numba__.struct) if isinstance(thing, SimpleNamespace) else []


def entered(args: Sequence[object]) -> Names:
    """The numbers and arrays in the instances among a kernel's arguments."""
    for place, thing in enumerate(args):
        if isinstance(thing, SimpleNamespace):
            thing.__place__ = place
    return {
        key(x, name): getattr(x, name)
        for x in args
        for name in _names(x)
        if isinstance(getattr(x, name), Var)
    }


def left(result: object, args: Sequence[object], changed: Names) -> object:
    """A kernel's result, together with the fields that it has `changed` if there are any."""
    values = tuple(tuple(changed.get(key(thing, name)) for name in _names(thing)) for thing in args)
    return Assigning(result, values) if changed else result
