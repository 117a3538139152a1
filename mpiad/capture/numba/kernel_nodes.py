"""A call of a numba kernel as one node, whose block has the kernel's generated derivatives."""

import functools
from collections.abc import Iterator, Sequence
from enum import Enum
from typing import Any

import numba
import numpy as np
from numba.typed import List
from numpy import ndarray

from mpiad.capture.dispatch import properties
from mpiad.capture.memory.shadow import origin
from mpiad.capture.numba import jitclasses
from mpiad.capture.session import Call, Session, type_of
from mpiad.capture.solvers import nodes
from mpiad.execute import KernelCall, Parameter, inputs_among, lenders_of
from mpiad.kernels import Assigning, Instance, Kernel, Leaf, Outline, Unknown, in_parts, read
from mpiad.trace import tape_ops
from mpiad.trace.addresses import address
from mpiad.trace.tape import Op, Value
from mpiad.trace.whole_blocks import as_block

_NUMBERS = bool | int | float | complex | np.number | np.bool_
_LONGEST_LIST = 32  # Each item becomes a parameter.


class _Flat:
    """The numbers and arrays in a call."""

    def __init__(self, call: Call) -> None:
        self.things: list[Any] = []
        self._instances: list[int] = []  # The addresses of those of jitclasses.
        self._fields: list[int] = []  # The things that lie in those.
        self._kinds: list[type] = []  # Of the tuples, which are equal whatever their names.
        self._shapes = self._flattened((call.args, tuple(call.kwargs.items())))
        self._groups = _overlapping(self.things)

    def _flattened(self, thing: Any) -> Any:
        """With `...` for each number and array."""
        if isinstance(thing, tuple):
            self._kinds.append(type(thing))
            return getattr(thing, "_make", tuple)(map(self._flattened, thing))
        if isinstance(thing, list | List) and len(thing) <= _LONGEST_LIST:
            # A kernel that changes it has no translation.
            return tuple(map(self._flattened, thing))
        if (
            thing is None
            or isinstance(thing, str | type | np.dtype | Enum)
            or hasattr(thing, "py_func")
        ):
            return thing
        if isinstance(thing, _NUMBERS) or (
            isinstance(thing, ndarray) and thing.dtype.kind in "biufc"
        ):
            self.things.append(thing)
            return ...
        kind: Any = getattr(type(thing), "_numba_type_", None)
        if hasattr(kind, "jit_methods"):
            self._instances.append(jitclasses.address(thing))
            start, fields = (
                len(self.things),
                tuple(map(self._flattened, jitclasses.fields(thing).values())),
            )
            self._fields += range(start, len(self.things))
            return Instance(kind, fields)
        raise Unknown(
            "an argument that is a"
            f" {'record array' if isinstance(thing, ndarray) else type(thing).__name__}"
        )


def outline_of(call: Call) -> tuple[Outline, list[Any]]:
    """For a kernel that has messages. With the numbers and arrays that it is given."""
    flat = _Flat(call)
    leaves = [
        Leaf(_type(x, is_as_it_lies=True), group, False)
        for x, group in zip(flat.things, flat._groups)
    ]
    return _outline(call.function, flat._shapes, tuple(leaves), tuple(flat._kinds)), flat.things


@functools.lru_cache(maxsize=256)
def _outline(function: Any, shapes: Any, leaves: tuple[Leaf, ...], kinds: Any) -> Outline:
    if isinstance((outline := read(function, *shapes, leaves)).result, Assigning):
        raise Unknown("an assignment to a field of a jitclass")
    return in_parts(outline)


