"""Finding the user's functions and MPI's windows without walking the heap for every recording.

The garbage collector keeps objects by age, and moves them to its oldest generation all at once. So
while the last census is itself still in a younger one, so is everything that has been made since,
and only the young generations have to be looked at. Before a collection would move it, the census
takes in the young objects, for as long as that has cost less than a walk would.
"""

import gc
import operator
import sys
import weakref
from types import FunctionType

from mpiad.capture.instrument import heap, sources
from mpiad.runtime import backend, garbage
from mpiad.runtime.mpi import MPI


class _Census:
    """What was found. Its own age tells which objects are newer."""

    def __init__(self, package: str | None, found: list[weakref.ref[object]], budget: int) -> None:
        self.package = package  # The installed one that counts as the user's.
        self.found = found  # They may include functions that are not the user's.
        self.budget = budget  # How many more objects it may look at before collections.


class _CensusTaker:
    """Keeps the latest census up to date, from a callback of the collector's."""

    def __init__(self) -> None:
        # One at most in each. Popping is atomic, and a collection may start on any thread.
        self._latest: list[_Census] = []
        self._overtaken: list[_Census] = []  # The latest, during a collection.
        self._heap_size = 0

    def take(self, patcher: sources.CodePatcher) -> tuple[list[FunctionType], list[MPI.Win]]:
        census = self._updated()
        if census and census.package == patcher.package:
            things = list({id(thing): thing for thing in map(operator.call, census.found)}.values())
        else:
            things, self._heap_size = heap.on_heap(FunctionType, MPI.Win)
        functions, windows = heap.instances_among(things, FunctionType, MPI.Win)
        found = list(map(weakref.ref, [*patcher.users_among(functions), *windows]))
        del things, functions, windows
        garbage.catch_up()  # Now, so that the next census has few objects to look at.
        self._latest[:] = [_Census(patcher.package, found, self._heap_size)]
        if self._around_a_collection not in gc.callbacks:
            gc.callbacks.append(self._around_a_collection)
        survivors = list(map(operator.call, found))
        functions, windows = heap.instances_among(survivors, FunctionType, MPI.Win)
        return functions, windows

    def peek(self, patcher: sources.CodePatcher) -> list[FunctionType]:
        young, _ = heap.on_heap(FunctionType, _Census, generations=(0, 1))
        functions, censuses = heap.instances_among(young, FunctionType, _Census)
        for census in self._latest[:]:
            if census in censuses and census.package == patcher.package:
                older = list(map(operator.call, census.found))
                return functions + heap.instances_among(older, FunctionType)[0]
        return heap.instances(FunctionType)[0]

    def _updated(self) -> _Census | None:
        """Take the latest census, with the young objects added. None if it has grown old."""
        if not self._latest:
            return None
        census = self._latest.pop()
        young, count = heap.on_heap(FunctionType, MPI.Win, _Census, generations=(0, 1))
        functions, windows, censuses = heap.instances_among(young, FunctionType, MPI.Win, _Census)
        if census not in censuses:
            return None
        census.found += map(weakref.ref, [*functions, *windows])
        census.budget -= count
        return census

    def _around_a_collection(self, phase: str, collection: dict[str, int]) -> None:
        if not collection["generation"] or sys.is_finalizing():
            return
        if phase == "start":
            if census := self._updated():
                self._overtaken.append(census)
        elif self._overtaken:
            census = self._overtaken.pop()
            if census.budget > 0:  # A copy is young again.
                self._latest[:] = [_Census(census.package, census.found, census.budget)]


_taker = _CensusTaker()


def take(patcher: sources.CodePatcher) -> tuple[list[FunctionType], list[MPI.Win]]:
    """All of the user's functions that are alive, and all windows."""
    if backend.current.may_share_process:  # Each rank sees its own part of the heap.
        functions, windows = heap.instances(FunctionType, MPI.Win)
        return patcher.users_among(functions), windows
    return _taker.take(patcher)


def peek(patcher: sources.CodePatcher) -> list[FunctionType]:
    """Functions that include all of the user's, some perhaps twice.

    Unlike `take`, this starts no collection, so it may be called in the middle of a recording.
    """
    if backend.current.may_share_process:
        return heap.instances(FunctionType)[0]
    return _taker.peek(patcher)
