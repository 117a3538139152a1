"""What a survey puts aside, and whether it is right to.

A name that the code only stores to or prints is *put aside*: it cannot change the result, only what
the function leaves behind. `showing` finds such names in the syntax of one function. This module
checks them against the objects that they stand for, and against all the other functions.
"""

import os
from collections import deque
from collections.abc import Callable, Container
from types import ModuleType
from typing import Any

import numpy as np
from numpy import ndarray

from mpiad.capture.memory.buffers import origin
from mpiad.capture.outside import libraries
from mpiad.capture.outside.mentions import Mentions
from mpiad.capture.outside.plain import ATOMS, CONTAINERS, FEW
from mpiad.runtime.mpi import MPI

_STORES = CONTAINERS | {ndarray, int, float, np.float64}


class Aside:
    """The names that one walk has put aside, and what it has assumed in doing so.

    `seen` has the identities of the things that the walk has followed, and `is_in_use` says whether
    that of an array's owner belongs to one of those or to an argument.
    """

    def __init__(
        self,
        is_users: Callable[[Any], bool],
        seen: Container[int],
        is_in_use: Callable[[int], bool],
    ) -> None:
        self._is_users, self._seen, self._is_in_use = is_users, seen, is_in_use
        self.named: list[tuple[str, object]] = []
        self.attributes: set[str] = set()  # The names of those that are attributes.
        # What `mark` finds. The marks are None if they are too much to compare.
        self.marks: list[object] | None = []
        self.things: list[object] = []
        self._own_callees: set[str] = set()  # The names of callables that are not a library's.
        # These five are as in `Mentions`, for all functions together.
        self._callees: set[str] = set()
        self._stores: set[str] = set()
        self._rebound: set[str] = set()
        self._updated: set[str] = set()
        self._holding: set[str] = set()

    def note_function(self, found: Mentions) -> None:
        self.attributes.update(found.aside.intersection(found.attributes))
        self._callees |= found.callees
        self._stores |= found.stores
        self._rebound |= found.rebound
        self._updated |= found.updated
        self._holding |= found.holding

    def note_followed(self, name: str, thing: object) -> None:
        is_new_callee = callable(thing) and name not in self._own_callees
        if is_new_callee and not libraries.is_own_member(thing, self._is_users):
            self._own_callees.add(name)

    def suspects(self, read: set[str]) -> set[str]:
        """The names that were wrongly taken for those of a library's functions or of stores.

        Some code may read each name in `read`.
        """
        containers = {name for name, thing in self.named if type(thing) in _STORES}
        others = {name for name, thing in self.named if type(thing) not in _STORES}
        may_have_aliases = self._rebound | (self._updated & self._holding)
        unread = containers - others - read - may_have_aliases
        return (self._callees & self._own_callees) | (self._stores - unread)

    def is_apart(self, thing: Any, depth: int = 2) -> bool:
        """Whether using the thing runs no code of the user's, and changes nothing else named."""
        kind = type(thing)
        if kind in ATOMS or (kind is tuple and not depth):
            return True
        if kind is ndarray:
            owner, lender = origin(thing)
            return lender is None and not self._is_in_use(id(owner))
        if kind in CONTAINERS:
            parts = thing.values() if isinstance(thing, dict) else thing
            latest = deque(parts, FEW if depth else 0)
            is_own = kind is tuple or id(thing) not in self._seen
            return is_own and all(self.is_apart(part, depth - 1) for part in latest)
        is_code = isinstance(thing, ModuleType) or callable(thing) or hasattr(kind, "__get__")
        has_fields = self._is_users(kind) or libraries.is_a_namespace(kind)
        return not (is_code or has_fields or id(thing) in self._seen)

    def mark(self) -> None:
        """Make marks that are equal for two walks only if the same things were put aside."""
        for _, thing in self.named:
            self._mark(thing)

    def _mark(self, thing: Any) -> None:
        if self.marks is None or libraries.is_an_outlet(thing) or isinstance(thing, MPI.Comm):
            return
        self.things.append(thing)
        if type(thing) in ATOMS or isinstance(thing, os.PathLike):
            self.marks.append(repr(thing))
        elif type(thing) in CONTAINERS and len(thing) <= FEW:
            self.marks.append(len(thing))
            for part in (*thing, *thing.values()) if isinstance(thing, dict) else thing:
                self._mark(part)
        else:
            self.marks = None
