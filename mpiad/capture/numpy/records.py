"""Structured arrays, such as those of particles.

The shadow sees one as a table of floats, so a field is a view like any other. What is left is to
move whole records. The bytes of other fields are carried along, and are never read as floats.
"""

import functools
import operator
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy import ndarray

from mpiad.capture.memory.buffers import origin, word_dtype, words
from mpiad.capture.session import Call, Handler, Session, Unsupported
from mpiad.trace import tape_ops
from mpiad.trace.tape import Op
from mpiad.typing import PyTree

_GATHER = Op(tape_ops.gather)
# These make an array from the records of their first few arguments, and this is how many.
MOVES = dict.fromkeys(
    ("array", "concatenate", "copy", "delete", "hstack", "repeat", "roll", "take"), 1
) | {"append": 2}


def are_records(thing: Any) -> bool:
    """Whether this is a structured array that the shadow can read, or one of its elements."""
    return type(thing) in (ndarray, np.void) and word_dtype(thing.dtype) is not None


def _moved(
    session: Session,
    call: Call,
    sources: PyTree,
    pick: Callable[[PyTree], ndarray],
    target: ndarray | None = None,
) -> object:
    """Record a call that moves records, as `pick` does on the records' numbers.

    The records go to `target`, or else the call returns them.
    """
    found: list[ndarray] = []

    def numbered(thing: PyTree) -> PyTree:
        if type(thing) in (list, tuple):
            return list(map(numbered, thing))
        if not are_records(thing) or id(thing) in session.shadow.tainted:
            raise Unsupported
        if found and thing.dtype != found[0].dtype:
            raise Unsupported
        start = sum(array.size for array in found)
        found.append(np.asarray(thing))
        return np.arange(start, start + thing.size).reshape(thing.shape)

    numbers = numbered(sources)
    if call.kwargs.get("dtype", found[0].dtype) != found[0].dtype or "out" in call.kwargs:
        raise Unsupported
    values = [session.operand(words(array)) for array in found]
    result = call.run()
    filled = words(np.asarray(result if target is None else target))
    if target is None and any(np.may_share_memory(filled, array) for array in found):
        return result
    width = filled.shape[-1]
    positions = np.asarray(pick(numbers))[..., None] * width + np.arange(width)
    size = sum(array.size for array in found) * width
    joined = session.tape.emit(Op(tape_ops.join), values, ((size,), filled.dtype))
    session.define(filled, _GATHER, (joined, session.tape.constant(positions)))
    return result


def _dtype_to_fill(call: Call) -> np.dtype | None:
    """The structured dtype of a call such as `np.array([(1.5, 2)], dtype)`, or else None."""
    given = (*call.args[1:], *call.kwargs.values())
    if len(given) != 1 or set(call.kwargs) - {"dtype"} or not call.args:
        return None
    is_structured = isinstance(given[0], np.dtype | list | dict | str)
    dtype = np.dtype(given[0]) if is_structured and _holds_tuples(call.args[0]) else None
    return dtype if dtype is not None and word_dtype(dtype) is not None else None


def _holds_tuples(thing: object) -> bool:
    """Whether this is a tuple, or a list of them at any depth."""
    while type(thing) is list and thing:
        thing = thing[0]
    return isinstance(thing, tuple)


def _from_tuples(session: Session, tuples: Any, dtype: np.dtype) -> ndarray:
    """Make records from a tuple for each, in nested lists."""
    array = np.array(tuples, dtype)
    stores = []
    for index in np.ndindex(array.shape):
        record = functools.reduce(operator.getitem, index, tuples)
        if not isinstance(record, tuple):
            raise Unsupported
        for name, item in zip(dtype.names or (), record):
            if session.touches(item):
                field = array[name][(*index, ...)]
                if field.dtype.kind not in "fc":
                    raise Unsupported
                stores.append((field, session.operand(item)))
    for field, value in stores:
        session.shadow.write(field, session.converted(value, (field.shape, field.dtype)))
    return array


def moving(handler: Handler, count: int) -> Handler:
    """Extend the handler of a function in `MOVES` to structured arrays."""

    def either(session: Session, call: Call) -> object:
        first = call.args[0] if call.args else None
        if call.function is np.array and (dtype := _dtype_to_fill(call)):
            return _from_tuples(session, first, dtype)
        if not are_records(first[0] if type(first) in (list, tuple) and first else first):
            return handler(session, call)
        others = call.args[count:]
        may_convert = others and call.function is np.array
        if session.touches(*others, *call.kwargs.values()) or may_convert:
            raise Unsupported
        kwargs = {name: thing for name, thing in call.kwargs.items() if name != "dtype"}
        function = np.copy if call.function.__name__ == "copy" else call.function
        return _moved(
            session, call, call.args[:count], lambda numbers: function(*numbers, *others, **kwargs)
        )

    return either


def sorting(handler: Handler) -> Handler:
    """Extend the handler of `np.sort`, or of the method that sorts in place, to records."""

    def either(session: Session, call: Call) -> object:
        if not call.args or not are_records(array := call.args[0]) or array.ndim != 1:
            return handler(session, call)
        order = np.argsort(*call.args, **call.kwargs)
        session.unguardable(session.causes([array]))
        target = None if call.function is np.sort else array
        return _moved(session, call, array, lambda _: order, target)

    return either


def get_item(session: Session, call: Call) -> object:
    array, key = call.args
    return _moved(session, call, array, lambda numbers: numbers[key])


def set_item(session: Session, call: Call) -> object:
    array, key, new = call.args
    if array.dtype != origin(array)[0].dtype:  # A view of some of the fields.
        raise Unsupported
    if _holds_tuples(new):
        new = _from_tuples(session, new, array.dtype)

    def stored(numbers: list[ndarray]) -> ndarray:
        numbers[0][key] = numbers[1]
        return numbers[0]

    return _moved(session, call, [array, new], stored, array)