class Arguments(_Flat):
    """With the inputs that the call's node has for them.

    Arrays that overlap are views of one input.
    """

    def __init__(self, session: Session, call: Call) -> None:
        super().__init__(call)
        self._session, self._call, things, groups = session, call, self.things, self._groups
        numbers = {group: number for number, group in enumerate(dict.fromkeys(groups))}
        self.inputs = [
            _whole([x for x, own in zip(things, groups) if own == group]) for group in numbers
        ]
        self.parameters = [
            _parameter(x, numbers[g], self.inputs[numbers[g]]) for x, g in zip(things, groups)
        ]
        leaves = [
            Leaf(_type(x, bool(p.view)), p.input, session.touches(x))
            for x, p in zip(things, self.parameters)
        ]
        self.kernel, self._made = _translated(
            call.function, self._shapes, tuple(leaves), tuple(self._kinds)
        )
        changes = (
            zip(call.args, self.kernel.result.fields)
            if isinstance(self.kernel.result, Assigning)
            else ()
        )
        self._assigned = [
            (x, name)
            for x, values in changes
            for name, v in zip(jitclasses.names_in(x), values)
            if v
        ]
        if self._assigned and len(set(self._instances)) < len(self._instances):
            raise Unknown("an assignment to a field of an instance that it is given twice")
        # An instance cannot be copied, so a trial run has the real one, and must leave it as it is.
        self.held = {self.parameters[number].input for number in self._fields}
        self.can_be_tried = not self._assigned and self.held.isdisjoint(
            inputs_among(self.parameters, self.kernel.writes)
        )
        if self.kernel.ties.matter(self.inputs, self.parameters):
            raise Unknown("a test that is tied here, and that decides an output with no derivative")

    def run_on(self, inputs: Sequence[ndarray]) -> tuple[list[Any], list[ndarray]]:
        """What the user's kernel returns for copies of other inputs, and what becomes of those."""
        copies = [_laid_out(x, whole) for x, whole in zip(inputs, self.inputs)]
        remaining = (
            _like(thing, parameter.of(copies))
            for thing, parameter in zip(self.things, self.parameters)
        )
        args, kwargs = _filled(
            self._shapes, (self._call.args, tuple(self._call.kwargs.items())), remaining
        )
        return _returned(self._call.function(*args, **dict(kwargs))), copies

    def record(self, run: Any) -> Any:
        """`run` makes the real call."""
        session, kernel, site = self._session, self.kernel, self._call.site
        session.tape.site = site
        operands = list(map(session.operand, self.inputs))
        results = _returned(truth := run())
        for instance, name in self._assigned:
            results.append(getattr(instance, name))
            properties.keep(session, instance, name, results[-1])
        types = tuple([value.type for value in operands]), tuple(map(type_of, results))
        lenders = lenders_of(results, self.inputs)
        block = self._made(tuple(self.parameters), *types, tuple(lenders), site)
        written, active = (
            inputs_among(self.parameters, flags) for flags in (kernel.writes, kernel.is_active)
        )
        things = [*(self.inputs[number] for number in written), *results]
        session.tape.site = site
        node = session.tape.add(
            Op.of(as_block, block=block), operands, *map(type_of, things), nodes.BOOLEAN
        )
        session.guard(node.outputs[-1], True)
        has_derivative = [*(number in active for number in written), *kernel.has_derivative]
        is_a_view = [
            *[False] * len(written),
            *(any(n < len(operands) for n, _ in found) for found in lenders),
        ]
        for thing, value, flag, is_there in zip(things, node.outputs, has_derivative, is_a_view):
            if is_there:
                continue
            if not flag and value.type[1].kind in "fc":
                value = session.tape.emit(Op(tape_ops.stopped), (value,), value.type)
            _assign(session, thing, value)
        return truth


@functools.lru_cache(maxsize=256)
def _translated(
    function: Any, shapes: Any, leaves: tuple[Leaf, ...], kinds: Any
) -> tuple[Kernel, Any]:
    """With what makes its blocks, which are one wherever they are alike."""
    kernel = Kernel(function, shapes[0], shapes[1], leaves)
    return kernel, functools.lru_cache(maxsize=64)(functools.partial(KernelCall, kernel))


