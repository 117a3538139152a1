"""One recording in progress, and the steps that every kind of recorded call is made of.

A *handler* takes the session and a `Call`. It gets the values of the operands, makes the real call,
notes with `define`, `assign` or `lose` what the result is on the tape, and returns the result. If
it cannot cover the arguments, it raises `Unsupported` before it makes the call.

A *guard* is a node that says whether a decision on tracked data still comes out as it did. The
recording can be replayed at other arguments only if all its guards hold.
"""

import copy
import functools
import threading
import time
from collections import deque
from collections.abc import Callable, Container, Iterable, MutableMapping, Sequence
from typing import Any, NamedTuple, TypeVar, cast

import jax
import numpy as np
from numpy import ndarray

from mpiad.capture.decisions.log import Decisions
from mpiad.capture.decisions.selectors import Selectors
from mpiad.capture.dispatch.numbers import FLOATS, Numbers
from mpiad.capture.memory.buffers import SCALAR_TYPES, TRACKED_DTYPES
from mpiad.capture.memory.reach import reachable
from mpiad.capture.memory.shadow import Shadow
from mpiad.capture.mpi.messages import Log
from mpiad.errors import Site, user_site
from mpiad.trace import tape_ops
from mpiad.trace.call_stacks import TapeWithCalls
from mpiad.trace.sites import site_number
from mpiad.trace.tape import Node, Op, Tape, Type, Value
from mpiad.typing import Shape, UserFunction

T = TypeVar("T")

_HARMLESS_OVERRIDES = {
    *("__new__", "__init__", "__array_finalize__", "__array_priority__", "__repr__", "__str__"),
    *("__doc__", "__module__", "__reduce__", "__setstate__"),
}


@functools.lru_cache(maxsize=1024)
def _is_array_type(kind: type) -> bool:
    """Whether the class is ndarray, np.matrix, or a subclass that only adds to ndarray.

    One that changes what ndarray's methods do, as a masked array does, is not.
    """
    if kind in (np.memmap, np.matrix) or not issubclass(kind, ndarray):
        return issubclass(kind, ndarray)
    added = {name for base in kind.__mro__ if base not in ndarray.__mro__ for name in vars(base)}
    return (added & set(dir(ndarray))) <= _HARMLESS_OVERRIDES


class _ArrayTypes:
    """The classes of arrays that the recorder can follow, as a container to test with `in`."""

    __contains__ = staticmethod(_is_array_type)


ARRAY_TYPES = cast(Container[type], _ArrayTypes())
_PASSIVE_TYPES = frozenset({int, bool, str, type(None), type(...), type})
_SCALAR_DTYPES: dict[type, np.dtype] = {kind: np.dtype(kind) for kind in SCALAR_TYPES}
_GUARD = Op(tape_ops.guard)


class Unsupported(Exception):
    """The call, which has not run yet, has arguments that its rule does not cover."""


class Call(NamedTuple):
    """A call that is about to run. A method's object is its first argument."""

    function: UserFunction
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    site: Site

    def run(self) -> Any:
        return self.function(*self.args, **self.kwargs)

    @property
    def things(self) -> tuple[Any, ...]:
        """All arguments, with the values of the keywords last."""
        return (*self.args, *self.kwargs.values())


