"""One recording in progress, and the steps that every kind of recorded call is made of."""

import copy
import functools
import threading
import time
from collections import deque
from collections.abc import Callable, Container, Iterable, MutableMapping, Sequence
from typing import Any, NamedTuple, TypeVar, cast

import numpy as np
from numpy import ndarray

from mpiad.capture.decisions.log import Decisions
from mpiad.capture.dispatch.numbers import FLOATS, Numbers
from mpiad.capture.instrument.sources import site_number
from mpiad.capture.memory.buffers import SCALAR_TYPES, TRACKED_DTYPES
from mpiad.capture.memory.reach import reachable
from mpiad.capture.memory.shadow import Shadow
from mpiad.capture.mpi.messages import Log
from mpiad.errors import Site
from mpiad.trace import tape_ops
from mpiad.trace.tape import Op, Tape, Type, Value

T = TypeVar("T")

_HARMLESS_OVERRIDES = {
    "__new__",
    "__init__",
    "__array_finalize__",
    "__array_priority__",
    "__repr__",
    "__str__",
}
_HARMLESS_OVERRIDES |= {"__doc__", "__module__", "__reduce__", "__setstate__"}


@functools.cache
def _is_array_type(kind: type) -> bool:
    """A subclass may add to ndarray, but not change it as masked arrays do. np.matrix is provided
    for.
    """
    if kind in (np.memmap, np.matrix) or not issubclass(kind, ndarray):
        return issubclass(kind, ndarray)
    added = {name for base in kind.__mro__ if base not in ndarray.__mro__ for name in vars(base)}
    return (added & set(dir(ndarray))) <= _HARMLESS_OVERRIDES


class _ArrayTypes:
    __contains__ = staticmethod(_is_array_type)


ARRAY_TYPES: Container[type] = cast(Any, _ArrayTypes())
_PASSIVE_TYPES = frozenset({int, bool, str, type(None), type(...), type})
_SCALAR_DTYPES: dict[Any, np.dtype] = {kind: np.dtype(cast(Any, kind)) for kind in SCALAR_TYPES}
_GUARD = Op(tape_ops.guard)


class Unsupported(Exception):
    """The call, which has not run yet, has arguments that its rule does not cover."""


class Call(NamedTuple):
    """A call that is about to run. A method's object is its first argument."""

    function: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    site: Site

    def run(self) -> Any:
        return self.function(*self.args, **self.kwargs)

    @property
    def things(self) -> tuple[Any, ...]:
        return (*self.args, *self.kwargs.values())


