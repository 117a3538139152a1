"""A table of the program's objects by identity, which does not keep them for longer than the
program does.
"""

import sys
import weakref
from typing import Any, TypeVar

T = TypeVar("T")

_SPARE_BYTES = 1 << 20
_BYTES_AN_ENTRY = 200


class Identities(dict[int, tuple[Any, T]]):
    """From an object's `id` to a reference to it and what is noted about it.

    Strings, bytes and integers cannot be referred to weakly. They are held, so that no other takes
    their identity, and those that nothing else holds are dropped whenever the bytes that are held
    have doubled.
    """

    def __init__(self) -> None:
        self._bytes, self._most_bytes = 0, _SPARE_BYTES

    def note(self, thing: Any, note: T) -> None:
        key = id(thing)
        try:
            self[key] = weakref.ref(thing, lambda _: self.pop(key, None)), note
        except TypeError:
            self[key] = thing, note
            self._bytes += sys.getsizeof(thing) + _BYTES_AN_ENTRY
            if self._bytes > self._most_bytes:
                self._drop_unused()

    def about(self, thing: Any) -> T | None:
        entry = self.get(id(thing))
        return entry[1] if entry else None

    def _drop_unused(self) -> None:
        probe = (object(),)
        unused, self._bytes = sys.getrefcount(probe[0]), 0
        for key, entry in list(self.items()):
            if type(entry[0]) is not weakref.ref and sys.getrefcount(entry[0]) <= unused:
                self.pop(key, None)
            else:
                self._bytes += sys.getsizeof(entry[0]) + _BYTES_AN_ENTRY
        self._most_bytes = 2 * self._bytes + _SPARE_BYTES