class Session:
    """The tape of one recording, and all that the handlers know about the running program.

    With `in_blocks`, the tape is to be cut into blocks, and work on single numbers may take the
    short way. With `keeps_guards`, it is to be valid at other arguments too.
    """

    def __init__(self, in_blocks: bool, keeps_guards: bool, is_printed: bool = False) -> None:
        self.tape = TapeWithCalls() if is_printed else Tape()
        self.keeps_guards = keeps_guards
        self.shadow = Shadow(self.tape, shares_fields=not is_printed)
        if isinstance(self.tape, TapeWithCalls):
            self.tape.tracked = self.shadow.scalars
        self.decisions = Decisions(self.tape, may_redecide=not is_printed)
        self.selectors: Selectors | None = None  # If the recording is to be replayed.
        # One jaxpr has no place for a flat stretch.
        self.numbers = Numbers(self.shadow, self.decisions, keeps_guards) if in_blocks else None
        self.log = Log(self.tape)
        # Whether all of the program has to be a jaxpr, even if a call needs a block of its own.
        self.is_one_jaxpr = False
        self.allows_implicit = True  # Whether `mpiad.implicit` gets its block all the same.
        # Whether the adjoint is to be printed. Its jaxpr may then have equations for kernels.
        self.is_printed = is_printed
        self.thread = threading.get_ident()
        self.started = time.time()
        self.is_over = False
        # What has gone where later calls might fetch it from, by place.
        self.escaped: dict[str, Value] = {}
        # Arrays over each library's memory.
        self.lent: dict[str, MutableMapping[int, ndarray]] = {}
        self.exposed: dict[int, ndarray] = {}  # Arrays whose address the program has taken.
        self.unknown_lines: set[Site] = set()  # Those of the calls that are in no table.
        self.roots: list[object] = []  # What leads to the arrays from before the call.
        # Given each function that the program calls and its stand-in, it returns the one to call.
        self.on_call: Callable[[object, UserFunction, Site], UserFunction] | None = None
        # The lines that only show what they compute, by file and number, and the guards made there.
        self.shown_lines: Container[tuple[str, int]] = ()
        self.shown_guards: list[Node] = []
        self._kept: dict[type, object] = {}

    def kept(self, kind: type[T]) -> T:
        """The one object of a class that this recording has. A module keeps its state in it."""
        if kind not in self._kept:
            self._kept[kind] = kind()
        return cast(T, self._kept[kind])

    def causes(self, things: Iterable[object]) -> list[Value]:
        """The tracked values that can be reached from these things."""
        return list(dict.fromkeys(filter(None, map(self.shadow.cause, reachable(things)))))

    def touches(self, *things: Any) -> bool:
        """Whether any tracked data can be reached from the things."""
        shadow, masks = self.shadow, self.decisions.masks
        for thing in things:
            kind = type(thing)
            if kind in SCALAR_TYPES:
                if id(thing) in shadow.scalars:
                    return True
            elif kind is ndarray and not thing.dtype.hasobject:
                if shadow.find(thing) or (masks.known and masks.owns(thing)):
                    return True
                if self.selectors and self.selectors.is_selecting(thing):
                    return True
            elif kind in _PASSIVE_TYPES:
                continue
            elif kind is list or kind is tuple:
                if thing and type(thing[0]) is ndarray and shadow.find(thing[0]):
                    return True
                is_passive = kind is tuple and _PASSIVE_TYPES.issuperset(map(type, thing))
                if not is_passive and any(map(shadow.knows, reachable([thing]))):
                    return True
            elif any(map(shadow.knows, reachable([thing]))):
                return True
        return False

    def operand(self, thing: Any) -> Value:
        """The value of a number, an array or a nested sequence of them.

        Passive data becomes a constant. Raises `Unsupported` for anything else.
        """
        kind: type = type(thing)
        if kind is ndarray:
            if value := self.shadow.value_of(thing, self.tape.site):
                return value
            array = thing
        elif id(thing) in self.shadow.scalars:
            return self.shadow.number(thing)
        elif id(thing) in self.shadow.tainted and not _is_array_type(kind):
            if value := self.shadow.jax_arrays.about(thing):
                return value
            raise Unsupported
        elif kind is float or (kind is int and -(1 << 63) < thing < 1 << 63):
            if self.tape.stretch:
                self.tape.settle()
            return self.tape.number(thing)
        elif kind is int:
            array = np.asarray(float(thing)) if abs(thing) < 1e308 else np.asarray(None)
        elif _is_array_type(kind):
            array = thing
        elif isinstance(thing, list | tuple | deque) and self.touches(thing):
            if self.numbers:
                packed = self.numbers.packed(thing, site_number(self.tape.site))
                if packed is not None:
                    return self.shadow.read(packed)
            return self.stacked([self.operand(item) for item in thing])
        elif isinstance(
            thing, int | float | complex | np.generic | list | tuple | range | jax.Array
        ):
            try:
                array = np.asarray(thing)
            except (TypeError, ValueError):  # It is ragged, or is a tracer or a random key.
                raise Unsupported from None
        else:
            raise Unsupported
        if array.dtype not in TRACKED_DTYPES:
            if array.dtype.kind not in "biu" or not array.dtype.isnative:
                raise Unsupported
            if buffer := self.shadow.find(array):
                self.unguardable([buffer.value])
            if self.selectors and (mask := self.selectors.taken(array)):
                return mask
            if self.decisions.masks.known and (mask := self.decisions.masks.value(array)):
                return mask
        return self.shadow.read_from(self.shadow.find(array), array)

    def stacked(self, items: Sequence[Value]) -> Value:
        if len({item.type[0] for item in items}) != 1:
            raise Unsupported
        dtype = np.result_type(*{item.type[1] for item in items})
        shape = (len(items), *items[0].type[0])
        return self.tape.emit(Op.of(tape_ops.stack, dtype=dtype), items, (shape, dtype))

    def converted(self, value: Value, type: Type) -> Value:
        """The value broadcast to the type's shape, and cast to its dtype."""
        if value.type == type:
            return value
        return self.tape.emit(Op.of(tape_ops.convert, shape=type[0], dtype=type[1]), (value,), type)

    def reshaped(self, value: Value, shape: Shape) -> Value:
        if value.type[0] == shape:
            return value
        op = Op.of(tape_ops.reshape, shape=shape)
        return self.tape.emit(op, (value,), (shape, value.type[1]))

    def define(self, result: Any, op: Op, operands: Sequence[Value]) -> Any:
        """Note that `result`, which the real call has made or filled, is `op` of the operands."""
        if type(result) is ndarray and self.shadow.define(result, op, operands):
            return result
        if (dtype := _SCALAR_DTYPES.get(type(result))) is not None:
            return self.assign(result, self.tape.emit(op, operands, ((), dtype)))
        if not is_representable(result):
            return self.lose(result, operands, "mpiad cannot follow data through this type.")
        if type(result) is np.matrix:
            op = Op.of(tape_ops.as_matrices, op=op, shapes=(result.shape,))
        return self.assign(result, self.tape.emit(op, operands, type_of(result)))

    def assign(self, result: Any, value: Value) -> Any:
        """Note that `result` holds the value, and return `result`.

        Integers and booleans have no derivative, so they become guards.
        """
        if value.type[1] not in TRACKED_DTYPES:
            self.guard(value, result)
            return result
        if self.shadow.residuals:
            self.shadow.residuals.offer(value, result)
        if isinstance(result, ndarray):
            self.shadow.write(result, value)
        elif value.data is None:
            self.shadow.track(result, value)
        return result

    def copied(self, result: T, number: Any) -> T:
        """Note that `result` is a copy of a number, which may have another type."""
        if self.numbers and type(result) in FLOATS and type(number) in FLOATS:
            self.numbers.converted(result, number, site_number(self.tape.site))
        elif self.touches(number):
            self.assign(result, self.converted(self.operand(number), type_of(result)))
        return result

    def may_forget(self, result: object) -> bool:
        """Whether a result that has no derivative needs no node, since nothing would check it."""
        is_an_array = type(result) is ndarray and result.ndim > 0 and result.dtype.kind in "bi"
        return is_an_array and not self.keeps_guards and not self.decisions.masks.are_followed

    def guard(self, value: Value, expected: object) -> None:
        """Note that the recording is right only while the value is as `expected`."""
        if value.data is None:
            self.decisions.masks.made(expected, value)
            # A guard on a single value is also where the tape is cut.
            if self.keeps_guards or not value.type[0]:
                node = self._add_guard(_GUARD, (value, self.tape.constant(np.asarray(expected))))
                if self.selectors:
                    self.selectors.guarded(expected, node)

    def tests_for_zero(self, thing: object, value: Value) -> None:
        """Note that the program's path depends on which entries are zero."""
        if value.data is None and value.type[1] in TRACKED_DTYPES:
            self.decisions.equal(
                value, self.tape.constant(np.array(0.0)), np.asarray(np.asarray(thing) == 0)
            )

    def unguardable(self, causes: Sequence[Value]) -> None:
        """Note that the recording is right only at these arguments, if any cause is active."""
        if causes:
            self._add_guard(Op(tape_ops.failing_guard), causes)

    def _add_guard(self, op: Op, inputs: Sequence[Value]) -> Node:
        node, lines = self.tape.add(op, inputs), self.shown_lines
        # The tape's site may still be that of an earlier line.
        if lines and node.site[:2] in lines and user_site()[:2] in lines:
            self.shown_guards.append(node)
        return node

    def depends_on(self, things: Iterable[object], site: Site) -> None:
        """Note that the program's path depends on these things in a way that no guard describes."""
        if self.keeps_guards:
            self.tape.site = site
            self.unguardable(self.causes(things))

    def refuse(self, call: Call, causes: Sequence[Value], reason: str) -> None:
        """Make the call an error if any of the causes turns out to be active.

        The run goes on, so that every rank reaches the point where the error is raised. `{}` in the
        reason stands for the call's name.
        """
        if causes:
            self.tape.site = call.site
            name = getattr(call.function, "__qualname__", "A call")
            self.tape.refuse(self.shadow.depend(causes), reason.format(name))

    def lose(self, thing: T, causes: Sequence[Value], reason: str) -> T:
        """Note that an array, a number or an object depends on the causes in an unknown way."""
        shadow = self.shadow
        if type(thing) in SCALAR_TYPES:
            shadow.track(thing, shadow.lose(thing, causes, reason))
        elif not isinstance(thing, ndarray):
            earlier = filter(None, [shadow.cause(thing)])
            shadow.tainted.note(thing, shadow.depend([*causes, *earlier]))
        elif thing.dtype in TRACKED_DTYPES:
            shadow.write(thing, shadow.lose(thing, causes, reason))
        elif thing.dtype.kind in "fcV":
            shadow.obscure(thing, [*causes, *filter(None, [shadow.cause(thing)])])
        return thing