class Session:
    def __init__(self, in_blocks: bool, keeps_guards: bool, may_redecide: bool = True) -> None:
        self.tape, self.keeps_guards = Tape(), keeps_guards
        self.shadow = Shadow(self.tape)
        self.decisions = Decisions(self.tape, may_redecide)
        # One jaxpr has no place for a flat stretch.
        self.numbers = Numbers(self.shadow, self.decisions, keeps_guards) if in_blocks else None
        self.log = Log(self.tape)
        # Whether the program cannot be a chain of blocks, even if a call needs that.
        self.is_one_jaxpr = False
        # Then that jaxpr may have equations for kernels, which cannot be run.
        self.is_printed = False
        self.thread = threading.get_ident()
        self.started, self.is_over = time.time(), False
        # What has gone where later calls might fetch it from, by place.
        self.escaped: dict[str, Value] = {}
        # Arrays over each library's memory.
        self.lent: dict[str, MutableMapping[int, ndarray]] = {}
        self.exposed: dict[int, ndarray] = {}  # Arrays whose address the program has taken.
        self.roots: list[Any] = []  # What leads to the arrays from before the call.
        # It sees each function that the program calls and what stands in for that, and returns what
        # is to be called.
        self.on_call: Callable[[Any, Any, Site], Any] | None = None
        self._kept: dict[type, Any] = {}

    def kept(self, kind: type[T]) -> T:
        """This recording's one object of a class, in which a module keeps its own state."""
        if kind not in self._kept:
            self._kept[kind] = kind()
        return cast(T, self._kept[kind])

    def causes(self, things: Iterable[Any]) -> list[Value]:
        """The tracked values that can be reached from these things."""
        return list(dict.fromkeys(filter(None, map(self.shadow.cause, reachable(things)))))

    def touches(self, *things: Any) -> bool:
        shadow, masks = self.shadow, self.decisions.masks
        for thing in things:
            kind = type(thing)
            if kind in SCALAR_TYPES:
                if id(thing) in shadow.scalars:
                    return True
            elif kind is ndarray and not thing.dtype.hasobject:
                if shadow.find(thing) or (masks.known and masks.owns(thing)):
                    return True
            elif kind in _PASSIVE_TYPES:
                continue
            elif (
                (kind is list or kind is tuple)
                and thing
                and type(thing[0]) is ndarray
                and shadow.find(thing[0])
            ):
                return True
            elif kind is tuple and _PASSIVE_TYPES.issuperset(map(type, thing)):
                continue
            elif any(map(shadow.knows, reachable([thing]))):
                return True
        return False

    def operand(self, thing: Any) -> Value:
        """The value of a number, an array or a nested sequence of them."""
        kind: Any = type(thing)
        if kind is ndarray:
            if value := self.shadow.value_of(thing, self.tape.site):
                return value
            array = thing
        elif id(thing) in self.shadow.scalars:
            return self.shadow.number(thing)
        elif id(thing) in self.shadow.tainted and not _is_array_type(kind):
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
            if (
                self.numbers
                and (packed := self.numbers.packed(thing, site_number(self.tape.site))) is not None
            ):
                return self.shadow.read(packed)
            return self.stacked([self.operand(item) for item in thing])
        elif isinstance(thing, int | float | complex | np.generic | list | tuple | range):
            try:
                array = np.asarray(thing)
            except ValueError:
                raise Unsupported from None
        else:
            raise Unsupported
        if array.dtype not in TRACKED_DTYPES:
            if array.dtype.kind not in "biu" or not array.dtype.isnative:
                raise Unsupported
            if buffer := self.shadow.find(array):
                self.unguardable([buffer.value])
            if self.decisions.masks.known and (mask := self.decisions.masks.value(array)):
                return mask
        return self.shadow.read_from(self.shadow.find(array), array)

    def stacked(self, items: Sequence[Value]) -> Value:
        if len({item.type[0] for item in items}) != 1:
            raise Unsupported
        dtype = np.result_type(*{item.type[1] for item in items})
        return self.tape.emit(
            Op.of(tape_ops.stack, dtype=dtype), items, ((len(items), *items[0].type[0]), dtype)
        )

    def converted(self, value: Value, type: Type) -> Value:
        if value.type == type:
            return value
        return self.tape.emit(Op.of(tape_ops.convert, shape=type[0], dtype=type[1]), (value,), type)

    def reshaped(self, value: Value, shape: tuple[int, ...]) -> Value:
        if value.type[0] == shape:
            return value
        return self.tape.emit(
            Op.of(tape_ops.reshape, shape=shape), (value,), (shape, value.type[1])
        )

    def define(self, result: Any, op: Op, operands: Sequence[Value]) -> Any:
        """Note that `result`, which the real call has just made or filled, is `op` of the operands."""
        if type(result) is ndarray and self.shadow.define(result, op, operands):
            return result
        if (dtype := _SCALAR_DTYPES.get(type(result))) is not None:
            self.shadow.track(result, self.tape.emit(op, operands, ((), dtype)))
            return result
        if not is_representable(result):
            return self.lose(result, operands, "mpiad cannot follow data through this type.")
        if type(result) is np.matrix:
            op = Op.of(tape_ops.as_matrices, op=op, shapes=(result.shape,))
        return self.assign(result, self.tape.emit(op, operands, type_of(result)))

    def assign(self, result: Any, value: Value) -> Any:
        """Integers and booleans have no derivative, so they become guards."""
        if value.type[1] not in TRACKED_DTYPES:
            self.guard(value, result)
        elif isinstance(result, ndarray):
            self.shadow.write(result, value)
        elif value.data is None:
            self.shadow.track(result, value)
        return result

    def copied(self, result: Any, number: Any) -> Any:
        """Note that `result` is a copy of a number, which may have another type."""
        if self.numbers and type(result) in FLOATS and type(number) in FLOATS:
            self.numbers.converted(result, number, site_number(self.tape.site))
        elif self.touches(number):
            self.assign(result, self.converted(self.operand(number), type_of(result)))
        return result

    def guard(self, value: Value, expected: Any) -> None:
        if value.data is None:
            self.decisions.masks.made(expected, value)
            # One on a single value is also where the tape is cut.
            if self.keeps_guards or not value.type[0]:
                self.tape.add(_GUARD, (value, self.tape.constant(np.asarray(expected))))

    def tests_for_zero(self, thing: Any, value: Value) -> None:
        """Note that the program's path depends on which entries are zero."""
        if value.data is None and value.type[1] in TRACKED_DTYPES:
            self.decisions.equal(
                value, self.tape.constant(np.array(0.0)), np.asarray(np.asarray(thing) == 0)
            )

    def unguardable(self, causes: Sequence[Value]) -> None:
        if causes:
            self.tape.add(Op(tape_ops.failing_guard), causes)

    def depends_on(self, things: Iterable[Any], site: Site) -> None:
        """Note that the program's path depends on these things in a way that no guard describes."""
        if self.keeps_guards:
            self.tape.site = site
            self.unguardable(self.causes(things))

    def refuse(self, call: Call, causes: Sequence[Value], reason: str) -> None:
        """The run goes on, so that every rank reaches the point where the error is raised.

        `{}` names the call.
        """
        if causes:
            self.tape.site = call.site
            self.tape.refuse(
                self.shadow.depend(causes),
                reason.format(getattr(call.function, "__qualname__", "A call")),
            )

    def lose(self, thing: Any, causes: Sequence[Value], reason: str) -> Any:
        """Note that an array, a number or an opaque object depends on the causes in a way that is
        unknown.
        """
        shadow = self.shadow
        if type(thing) in SCALAR_TYPES:
            shadow.track(thing, shadow.lose(thing, causes, reason))
        elif not isinstance(thing, ndarray):
            shadow.tainted.note(
                thing, shadow.depend([*causes, *filter(None, [shadow.cause(thing)])])
            )
        elif thing.dtype in TRACKED_DTYPES:
            shadow.write(thing, shadow.lose(thing, causes, reason))
        elif thing.dtype.kind in "fcV":
            shadow.obscure(thing, [*causes, *filter(None, [shadow.cause(thing)])])
        return thing


def type_of(thing: Any) -> Type:
    array = thing if type(thing) is ndarray else np.asarray(thing)
    return array.shape, array.dtype


def is_representable(thing: Any) -> bool:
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
    """An equal number or array that the shadow does not know."""
    return fresh(thing) if type(thing) in SCALAR_TYPES else copy.deepcopy(thing)


Handler = Callable[[Session, Call], Any]