def _assign(session: Session, thing: Any, value: Value) -> None:
    """The elements that an open receive may be filling are taken to be ones that the kernel has
    left alone.
    """
    buffer = session.shadow.find(thing) if isinstance(thing, ndarray) else None
    masks = [
        mask
        for transit in (buffer.transits if buffer else ())
        if (mask := transit.overlap(thing)) is not None
    ]
    if not masks:
        session.assign(thing, value)
        return
    positions = session.tape.constant(
        np.flatnonzero(is_free := ~np.any(masks, axis=0)), is_private=True
    )
    part = session.tape.emit(
        Op(tape_ops.gather), (value, positions), (positions.type[0], value.type[1])
    )
    session.shadow.write(thing, part, is_free)


def _laid_out(x: ndarray, like: Any) -> ndarray:
    """A copy that is contiguous only if the other is."""
    copy = np.empty((*x.shape, 1 + (not np.asarray(like).flags.c_contiguous)), x.dtype)[..., 0]
    copy[...] = x
    return copy


def _like(thing: Any, other: Any) -> Any:
    """Of the same kind to numba, which would otherwise compile the kernel anew, with its globals as
    they are now.
    """
    if not isinstance(thing, ndarray):
        return type(thing)(other)
    other = other.view()
    other.flags.writeable = thing.flags.writeable
    return other


def _filled(shape: Any, thing: Any, leaves: Iterator[Any]) -> Any:
    if isinstance(shape, Instance):
        _filled(shape.fields, tuple(jitclasses.fields(thing).values()), leaves)
        return thing
    if isinstance(shape, tuple):
        return getattr(thing, "_make", type(thing))(
            [_filled(*pair, leaves) for pair in zip(shape, thing)]
        )
    return next(leaves) if shape is ... else thing


def _returned(result: Any) -> list[Any]:
    if isinstance(result, tuple | list):
        return [leaf for item in result for leaf in _returned(item)]
    return [] if result is None else [result]


def _overlapping(things: Sequence[Any]) -> list[int]:
    """A number for each, which is the same for arrays that share memory."""
    groups = list(range(len(things)))
    arrays = [(number, x) for number, x in enumerate(things) if isinstance(x, ndarray)]
    for place, (later, b) in enumerate(arrays):
        for earlier, a in arrays[:place]:
            if np.shares_memory(a, b):
                groups = [groups[earlier] if group == groups[later] else group for group in groups]
    return groups


def _whole(group: Sequence[Any]) -> Any:
    """An array in Fortran's order is taken as its transpose, which the tape has as it lies."""
    first = group[0]
    if not isinstance(first, ndarray):
        return first
    if any(_place(x) != _place(first) for x in group):
        first = origin(first)[0]
        is_within = (
            origin(x)[0] is first and x.dtype == first.dtype and x.flags.aligned for x in group
        )
        if not first.flags.forc or not all(is_within):
            raise Unknown("arguments that overlap, and are no plain views of one array")
    return first.T if first.flags.f_contiguous and not first.flags.c_contiguous else first


def _place(array: ndarray) -> Any:
    return address(array), array.shape, array.strides, array.dtype


def _parameter(thing: Any, number: int, whole: Any) -> Parameter:
    if not isinstance(thing, ndarray) or thing is whole or _place(thing) == _place(whole):
        return Parameter(number, isinstance(thing, ndarray))
    offset, *strides = (
        n // thing.itemsize for n in (address(thing) - address(whole), *thing.strides)
    )
    return Parameter(number, True, (thing.shape, offset, tuple(strides)))


def _type(thing: Any, is_as_it_lies: bool) -> Any:
    if not isinstance(thing, ndarray):
        return _type_of_numbers(np.dtype(type(thing)))
    is_c, is_f = not is_as_it_lies or thing.flags.c_contiguous, thing.flags.f_contiguous
    return _type_of_arrays(thing.dtype, thing.ndim, "C" if is_c else "F" if is_f else "A")


@functools.cache
def _type_of_numbers(dtype: np.dtype) -> Any:
    return numba.from_dtype(dtype)


@functools.cache
def _type_of_arrays(dtype: np.dtype, ndim: int, layout: str) -> Any:
    return numba.types.Array(numba.from_dtype(dtype), ndim, layout)