def type_of(thing: object) -> Type:
    array = thing if type(thing) is ndarray else np.asarray(thing)
    return array.shape, array.dtype


def is_representable(thing: object) -> bool:
    """Whether this is a number or an array that JAX has a dtype for."""
    if type(thing) in SCALAR_TYPES or (type(thing) is ndarray and thing.dtype in TRACKED_DTYPES):
        return True
    if type(thing) not in ARRAY_TYPES and not isinstance(thing, int | np.generic):
        return False
    dtype = np.asarray(thing).dtype
    return dtype in TRACKED_DTYPES or (dtype.kind in "biu" and dtype.isnative)


def fresh(number: Any) -> Any:
    """An equal number that no other part of the program holds."""
    if type(number) is complex:
        return complex(number.real, number.imag)
    return number * 1.0 if type(number) is float else np.asarray(number)[()]


def passive_copy(thing: Any) -> Any:
    """An equal number, array or object that the shadow does not know."""
    if type(thing) in SCALAR_TYPES:
        return fresh(thing)
    # By itself, `deepcopy` keeps the very floats that an object holds.
    held = reachable([thing], through_functions=False)
    return copy.deepcopy(thing, {id(x): fresh(x) for x in held if type(x) in SCALAR_TYPES})


Handler = Callable[[Session, Call], Any]


Watch = Callable[[Any], Any]  # Gives what to call in place of a function, so that it is recorded.
