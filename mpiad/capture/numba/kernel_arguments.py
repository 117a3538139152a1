"""A kernel's arguments as a flat list of numbers and arrays, and as the inputs of a node.

Arrays that overlap are views of one input, so their cotangents overlap alike.
"""

import functools
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from enum import Enum
from typing import Any

import numba
import numpy as np
from numba.core import types
from numba.typed import List
from numpy import ndarray

from mpiad.capture.memory.buffers import origin
from mpiad.capture.numba import jitclasses
from mpiad.capture.session import Call
from mpiad.execute import KernelParameter
from mpiad.kernels import Instance, Pattern, Unknown
from mpiad.trace.addresses import address

Number = bool | int | float | complex | np.number | np.bool_
Thing = Number | ndarray
_LONGEST_LIST = 32  # Each item becomes a parameter.


class FlatArguments:
    """The numbers and arrays in a call, which are its `things`, and the `pattern` around them."""

    def __init__(self, call: Call) -> None:
        self._call = call
        self.things: list[Thing] = []
        self.instances: list[int] = []  # The addresses of those of jitclasses.
        self.has_lists = False
        self._classes: list[type] = []
        args, kwargs = self._flattened((call.args, tuple(call.kwargs.items())))
        self.pattern = Pattern(args, kwargs, tuple(self._classes))
        self.groups = _overlapping(self.things)

    def _flattened(self, thing: object) -> Any:
        if isinstance(thing, tuple):
            self._classes.append(type(thing))
            return getattr(thing, "_make", tuple)(map(self._flattened, thing))
        if isinstance(thing, list | List) and len(thing) <= _LONGEST_LIST:
            self.has_lists = True  # A kernel that changes one has no translation.
            return tuple(map(self._flattened, thing))
        if isinstance(thing, str | type | np.dtype | Enum | None) or hasattr(thing, "py_func"):
            return thing
        if isinstance(thing, Number) or (
            isinstance(thing, ndarray) and thing.dtype.kind in "biufc"
        ):
            self.things.append(thing)
            return ...
        if kind := jitclasses.type_of(thing):
            self.instances.append(jitclasses.address(thing))
            return Instance(kind, tuple(map(self._flattened, jitclasses.fields(thing).values())))
        name = "record array" if isinstance(thing, ndarray) else type(thing).__name__
        raise Unknown(f"an argument that is a {name}")

    def with_others(self, others: Sequence[object], undo: ExitStack) -> Call:
        """The call with other things, where `others` has one and not None.

        An instance cannot be copied, so its fields are replaced until `undo` is closed.
        """
        call, pattern = self._call, (self.pattern.args, self.pattern.kwargs)
        given = call.args, tuple(call.kwargs.items())
        args, kwargs = _replaced(pattern, given, iter(others), undo)
        return call._replace(args=args, kwargs=dict(kwargs))


def _replaced(pattern: object, thing: Any, others: Iterator[object], undo: ExitStack) -> Any:
    if isinstance(pattern, Instance):
        for own, (name, old) in zip(pattern.fields, jitclasses.fields(thing).items()):
            if (new := _replaced(own, old, others, undo)) is not old:
                undo.callback(setattr, thing, name, old)
                setattr(thing, name, new)
    elif isinstance(pattern, tuple):
        olds = list(thing)
        news = [_replaced(own, old, others, undo) for own, old in zip(pattern, olds)]
        if any(new is not old for new, old in zip(news, olds)):
            return getattr(thing, "_make", type(thing))(news)
    elif pattern is ... and (other := next(others)) is not None:
        return other
    return thing


def filled(pattern: object, things: Iterator[object]) -> Any:
    """A pattern with no lists or instances, with these things in the places of its leaves."""
    if isinstance(pattern, tuple):
        return getattr(pattern, "_make", tuple)([filled(item, things) for item in pattern])
    return next(things) if pattern is ... else pattern


def _overlapping(things: Sequence[Thing]) -> list[int]:
    """A number for each thing, which is the same for arrays that share memory."""
    groups = list(range(len(things)))
    arrays = [(number, x) for number, x in enumerate(things) if isinstance(x, ndarray)]
    for place, (later, b) in enumerate(arrays):
        for earlier, a in arrays[:place]:
            if np.shares_memory(a, b):
                groups = [groups[earlier] if group == groups[later] else group for group in groups]
    return groups


def as_inputs(flat: FlatArguments) -> tuple[list[Thing], list[KernelParameter]]:
    """An input for each group of things, and how each thing is made from its input."""
    members: dict[int, list[Thing]] = {}
    for thing, group in zip(flat.things, flat.groups):
        members.setdefault(group, []).append(thing)
    inputs = list(map(_whole, members.values()))
    numbers = {group: number for number, group in enumerate(members)}
    parameters = [
        _parameter(thing, numbers[group], inputs[numbers[group]])
        for thing, group in zip(flat.things, flat.groups)
    ]
    return inputs, parameters


def _whole(group: Sequence[Any]) -> Thing:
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


def _place(array: ndarray) -> tuple[object, ...]:
    return address(array), array.shape, array.strides, array.dtype


def _parameter(thing: Thing, number: int, whole: Thing) -> KernelParameter:
    if not isinstance(thing, ndarray) or not isinstance(whole, ndarray):
        return KernelParameter(number, is_array=False)
    if thing is whole or _place(thing) == _place(whole):
        return KernelParameter(number, is_array=True)
    offset = (address(thing) - address(whole)) // thing.itemsize
    strides = tuple(stride // thing.itemsize for stride in thing.strides)
    return KernelParameter(number, True, (thing.shape, offset, strides))


def numba_type(thing: Thing, is_as_it_lies: bool) -> types.Type:
    """The type of a number or an array. Unless that `is_as_it_lies`, it is copied to C's order."""
    if not isinstance(thing, ndarray):
        return _type(np.dtype(type(thing)), None, "")
    if not is_as_it_lies or thing.flags.c_contiguous:
        return _type(thing.dtype, thing.ndim, "C")
    return _type(thing.dtype, thing.ndim, "F" if thing.flags.f_contiguous else "A")


@functools.lru_cache(maxsize=256)
def _type(dtype: np.dtype, ndim: int | None, layout: str) -> types.Type:
    element = numba.from_dtype(dtype)
    return element if ndim is None else types.Array(element, ndim, layout)
