"""Handles for the requests, messages, groups and operators that exist only on the model.

The program gets plain objects of mpi4py's, each with a handle that is made up. So they compare and
test as real ones do, and a copy such as `MPI.Request(request)` stands for the same thing. The real
MPI must never see such a handle, so the objects are made null when the run ends.
"""

import itertools
import weakref
from typing import Generic, TypeVar

from mpiad.compat.mpi4py import copy_handle
from mpiad.runtime.mpi import MPI

Handled = MPI.Request | MPI.Message | MPI.Group | MPI.Op
H = TypeVar("H", bound=Handled)
S = TypeVar("S")

# No real handle is odd and in this range: an address is even, MPICH sets one of the highest bits,
# and predefined handles are below it.
_MADE_UP = range((1 << 12) + 1, 1 << 26, 2)
_serial = itertools.count()


class Handles(Generic[S]):
    """What one rank's handles of one class stand for."""

    def __init__(self, null: Handled) -> None:
        self._null = null
        self._entries: dict[int, tuple[S, weakref.ref[Handled]]] = {}

    @property
    def held(self) -> int:
        return len(self._entries)

    def give(self, thing: H, state: S) -> H:
        """Give a null object a handle that stands for this state."""
        handle = _MADE_UP[next(_serial) % len(_MADE_UP)]
        copy_handle(thing, type(self._null).fromhandle(handle))
        self._entries[handle] = state, weakref.ref(thing)
        return thing

    def get(self, thing: Handled) -> S | None:
        entry = self._entries.get(thing.handle)
        return entry[0] if entry else None

    def retire(self, thing: Handled) -> None:
        """Make an object null. As in C, its copies keep a handle that stands for nothing."""
        if self._entries.pop(thing.handle, None):
            copy_handle(thing, self._null)

    def close(self) -> None:
        for _, reference in self._entries.values():
            if (thing := reference()) is not None:
                copy_handle(thing, self._null)
        self._entries.clear()


def is_made_up(thing: Handled) -> bool:
    return thing.handle in _MADE_UP
