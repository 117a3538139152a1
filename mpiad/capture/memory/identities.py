"""A table of the program's objects by identity, which keeps none that the program has dropped."""

import sys
import weakref
from functools import partial
from typing import Any, TypeVar

T = TypeVar("T")

_SPARE_BYTES = 1 << 20
_BYTES_AN_ENTRY = 200


class Identities(dict[int, tuple[object, T]]):
    """From an object's `id` to a reference to it and what is noted about it.

    Strings, bytes and integers cannot be referred to weakly. They are held, so that no other takes
    their identity, and those that nothing else holds are dropped whenever the bytes that are held
    have doubled.
    """

    def __init__(self) -> None:
        self._bytes = 0  # Roughly, of the objects that are held.
        self._most_bytes = _SPARE_BYTES

    def note(self, thing: object, note: T) -> None:
        key = id(thing)
        try:
            self[key] = weakref.ref(thing, partial(_forget, weakref.ref(self), key)), note
        except TypeError:
            self[key] = thing, note
            self._bytes += sys.getsizeof(thing) + _BYTES_AN_ENTRY
            if self._bytes > self._most_bytes:
                self._drop_unused()

    def about(self, thing: object) -> T | None:
        entry = self.get(id(thing))
        return entry[1] if entry else None

    def _drop_unused(self) -> None:
        probe = (object(),)  # It shows the reference count of an object that only its entry holds.
        unused = sys.getrefcount(probe[0])
        self._bytes = 0
        for key, entry in list(self.items()):
            if type(entry[0]) is not weakref.ref and sys.getrefcount(entry[0]) <= unused:
                self.pop(key, None)
            else:
                self._bytes += sys.getsizeof(entry[0]) + _BYTES_AN_ENTRY
        self._most_bytes = 2 * self._bytes + _SPARE_BYTES


def _forget(table: "weakref.ref[Identities[Any]]", key: int, _: object) -> None:
    """Drop a dead object's entry. Holding the table would put a whole tape in a reference cycle."""
    if (entries := table()) is not None:
        entries.pop(key, None)
