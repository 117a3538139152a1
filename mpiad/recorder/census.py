"""Finding all of the user's functions and MPI's windows, without walking the whole heap for every recording.

The garbage collector keeps objects by age, and moves them to its oldest generation all at once. So while the last
census is itself still in a younger one, so is everything that has been made since.
"""

import gc
import weakref
from types import FunctionType
from typing import Any

from mpiad.recorder import reach, sources
from mpiad.runtime import backend, garbage
from mpiad.runtime.mpi import MPI


class _Census:
    def __init__(self, package: str | None, found: list[weakref.ref[Any]]) -> None:
        self.package = package  # The installed one that counts as the user's.
        self.found = found


_latest: list[_Census] = []  # One at most.


def take(swap: sources.Swap) -> tuple[list[FunctionType], list[MPI.Win]]:
    if backend.model:  # Its ranks share one heap, and each sees a part.
        functions, windows = reach.instances(FunctionType, MPI.Win)
        return swap.users_among(functions), windows
    found = _found(swap)
    garbage.catch_up()  # Now, so that the next census has few objects to look at and is not overtaken.
    _latest[:] = [_Census(swap.package, found)]
    functions, windows = reach.instances_among([reference() for reference in found], FunctionType, MPI.Win)
    return functions, windows


def _found(swap: sources.Swap) -> list[weakref.ref[Any]]:
    young = gc.get_objects(0) + gc.get_objects(1)
    functions, windows, censuses = reach.instances_among(young, FunctionType, MPI.Win, _Census)
    if _latest and _latest[0] in censuses and _latest[0].package == swap.package:
        known = [reference() for reference in _latest[0].found]
        things = list({id(thing): thing for thing in (*known, *functions, *windows)}.values())
    else:
        things = gc.get_objects()
    functions, windows = reach.instances_among(things, FunctionType, MPI.Win)
    return list(map(weakref.ref, [*swap.users_among(functions), *windows]))
