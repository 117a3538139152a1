"""Seeing the program's own loads and stores, in memory that MPI may be using.

Reading leaves no trace in memory. So while a rank has a receive open or a window, Python reports
each line of the program's that is about to run, and `touches` says which bytes that will use.
"""

import dis
import itertools
import linecache
import sys
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from types import CodeType, FrameType
from typing import Any, ClassVar, NamedTuple

from numpy.lib.array_utils import byte_bounds

from mpiad.compat.cpython import TRACES_BY_THREAD
from mpiad.errors import Site
from mpiad.mpi_model import ByteRuns
from mpiad.scripts import is_library
from mpiad.verifier.mpi.touches import Event, FrameValues, Pause, Touch, events_by_line

# A line that has run so often with no array near the watched memory is not looked at again.
_MOST_MISSES = 1000
# The instructions with which a line begins. At any other, Python only returns to it.
_OPENINGS = ("LOAD", "PUSH", "NOP", "BUILD")


class WatchedMemory(NamedTuple):
    """The bounds of some memory. `notify` gets a touch's bytes, if it is a store, and its line."""

    low: int
    high: int
    notify: Callable[[ByteRuns, bool, Site], None]


class Tracer:
    """One rank's watch on its own lines. It rests during calls of MPI."""

    # Where it takes long to start or stop the only tracer, one rank's never rests.
    _sleepless: ClassVar["Tracer | None"] = None

    def __init__(self) -> None:
        self.watched: dict[object, WatchedMemory] = {}  # By owner.
        self._files: dict[str, Mapping[int, Sequence[Event]]] = {}
        # What follows a call of MPI on its line, by the id of its code and its instruction.
        self._rests: dict[tuple[int, int], tuple[CodeType, Sequence[Event]]] = {}
        self._misses = Counter[tuple[str, int]]()
        self._is_on = False
        self._outer: Any = None  # A debugger's or a profiler's trace function.

    def rest(self) -> None:
        if self._is_on and not TRACES_BY_THREAD:
            Tracer._sleepless = Tracer._sleepless or self
        if Tracer._sleepless is not self:
            self.stop()

    def stop(self) -> None:
        if Tracer._sleepless is self:
            Tracer._sleepless = None
        if self._is_on:
            self._is_on = False
            sys.settrace(self._outer)

    def resume(self, caller: FrameType) -> None:
        """Watch the rest of the line whose call of MPI is returning, and the lines after it."""
        frame: FrameType | None = caller
        while frame:
            if frame.f_trace == self._on_event:
                break  # The frames outside it have been given the same.
            if self._is_traced(frame):
                frame.f_trace = self._on_event
            frame = frame.f_back
        place = id(caller.f_code), caller.f_lasti
        if place not in self._rests:
            events = self._events(caller) if self._is_traced(caller) else ()
            self._rests[place] = caller.f_code, _after_the_call(events, caller)
        if rest := self._rests[place][1]:
            self._examine(caller, rest)
        if not self._is_on:
            self._is_on = True
            self._outer = sys.gettrace()
            sys.settrace(self._on_call)

    def _is_traced(self, frame: FrameType) -> bool:
        code = frame.f_code
        is_expression = code.co_name.startswith("<") and code.co_name != "<module>"
        return not is_library(code.co_filename) and not is_expression

    def _on_call(self, frame: FrameType, event: str, argument: object) -> Any:
        return self._on_event if self.watched and self._is_traced(frame) else None

    def _on_event(self, frame: FrameType, event: str, argument: object) -> Any:
        if event == "line" and self.watched and (events := self._events(frame)):
            line = frame.f_code.co_filename, frame.f_lineno
            if self._misses[line] < _MOST_MISSES and _begins_its_line(frame):
                self._misses[line] = 0 if self._examine(frame, events) else self._misses[line] + 1
        return self._on_event

    def _events(self, frame: FrameType) -> Sequence[Event]:
        file = frame.f_code.co_filename
        if file not in self._files:
            linecache.checkcache(file)
            self._files[file] = events_by_line("".join(linecache.getlines(file)))
        return self._files[file].get(frame.f_lineno, ())

    def _examine(self, frame: FrameType, events: Sequence[Event]) -> bool:
        """Pass on the touches. Returns whether any was in an array that reaches watched memory."""
        if not events:
            return False
        scope = FrameValues(frame)
        is_near = False
        for event in events:
            if isinstance(event, Pause):
                if not scope.lets_pass(event):
                    break
            elif selection := scope.selection(event):
                low, high = byte_bounds(selection.array)
                near = [w for w in self.watched.values() if w.low < high and low < w.high]
                is_near |= bool(near)
                if near and (runs := selection.runs()):
                    site = Site(frame.f_code.co_filename, frame.f_lineno)
                    for watched in near:
                        watched.notify(runs, selection.is_store, site)
        return is_near


def _begins_its_line(frame: FrameType) -> bool:
    code, place = frame.f_code.co_code, frame.f_lasti
    while code[place] == dis.EXTENDED_ARG:
        place += 2
    return dis.opname[code[place]].startswith(_OPENINGS)


def _after_the_call(events: Sequence[Event], frame: FrameType) -> Sequence[Event]:
    if not any(isinstance(event, Pause) for event in events[:-1]):
        return ()
    positions = itertools.islice(frame.f_code.co_positions(), frame.f_lasti // 2, None)
    _, line, _, column = next(positions)
    for place, event in enumerate(events):
        node = event.node
        if isinstance(event, Pause) and (node.end_lineno, node.end_col_offset) == (line, column):
            rest = events[place + 1 :]
            return rest if any(isinstance(later, Touch) for later in rest) else ()
    return ()
