"""Finite-difference slopes of an adaptive method's function, in the tracked data it can reach.

These slopes only choose steps: the derivative is still that of what is recorded. The data is moved
where it lies, since the function may fetch it from anywhere. Its entries are dealt out to a few
directions, so that a parameter with a large effect does not hide one with a small effect. The
program sees nothing of the extra calls.
"""

import contextlib
import io
from collections.abc import Callable, Iterator, Sequence

import numpy as np
from numpy import ndarray
from numpy.typing import ArrayLike

from mpiad.capture.mpi.messages import Message
from mpiad.capture.session import Session
from mpiad.capture.solvers.footprint import Footprint, SavedState
from mpiad.capture.solvers.unrecorded import Inexact, is_inexact
from mpiad.compat.numpy import view_of_number
from mpiad.runtime import backend
from mpiad.runtime.mpi import MPI

_MOST_DIRECTIONS = 4
_ABOUT_ZERO = 1e-6
_WHAT = "the same step of this adaptive method"


class Peers:
    """The ranks that a function talks to, as shown by the messages of some calls of it.

    They must call it equally often, so they agree on what steers the calls.

    Attributes:
        can_agree: Whether all of them are known to be here. Only a collective shows that of a
            communicator's ranks.
        comm: Their communicator, or None if the function talks to no other rank.
    """

    def __init__(self, messages: Sequence[Message], footprint: Footprint) -> None:
        used = {message.used for message in messages}
        is_collective = len(used) == 1 and any(message.kind == "collective" for message in messages)
        self.can_agree = not used or (is_collective and not footprint.may_give_orders)
        self.comm = next((each.comm for each in used if len(each.members) > 1), None)

    def max(self, numbers: ArrayLike) -> ndarray:
        """The elementwise maximum over the peers. Collective among them."""
        if not self.comm:
            return np.asarray(numbers)[()]
        array = np.array(numbers, np.result_type(np.asarray(numbers), float), order="C")
        request = self.comm.Iallreduce(MPI.IN_PLACE, array.reshape(-1).view(float), MPI.MAX)
        backend.current.wait(request, _WHAT)
        return array[()]


class Directions:
    """A few directions in which to move the tracked data of a footprint.

    The entries of that data are counted through, and entry i moves in direction i % count.
    `leading` is an array that the caller moves itself, such as an ODE's state. If it `is_tracked`,
    its entries are counted first.

    Attributes:
        count: The number of directions, the same on all peers.
        leading: A row for each direction, with the change of the caller's array.
        has_zeros: For each direction, whether it moves an entry that is about zero.
        step: The relative size of a finite difference.
    """

    def __init__(
        self,
        session: Session,
        footprint: Footprint,
        leading: ndarray,
        is_tracked: bool,
        peers: Peers,
    ) -> None:
        places = map(_memory, tracked(session, footprint))
        self._places = [place for place in places if place.flags.writeable]
        sizes = [leading.size * is_tracked, *(place.size for place in self._places)]
        self.count = _MOST_DIRECTIONS if peers.comm else min(_MOST_DIRECTIONS, sum(sizes))
        self._starts = np.cumsum(sizes)
        self.leading = is_tracked * np.array(
            [self._change(leading, 0, n, False) for n in range(self.count)]
        )
        self._changes: dict[tuple[int, bool], list[ndarray]] = {}
        # The function's own values say nothing of what a parameter would do that is about zero.
        zeros = [
            start + np.flatnonzero(np.abs(x) < _ABOUT_ZERO)
            for x, start in zip(self._places, self._starts)
        ]
        with_zeros = np.concatenate([[], *zeros]) % max(1, self.count)
        self.has_zeros = peers.max(np.isin(range(self.count), with_zeros)) > 0
        epsilon = float(peers.max(max(np.finfo(x.dtype).eps for x in (leading, *self._places))))
        # For hvp, second-order terms must show too.
        self.step = epsilon ** (0.2 if session.is_one_jaxpr else 0.38)
        self.noise = 50 * epsilon / self.step  # Of a slope, relative to the function's value.
        # Otherwise entries below 1 move as if they were 1, since they may be a start near 0.
        self.is_relative = False

    @contextlib.contextmanager
    def moved(self, number: int, step: float) -> Iterator[None]:
        """Move the data in place along one direction, for the length of the block."""
        originals = [place.copy() for place in self._places]
        if (key := (number, self.is_relative)) not in self._changes:
            self._changes[key] = [
                self._change(x, start, *key) for x, start in zip(originals, self._starts)
            ]
        try:
            for place, original, change in zip(self._places, originals, self._changes[key]):
                place[...] = original + step * change
            yield
        finally:
            for place, original in zip(self._places, originals):
                place[...] = original

    def change(
        self, number: int, step: float, base: ndarray, function: Callable[[float], ndarray]
    ) -> ndarray:
        """`function(step) - base`, with the data moved by the step.

        Zero if the function fails on both sides.
        """
        for sign in (1, -1):
            with contextlib.suppress(Exception), self.moved(number, sign * step):
                if np.isfinite(difference := sign * (function(sign * step) - base)).all():
                    return difference
        return np.zeros_like(base)

    def _change(self, x: ndarray, start: int, number: int, is_relative: bool) -> ndarray:
        """The change of `x` along a direction, if its entries are counted from `start`."""
        counts = start + np.arange(x.size).reshape(x.shape)
        sizes = np.where(x == 0, 1, np.abs(x)) if is_relative else np.maximum(np.abs(x), 1)
        # Irregular weights keep the effects of several entries from cancelling.
        weights = 0.5 + counts**2 * 0.6180339887 % 1
        is_moved = (counts % self.count == number) & np.isfinite(x)
        phase = 1 + 0.6j if x.dtype.kind == "c" else 1
        return np.where(is_moved, sizes * weights, 0) * phase


def tracked(session: Session, footprint: Footprint) -> list[Inexact]:
    """The floats and arrays in a footprint that the recording tracks."""
    return [
        thing for thing in footprint.things if is_inexact(thing) and session.shadow.knows(thing)
    ]


def _memory(thing: Inexact) -> ndarray:
    """An array over the memory of a tracked array or number.

    A tracked number is an object that the recorded run has made, so no constant shares it.
    """
    if isinstance(thing, ndarray):
        return np.asarray(thing)
    return view_of_number(thing)


@contextlib.contextmanager
def unnoticed(session: Session, footprint: Footprint, is_recorded: bool = False) -> Iterator[None]:
    """Undo what the block prints, draws and stores, for calls the program would not have made.

    If the calls are recorded, tracked arrays keep their new contents, which the tape now describes.
    """
    saved = SavedState(footprint)
    try:
        with contextlib.redirect_stdout(io.StringIO()), np.errstate(all="ignore"):
            yield
    finally:
        saved.restore(keeps=lambda array: is_recorded and session.touches(array))
