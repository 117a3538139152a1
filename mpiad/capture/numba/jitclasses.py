"""Instances of jitclasses.

A field makes a new float each time it is read, so the tracked ones are kept here.
"""

import ctypes
import sys
import weakref
from typing import Any


class Numbers(dict[str, Any]):
    """Those in the fields of an instance, which it keeps alive."""

    instance: Any


# By the instance's address. A session holds them.
_numbers = weakref.WeakValueDictionary[int, Numbers]()


def is_a_jitclass(thing: Any) -> bool:
    return type(thing).__name__ == "JitClassType"


def names_in(thing: Any) -> Any:
    """Of its fields, if it is an instance."""
    return getattr(getattr(type(thing), "_numba_type_", None), "struct", ())


def address(instance: Any) -> int:
    """One instance may have several Python objects."""
    offset = sys.modules["numba.experimental.jitclass._box"].box_dataptr_offset
    return ctypes.c_size_t.from_address(id(instance) + offset).value


def field(instance: Any, name: str) -> Any:
    found, kept = getattr(instance, name), _numbers.get(address(instance), Numbers()).get(name)
    return kept if kept is not None and (kept == found or kept != kept) else found


def fields(instance: Any) -> dict[str, Any]:
    return {name: field(instance, name) for name in names_in(instance)}


def numbers_of(instance: Any) -> Numbers:
    """They last as long as the caller holds them."""
    found = _numbers.setdefault(address(instance), Numbers())
    found.instance = instance
    return found
