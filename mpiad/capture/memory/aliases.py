"""Array arguments that the function also reaches by another name.

An example is `grad(solver.misfit)(solver.u)`. The function gets a copy of each argument, and what
it reads through the other name is a constant: in `grad(f)(x0)`, a prior `x0` stays where it is.
That gives the plain call's value until the function writes through one name and then uses the
other. At that moment the write is repeated on the other array, in memory and on the tape, and the
two count as one variable.
"""

import threading
from collections import defaultdict
from collections.abc import Hashable
from dataclasses import dataclass, field

import numpy as np
from numpy import ndarray
from numpy.lib.array_utils import byte_bounds

from mpiad.capture.memory.buffers import origin
from mpiad.capture.session import Session
from mpiad.trace.tape import Node, Op, Value
from mpiad.typing import Array

_AMBIGUOUS = (
    "The function has written to an argument, and here uses the same memory by another name.\n"
    "Pass a copy of the array, so that each name has its own."
)


@dataclass(eq=False)
class _ArrayArgument:
    original: ndarray  # The caller's.
    copy: ndarray  # The function's.
    passed: ndarray  # What both held at the start.
    seed: Value
    agreed: ndarray  # What both held when they were last equal.
    # The versions of the two arrays at that time, by identity.
    versions: dict[int, Hashable] = field(default_factory=dict)
    overlapping: "list[_ArrayArgument]" = field(default_factory=list)
    named: Node | None = None  # What the original held at the start, once the function has used it.
    # Whether the original holds what was written to the copy, and nothing of its own.
    is_lent: bool = False


class Aliases:
    """Keeps the function's copy of each array argument in step with the caller's array."""

    def __init__(self, session: Session) -> None:
        self._session = session
        self._is_busy = False  # Repeating a write uses the watched arrays itself.
        self._by_owner = defaultdict[int, list[_ArrayArgument]](list)  # By the original's owner.
        self._by_copy: dict[int, _ArrayArgument] = {}
        session.shadow.on_watched = self._used

    def add(self, original: ndarray, copy: ndarray, passed: ndarray, seed: Value) -> None:
        if original.size and original.flags.writeable:
            argument = self._by_copy[id(copy)] = _ArrayArgument(
                original, copy, passed, seed, passed
            )
            argument.versions[id(copy)] = self._version(copy)
            self._by_owner[id(origin(original)[0])].append(argument)

    def watch(self) -> None:
        """Have the shadow report every use of the originals, once all arguments are added."""
        watched = self._session.shadow.watched
        for owner, arguments in self._by_owner.items():
            watched.add(owner)
            earlier: list[_ArrayArgument] = []
            for argument in sorted(arguments, key=lambda argument: byte_bounds(argument.original)):
                memory = argument.original
                earlier = [x for x in earlier if np.may_share_memory(x.original, memory)]
                for other in earlier:
                    if np.shares_memory(other.original, memory):
                        other.overlapping.append(argument)
                        argument.overlapping.append(other)
                        watched |= {id(other.copy), id(argument.copy)}
                earlier.append(argument)

    def restore(self) -> None:
        """Stop watching, and undo what was repeated on the caller's arrays.

        A function may overwrite its parameter without changing the caller's array.
        """
        self._session.shadow.watched.clear()
        # The callback would make a cycle, and only the collector could then free the tape.
        self._session.shadow.on_watched = lambda array, owner: None
        for argument in self._by_copy.values():
            if argument.is_lent and _are_equal(argument.original, argument.agreed):
                argument.original[...] = argument.passed

    def _used(self, array: ndarray, owner: int) -> None:
        if self._is_busy or threading.get_ident() != self._session.thread:
            return
        self._is_busy = True
        try:
            if argument := self._by_copy.get(owner):
                self._copy_used(argument)
            for argument in self._by_owner.get(owner, ()):
                if np.shares_memory(array, argument.original):
                    self._original_used(argument)
        finally:
            self._is_busy = False

    def _copy_used(self, argument: _ArrayArgument) -> None:
        if any(self._has_changed(other, other.copy) for other in argument.overlapping):
            self._session.tape.refuse(argument.seed, _AMBIGUOUS)
            argument.overlapping = []
        if argument.named and self._has_changed(argument, argument.original):
            self._repeat(argument, argument.original, argument.copy)
            argument.is_lent = False

    def _original_used(self, argument: _ArrayArgument) -> None:
        tape, shadow = self._session.tape, self._session.shadow
        if argument.named is None:
            # A node, since it is not yet known whether this is a constant.
            start = tape.constant(argument.passed)
            argument.named = tape.add(Op(_same), [start], argument.seed.type)
            shadow.write(np.asarray(argument.original), argument.named.outputs[0])
            argument.versions[id(argument.original)] = self._version(argument.original)
            shadow.watched.add(id(argument.copy))
        if self._has_changed(argument, argument.copy):
            argument.is_lent |= argument.agreed is argument.passed
            self._repeat(argument, argument.copy, argument.original)

    def _repeat(self, argument: _ArrayArgument, source: ndarray, target: ndarray) -> None:
        """Make the target what the source has become, in memory and on the tape."""
        session = self._session
        if not _are_equal(target, argument.agreed):
            session.tape.refuse(argument.seed, _AMBIGUOUS)
        target[...] = argument.agreed = np.array(source)
        session.shadow.write(np.asarray(target), session.shadow.read(np.asarray(source)))
        argument.versions = {id(array): self._version(array) for array in (source, target)}
        if argument.named:
            argument.named.inputs = [argument.seed]
        session.unguardable([argument.seed])  # Another call may get another array.

    def _has_changed(self, argument: _ArrayArgument, array: ndarray) -> bool:
        version = self._version(array)
        if version is not None and version == argument.versions[id(array)]:
            return False
        argument.versions[id(array)] = version
        return not _are_equal(array, argument.agreed)

    def _version(self, array: ndarray) -> Hashable:
        """A mark that changes with each write. None if writes to the array go unseen."""
        buffer = self._session.shadow.find(array)
        return buffer and (buffer.value, buffer.writes)


def _same(x: Array) -> Array:
    return x


def _are_equal(a: ndarray, b: ndarray) -> bool:
    return np.array_equal(a, b, equal_nan=True)
