"""Finding all of the user's functions and MPI's windows, without walking the whole heap for every
recording.

The garbage collector keeps objects by age, and moves them to its oldest generation all at once. So
while the last census is itself still in a younger one, so is everything that has been made since.
Before a collection would move it, the census takes in the young objects, for as long as that has
cost less than a walk would.
"""

import gc
import operator
import sys
import weakref
from types import FunctionType
from typing import Any

from mpiad.capture.instrument import sources
from mpiad.capture.memory import reach
from mpiad.runtime import backend, garbage
from mpiad.runtime.mpi import MPI


class _Census:
    def __init__(self, package: str | None, found: list[weakref.ref[Any]], budget: int) -> None:
        self.package = package  # The installed one that counts as the user's.
        self.found = found  # They may include functions that are not the user's.
        self.budget = budget  # How many more objects it may look at before collections.


_latest: list[_Census] = []  # One at most.
# The latest, during a collection for which it has been brought up to date.
_overtaken: list[_Census] = []
_heap_size = 0


def take(swap: sources.CodePatcher) -> tuple[list[FunctionType], list[MPI.Win]]:
    global _heap_size
    if backend.model:  # Its ranks share one heap, and each sees a part.
        functions, windows = reach.instances(FunctionType, MPI.Win)
        return swap.users_among(functions), windows
    if (census := _updated()) and census.package == swap.package:
        things = list({id(thing): thing for thing in map(operator.call, census.found)}.values())
    else:
        things, _heap_size = reach.on_heap(FunctionType, MPI.Win)
    functions, windows = reach.instances_among(things, FunctionType, MPI.Win)
    found = list(map(weakref.ref, [*swap.users_among(functions), *windows]))
    del things, functions, windows
    garbage.catch_up()  # Now, so that the next census has few objects to look at.
    _latest[:] = [_Census(swap.package, found, _heap_size)]
    if _around_a_collection not in gc.callbacks:
        gc.callbacks.append(_around_a_collection)
    functions, windows = reach.instances_among(
        list(map(operator.call, found)), FunctionType, MPI.Win
    )
    return functions, windows


def _updated() -> _Census | None:
    """Take the latest census, with the young objects added. None if it has grown old."""
    if not _latest:
        return None
    census = _latest.pop()
    young, count = reach.on_heap(FunctionType, MPI.Win, _Census, generations=(0, 1))
    functions, windows, censuses = reach.instances_among(young, FunctionType, MPI.Win, _Census)
    if census not in censuses:
        return None
    census.found += map(weakref.ref, [*functions, *windows])
    census.budget -= count
    return census


def _around_a_collection(phase: str, collection: dict[str, int]) -> None:
    if not collection["generation"] or sys.is_finalizing():
        return
    if phase == "start":
        _overtaken.extend(filter(None, [_updated()]))
    elif _overtaken and (census := _overtaken.pop()).budget > 0:
        _latest[:] = [_Census(census.package, census.found, census.budget)]
