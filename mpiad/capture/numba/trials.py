"""Runs of a kernel that the program must not notice, and the comparison of their results.

Two versions of a kernel can agree by chance, as on a field of zeros. So they are compared on copies
of the inputs that are slightly moved.
"""

import contextlib
import io
import math
import random
import sys
import time
import warnings
from collections.abc import Callable, Iterator, Sequence
from types import FrameType
from typing import Any

import numpy as np
from numpy import ndarray

from mpiad.capture.instrument import sources
from mpiad.capture.memory import lineage
from mpiad.capture.memory.reach import reachable
from mpiad.capture.numba.state import KernelState
from mpiad.capture.session import Call, Session, is_representable
from mpiad.kernels import generators

_MOVE = 1e-3  # Relative to an input's largest element.
_ROUNDINGS = 100
# A trial in Python may take a second, and so many times as long as the recorded run.
_SPARE_SECONDS, _TIME_FACTOR = 1, 10


@contextlib.contextmanager
def aside(session: Session) -> Iterator[None]:
    """Run a block with no output, no warnings, and no lasting effect on any random generator."""
    state = session.kept(KernelState)
    was_in_a_kernel, state.is_in_a_kernel = state.is_in_a_kernel, True
    numpys, pythons = np.random.get_state(), random.getstate()
    try:
        with (
            contextlib.redirect_stdout(io.StringIO()),
            np.errstate(all="ignore"),
            warnings.catch_warnings(action="ignore"),
            generators.preserved(),
        ):
            yield
    finally:
        state.is_in_a_kernel = was_in_a_kernel
        np.random.set_state(numpys)
        random.setstate(pythons)


@contextlib.contextmanager
def deadline(usual_seconds: float) -> Iterator[None]:
    """Raise `TimeoutError` in the user's Python once it has run far longer than it usually does.

    A loop that ends at the program's own inputs may not end at moved ones.
    """
    end = time.monotonic() + _SPARE_SECONDS + _TIME_FACTOR * usual_seconds

    def on_line(*_: object) -> Any:
        if time.monotonic() > end:
            raise TimeoutError
        return on_line

    def on_call(frame: FrameType, *_: object) -> Any:
        return None if sources.is_library(frame.f_code.co_filename) else on_line

    previous = sys.gettrace()
    sys.settrace(on_call)
    try:
        yield
    finally:
        sys.settrace(previous)


class Judge:
    """Decides whether two results of a call differ by more than rounding.

    It allows for the cancellation of terms as large as the tracked inputs.
    """

    def __init__(self, session: Session, call: Call) -> None:
        inputs = [thing for thing in lineage.exposed(call.things) if lineage.is_inexact(thing)]
        dtypes = [np.asarray(thing).dtype for thing in inputs]
        declared = str(getattr(call.function, "nopython_signatures", ""))
        if "float32" in declared or "complex64" in declared:
            dtypes.append(np.dtype(np.float32))
        self._epsilon = max((float(np.finfo(dtype).eps) for dtype in dtypes), default=0.0)
        self._size = max((_size(x) for x in inputs if session.touches(x)), default=0.0)

    def are_close(self, recorded: Any, true: Any) -> bool:
        if isinstance(true, tuple | list):
            is_alike = isinstance(recorded, tuple | list) and len(recorded) == len(true)
            return is_alike and all(map(self.are_close, recorded, true))
        if not lineage.is_inexact(true):  # Only floats have a derivative that could be wrong.
            names = true.dtype.names or () if isinstance(true, ndarray) else ()
            return all(self.are_close(recorded[name], true[name]) for name in names)
        if not is_representable(recorded) or np.shape(recorded) != np.shape(true):
            return False
        if np.all(recorded == true):
            return True
        epsilon = max(self._epsilon, float(np.finfo(np.asarray(true).dtype).eps))
        tolerance = math.sqrt(epsilon) * _size(true) + _ROUNDINGS * epsilon * self._size
        return np.allclose(recorded, true, 0, tolerance, equal_nan=True)


def _size(x: ndarray) -> float:
    return float(np.max(np.abs(x), where=np.isfinite(x), initial=0))


def shifted(generator: np.random.Generator, x: ndarray) -> ndarray:
    """A float or an array of floats, slightly increased."""
    return x + _MOVE * (_size(x) or 1) * generator.uniform(0.5, 1, np.shape(x))


def moved(session: Session, generator: np.random.Generator, thing: Any) -> Any:
    """A passive copy of an argument, with its tracked floats shifted.

    To numba it has the same type, or the kernel would be compiled anew.
    """
    if isinstance(thing, tuple | list):
        parts = (moved(session, generator, part) for part in thing)
        return getattr(type(thing), "_make", type(thing))(parts)
    is_tracked = lineage.is_inexact(thing) and session.touches(thing)
    contents = shifted(generator, thing) if is_tracked else thing
    if not isinstance(thing, ndarray):
        return type(thing)(contents) if is_tracked else thing
    if thing.flags.forc:
        twin = np.empty_like(thing)
    else:
        twin = np.empty((*thing.shape, 2), thing.dtype)[..., 0]
    twin[...] = contents
    twin.flags.writeable = thing.flags.writeable
    return twin


def moved_call(session: Session, call: Call) -> Call:
    """The call on moved copies of its arguments, which are the same each time."""
    generator = np.random.default_rng(0)
    return mapped(call, lambda thing: moved(session, generator, thing))


def mapped(call: Call, function: Callable[[object], object]) -> Call:
    return call._replace(
        args=tuple(map(function, call.args)),
        kwargs={key: function(thing) for key, thing in call.kwargs.items()},
    )


def writable_arrays(call: Call) -> list[ndarray]:
    """The arrays that a call may write to. One that is given twice is listed twice."""
    things = (
        part
        for thing in lineage.exposed(call.things)
        for part in reachable([thing], through_functions=False)
    )
    return [thing for thing in things if isinstance(thing, ndarray) and thing.flags.writeable]


def refill(arrays: Sequence[ndarray], contents: Sequence[ndarray]) -> None:
    """Write to arrays only where their contents differ, since a receive may be filling the rest."""
    for array, content in zip(arrays, contents):
        np.copyto(array, content, where=array != content)
