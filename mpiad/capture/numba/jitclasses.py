"""Instances of jitclasses.

A field makes a new float each time it is read, so the tracked floats in fields are kept here.
"""

import weakref
from collections.abc import Iterable, Mapping
from typing import Any

from mpiad.compat.numba import address_of_fields
from mpiad.typing import UserFunction


class FieldNumbers(dict[str, Any]):
    """The tracked numbers in the fields of an instance, which this keeps alive."""

    instance: object


# By the instance's address. A session holds them.
_numbers = weakref.WeakValueDictionary[int, FieldNumbers]()


def is_a_jitclass(thing: object) -> bool:
    return type(thing).__name__ == "JitClassType"


def type_of(thing: object) -> Any:
    """numba's type of an instance. None for anything else."""
    kind = getattr(type(thing), "_numba_type_", None)
    return kind if hasattr(kind, "jit_methods") else None


def names_in(thing: object) -> Iterable[str]:
    """The names of an instance's fields. Anything else has none."""
    return getattr(getattr(type(thing), "_numba_type_", None), "struct", ())


def methods_of(thing: object) -> Mapping[str, UserFunction]:
    """The kernels behind an instance's methods. Anything else has none."""
    return getattr(type_of(thing), "jit_methods", {})


def kernel_behind(thing: object, member: object) -> UserFunction | None:
    """The kernel behind an operator's method or a property's accessor, if this is an instance."""
    if member is None or (kind := type_of(thing)) is None:
        return None
    for name, kernels in kind.jit_props.items():
        accessors = getattr(type(thing), name)
        if member is accessors.fget or member is accessors.fset:
            return kernels["get" if member is accessors.fget else "set"]
    name = getattr(member, "__name__", "")
    return kind.jit_methods.get(name) if member is getattr(type(thing), name, None) else None


def address(instance: object) -> int:
    """What identifies an instance, which may have several Python objects."""
    return address_of_fields(instance)


def field(instance: object, name: str) -> Any:
    """The value of a field. A tracked number is the object that the shadow knows."""
    found = getattr(instance, name)
    kept = _numbers.get(address(instance), FieldNumbers()).get(name)
    return kept if kept is not None and (kept == found or kept != kept) else found


def fields(instance: object) -> dict[str, Any]:
    return {name: field(instance, name) for name in names_in(instance)}


def numbers_of(instance: object) -> FieldNumbers:
    """An instance's tracked numbers, which last as long as the caller holds the result."""
    found = _numbers.setdefault(address(instance), FieldNumbers())
    found.instance = instance
    return found
