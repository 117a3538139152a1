"""Attributes that a library computes or converts, in code that is not instrumented."""

import collections
import dataclasses
import inspect
import sys
from types import MemberDescriptorType

import numpy as np

from mpiad.capture.dispatch import display, following, unknown
from mpiad.capture.dispatch.packages import is_table, package_of
from mpiad.capture.instrument import sources
from mpiad.capture.memory.buffers import SCALAR_TYPES
from mpiad.capture.memory.reach import reachable
from mpiad.capture.numba import jitclasses
from mpiad.capture.session import Call, Session
from mpiad.tables import put_weakly

# The attributes of these have handlers of their own, keep the very objects that they are given, or
# hold no data.
_HARMLESS = {"numpy", "mpi4py", "mpiad", "jax", "jaxlib"}
_HARMLESS |= {*display.HANDLERS, *sys.stdlib_module_names}
_HARMLESS -= {"ctypes", "_ctypes", "multiprocessing", "pathlib"}
_PLAIN_FIELDS = (MemberDescriptorType, type(vars(collections.namedtuple("Box", "item"))["item"]))
_MISSING = object()

# A cache of `_names_in`, by the identity of each class for as long as that lives.
_names: dict[int, set[str]] = {}


def has_any(thing: object) -> bool:
    """Whether the thing has an attribute that a library computes."""
    names = _names.get(id(type(thing)))
    return bool(_names_in(type(thing)) if names is None else names)


def read(session: Session, call: Call) -> object:
    thing, name = call.args
    if name in jitclasses.names_in(thing):
        return jitclasses.field(thing, name)
    names = _names_in(type(thing))
    if name in names:
        return _through(session, call, "fget")
    is_caught = "__getattr__" in names and inspect.getattr_static(thing, name, _MISSING) is _MISSING
    return unknown.access(session, call) if is_caught else call.run()


def write(session: Session, call: Call) -> None:
    thing, name, value = call.args
    is_numeric = isinstance(value, float | int | np.number | np.ndarray)
    if name in jitclasses.names_in(thing) and is_numeric:
        call.run()
        number = getattr(thing, name)
        if type(number) in SCALAR_TYPES:
            number = session.copied(number, value)
        if not isinstance(number, np.ndarray):  # An array is shared.
            keep(session, thing, name, number)
        return
    names = _names_in(type(thing))
    if name in names or is_table(thing):
        _through(session, call, "fset")
        return
    call.run()
    if "__setattr__" in names and session.touches(value):
        held = {id(part): part for part in reachable([thing])}
        if any(id(part) not in held for part in filter(session.shadow.knows, reachable([value]))):
            unknown.access(session, call._replace(function=lambda *_: None))


class _JitclassFields(dict[int, jitclasses.FieldNumbers]):
    """Keeps the numbers that were stored in jitclasses alive until the recording ends."""


def keep(session: Session, instance: object, name: str, value: object) -> None:
    """Note what a field of a jitclass has been given."""
    numbers = jitclasses.numbers_of(instance)
    session.kept(_JitclassFields)[id(numbers)] = numbers
    numbers[name] = value if type(value) in SCALAR_TYPES else None


def _through(session: Session, call: Call, accessor: str) -> object:
    """Read or write a property, by its `fget` or its `fset`."""
    thing, name, *value = call.args
    method = getattr(getattr(type(thing), name, None), accessor, None)
    if sources.is_instrumented(method):
        return call.run()
    result = following.special(session, call, method, thing, *value)
    return unknown.access(session, call) if result is NotImplemented else result


def _names_in(kind: type) -> set[str]:
    """The attributes of a class that are computed by code that is not instrumented."""
    names = _names.get(id(kind))
    if names is None:
        owners = {name: base for base in reversed(kind.__mro__) for name in vars(base)}
        names = {name for name, base in owners.items() if _is_computed(base, name)}
        put_weakly(_names, kind, names)
    return names


def _is_computed(owner: type, name: str) -> bool:
    package = package_of(owner)
    member = vars(owner)[name]
    if package in _HARMLESS:
        return package == "numpy" and type(member) is property
    if name in ("__getattr__", "__setattr__"):
        return not sources.is_instrumented(member) and not dataclasses.is_dataclass(owner)
    is_a_setter = hasattr(type(member), "__set__") and not isinstance(member, _PLAIN_FIELDS)
    if name.startswith("__") or not is_a_setter:
        return False
    return not sources.is_instrumented(getattr(member, "fget", type(member).__set__))
