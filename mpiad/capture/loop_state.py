"""Variables that enter a loop passive and become active in it, such as a field that starts at rest.

A recording does not show what the first iteration does to such *late state*: it has constants for
that work and its messages. A printed adjoint would need that iteration written out. So one
recording finds the late state, and a second takes it for active from the start of its loop.

Taking passive data for active changes no result. It only puts more of the program on the tape.
"""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field
from types import FrameType, FunctionType, ModuleType
from typing import Any, NamedTuple

import numpy as np

from mpiad.capture.memory.buffers import SCALAR_TYPES, TRACKED_DTYPES, origin
from mpiad.capture.outside.reruns import Rerun
from mpiad.capture.session import Session, fresh
from mpiad.compat import cpython
from mpiad.errors import Site
from mpiad.trace import evening, tape_ops
from mpiad.trace.tape import Marker, Node, Op, Value

_DEEPEST = 2  # As in `self.fields["u"]`.
_MOST_ITEMS = 64  # A larger container holds data, and no variables.

_Lines = tuple[Site, ...]  # The calls that lead to a loop, and the loop.
_Path = tuple[object, ...]  # A variable's name, and the attributes and keys that follow it.
StateVariable = tuple[_Lines, _Path]


class LateState(NamedTuple):
    """What one rank has found."""

    uneven: frozenset[_Lines] = frozenset()  # The loops whose first iteration is unlike the others.
    variables: frozenset[StateVariable] = frozenset()
    may_run_again: bool = True


def worth_starting_early(by_rank: Sequence[LateState]) -> set[StateVariable]:
    """Any rank's late state in the loops that start unevenly on any."""
    if not all(found.may_run_again for found in by_rank):
        return set()
    uneven = {lines for found in by_rank for lines in found.uneven}
    return {variable for found in by_rank for variable in found.variables if variable[0] in uneven}


@dataclass
class _Run:
    """The first run of a loop, with its variables' values. None stands for an untracked one."""

    marker: Marker
    at_the_start: dict[_Path, Value | None]
    later: dict[_Path, Value | None] = field(default_factory=dict)
    iterations: int = 0


class LoopState:
    """Watches the variables of a recording's loops, and makes those active that are `early`."""

    def __init__(self, session: Session, early: Collection[StateVariable]) -> None:
        self._session, self._early = session, early
        self.rerun = Rerun()
        self._first_runs: dict[_Lines, _Run] = {}
        # Innermost last. As in `rolling`, a loop ends when one around it goes on.
        self._open: dict[Marker, _Run | None] = {}

    def at_iteration(self, marker: Marker, frames: Sequence[FrameType]) -> None:
        """Note that an iteration is about to start in the last of the user's frames."""
        if marker not in self._open:
            self._open[marker] = self._begin(marker, frames)
            return
        while next(reversed(self._open)) != marker:
            self._open.popitem()
        if run := self._open[marker]:
            run.iterations += 1
            # No hook tells which iteration is the last, and activity may take many to get here.
            if run.iterations.bit_count() == 1:
                run.later = self._values(frames[-1])

    def late(self, pruned: Sequence[Node | Marker]) -> LateState:
        """The late state, once the tape is linked and pruned."""
        runs = self._first_runs
        uneven = evening.starting_unevenly(pruned)
        variables = (
            (lines, path)
            for lines, run in runs.items()
            for path, first in run.at_the_start.items()
            if _is_active(run.later.get(path)) and not _is_active(first)
        )
        return LateState(
            frozenset(lines for lines, run in runs.items() if run.marker in uneven),
            frozenset(variables),
            self.rerun.is_harmless,
        )

    def _begin(self, marker: Marker, frames: Sequence[FrameType]) -> _Run | None:
        lines = tuple(Site(frame.f_code.co_filename, frame.f_lineno or 0) for frame in frames)
        if paths := {path for loop, path in self._early if loop == lines}:
            for path, holder, thing in list(self._variables(frames[-1])):
                if path in paths:
                    self._session.tape.site = lines[-1]._replace(variable=_name(path))
                    self._activate(thing, holder, path[-1])
        if self._early or lines in self._first_runs:
            return None
        self._first_runs[lines] = _Run(marker, self._values(frames[-1]))
        return self._first_runs[lines]

    def _activate(self, thing: Any, holder: Any, key: Any) -> None:
        shadow = self._session.shadow
        if isinstance(thing, np.ndarray):
            buffer = shadow.held(thing)
            if buffer and buffer.is_readable and not buffer.transits:
                buffer.value = self._active_copy(buffer.value)
        elif not isinstance(holder, tuple):
            # A literal is one object wherever its code has it, so the variable gets its own.
            number = fresh(thing)
            shadow.track(number, self._active_copy(self._session.operand(thing)))
            if isinstance(holder, FrameType):
                cpython.set_local(holder, key, number)
            else:
                holder[key] = number

    def _active_copy(self, value: Value) -> Value:
        shape, dtype = value.type
        op = Op.of(tape_ops.convert, shape=shape, dtype=dtype)
        copy = self._session.tape.emit(op, (value,), value.type)
        copy.is_active = True
        return copy

    def _values(self, frame: FrameType) -> dict[_Path, Value | None]:
        cause = self._session.shadow.cause
        return {path: cause(thing) for path, _, thing in self._variables(frame)}

    def _variables(self, frame: FrameType) -> Iterator[tuple[_Path, object, object]]:
        """The floats and arrays of floats that a frame can name, each with what holds it."""
        own = {} if frame.f_locals is frame.f_globals else dict(frame.f_locals)
        for name, thing in (frame.f_globals | own).items():
            if not name.startswith("__"):
                yield from self._within((name,), frame if name in own else frame.f_globals, thing)

    def _within(
        self, path: _Path, holder: object, thing: Any
    ) -> Iterator[tuple[_Path, object, object]]:
        if type(thing) in SCALAR_TYPES or (type(thing) is np.ndarray and self._is_plain(thing)):
            yield path, holder, thing
        elif len(path) <= _DEEPEST and 0 < len(items := _items(thing)) <= _MOST_ITEMS:
            for key, item in list(items.items() if isinstance(items, dict) else enumerate(items)):
                if type(key) in (str, int):
                    yield from self._within((*path, key), items, item)

    def _is_plain(self, array: np.ndarray) -> bool:
        """Whether the array has floats of its own, and a look at it counts as no use of it."""
        owner, lender = origin(array)
        has_floats = array.size > 0 and array.dtype in TRACKED_DTYPES and array.dtype == owner.dtype
        return has_floats and lender is None and id(owner) not in self._session.shadow.watched


def _items(thing: Any) -> Any:
    """A container itself, or an object's attributes. None of the user's code runs for that."""
    kind = type(thing)
    if kind in (dict, list, tuple):
        return thing
    if issubclass(kind, type | ModuleType | FunctionType):
        return ()
    try:
        return object.__getattribute__(thing, "__dict__")
    except (AttributeError, TypeError):
        return ()


def _name(path: _Path) -> str:
    return next(step for step in reversed(path) if isinstance(step, str))


def _is_active(value: Value | None) -> bool:
    return value is not None and value.is_active
