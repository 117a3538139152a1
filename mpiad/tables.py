"""Tables that outlive a call, and still do not grow for ever.

A pure function is remembered with `functools.lru_cache`. These are for what that cannot hold:
entries that change, that need more than their key to be made, or that must not keep it alive.
"""

import weakref
from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterator
from typing import Generic, TypeVar

K = TypeVar("K", bound=Hashable)
V = TypeVar("V")


class Recent(Generic[K, V]):
    """A table of at most `most` entries, in which the one used longest ago makes room."""

    def __init__(self, most: int) -> None:
        self.most = most
        self.misses = 0  # How many entries `get_or_make` has made.
        # Each key is kept beside its value, since comparing it with an equal one may be slow.
        self._entries: OrderedDict[K, tuple[K, V]] = OrderedDict()

    def get(self, key: K) -> V | None:
        if (entry := self._entries.get(key)) is None:
            return None
        self._entries.move_to_end(entry[0])
        return entry[1]

    def get_or_make(self, key: K, make: Callable[[], V]) -> V:
        """The key's value, which is `make()` if it has none yet. No value may be None."""
        if (value := self.get(key)) is None:
            self.misses += 1
            self[key] = value = make()
        return value

    def __setitem__(self, key: K, value: V) -> None:
        self._entries.pop(key, None)
        self._entries[key] = key, value
        if len(self._entries) > self.most:
            self._entries.popitem(last=False)

    def __len__(self) -> int:
        return len(self._entries)

    def items(self) -> Iterator[tuple[K, V]]:
        """The entries, from the one used longest ago."""
        return iter(self._entries.values())

    def clear(self) -> None:
        self._entries.clear()


def put_weakly(table: dict[int, V], thing: object, value: V) -> None:
    """Set `table[id(thing)]` for as long as the thing lives. The value must not refer to it.

    Reading a plain dict is several times as fast as reading a `WeakKeyDictionary`.
    """
    if id(thing) not in table:
        weakref.finalize(thing, table.pop, id(thing), None).atexit = False
    table[id(thing)] = value
